"""Pure functions from lengths, options, seed and epoch to index arrays. No torch."""
