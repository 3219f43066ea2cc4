"""The native route: our own CPU kernel, which computes real steps only.

A call goes route.py (autograd) → launch.py (memory) → kernel/, which alone needs Numba.
"""
