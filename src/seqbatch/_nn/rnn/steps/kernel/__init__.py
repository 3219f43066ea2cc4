"""Compiled code. Only Numba's compiler imports it."""
