"""Finding the samples that would break or spoil a batch."""
