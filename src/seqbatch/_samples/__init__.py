"""How a sample is read: its structure, its fields, and passes over a dataset."""
