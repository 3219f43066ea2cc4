"""A reader for each toolkit's format. Each has `recognises(file)` and `read(file)`."""
