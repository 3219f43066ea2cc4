"""A reader for each toolkit's format. It returns None for a file that lacks the format's marks."""
