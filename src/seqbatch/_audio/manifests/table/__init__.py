"""The one reader of lengths files and manifests, as people really save them. No torch."""
