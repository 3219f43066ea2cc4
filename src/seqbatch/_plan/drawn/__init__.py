"""The schedule of buckets and of bins, whose batches are drawn at random. Start at schedule.py."""
