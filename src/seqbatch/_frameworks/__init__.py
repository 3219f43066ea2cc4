"""Every private name, stack frame and patch of another library that we rely on, a file for each.

Where a name is missing, we lose a fast path or refuse. We never guess.
"""
