"""`Padded`, and collating samples into batches."""
