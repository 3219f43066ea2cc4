"""The conventions of transformers. Only `seqbatch.hf` imports this."""
