"""Samplers: the state, ranks and resuming around the pure planner."""
