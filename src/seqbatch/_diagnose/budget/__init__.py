"""`find_budget`: the largest `max_tokens`, and the `cost`, with which a step fits in memory."""
