"""`check_padding`: whether a model's answers depend on its batches, and which layer is at fault."""
