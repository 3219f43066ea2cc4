"""Manifests and tables of lengths: a reader for each named format, and one for any table."""
