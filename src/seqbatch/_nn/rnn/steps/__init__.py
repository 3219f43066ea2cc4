"""Cells and linear layers that a loop calls on a few rows at a time. Start at layers.py.

The kernel multiplies by the weights as torch stores them. So no copy of a weight can go stale,
and nothing needs to know where a call of the model begins or ends.
"""
