"""The checks of a dataset and of a model, the benchmark and the memory budget."""
