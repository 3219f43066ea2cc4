"""What every part shares, and that is not about batching."""
