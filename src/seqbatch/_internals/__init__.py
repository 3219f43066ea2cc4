"""The private names of other libraries, with one module for each.

Any release may drop such a name. So each is looked up when it is used, and its loss costs a fast
path, with one warning, or gets a refusal that names the version.
"""
