"""Bin packing: batches in which the sum of the lengths is capped."""
