"""The CTC kernel's code, which is imported only to compile it."""
