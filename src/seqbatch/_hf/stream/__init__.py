"""A streaming `train_dataset`: sharded once, ended together and resumed exactly."""
