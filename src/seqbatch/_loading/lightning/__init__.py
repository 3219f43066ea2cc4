"""The callback that Lightning loads by itself, so that a user's module needs no hooks for us."""
