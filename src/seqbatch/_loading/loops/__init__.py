"""Training and evaluation loops whose results do not depend on the batches or the ranks."""
