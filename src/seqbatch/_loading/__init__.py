"""Samplers, streams, and the loops over their batches."""
