"""How public classes are pickled, and how the pickles of earlier releases are read."""
