"""The rows route: one call for each sample, which take turns and meet at some layers."""
