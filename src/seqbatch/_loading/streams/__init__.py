"""Bucketing for data that has no index."""
