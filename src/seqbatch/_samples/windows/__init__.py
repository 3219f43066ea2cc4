"""Cutting long samples into windows, and joining the results for those windows."""
