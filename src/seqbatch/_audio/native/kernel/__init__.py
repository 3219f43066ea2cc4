"""The feature kernel's code, which is imported only to compile it.

Each lane of a vector holds another frame, so no step after the first needs to shuffle lanes. A
slot is one vector in memory: the same sample, or frequency, of WIDTH frames.
"""
