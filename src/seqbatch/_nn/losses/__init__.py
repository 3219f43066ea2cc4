"""Losses over the real steps alone."""
