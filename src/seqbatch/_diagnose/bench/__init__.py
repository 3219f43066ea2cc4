"""Comparing bucket sizes: by their plans alone, or by timing real training."""
