"""The native route: our own CPU kernel, which computes real steps only.

A call goes route.py → layer.py (autograd) → launch.py (memory) → threads.py → kernel/. Only
kernel/ imports Numba, and compiled.py keeps its machine code on disk.
"""
