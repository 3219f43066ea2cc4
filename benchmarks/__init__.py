"""seqbatch beside its peers. `python -m benchmarks` runs them, and rewrites the docs' tables."""
