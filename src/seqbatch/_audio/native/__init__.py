"""MFCCs and log-mel energies by our kernel. `Extractor.by_scipy` is its twin."""
