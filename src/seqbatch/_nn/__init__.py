"""Running recurrent modules, pooling and losses over padded batches."""
