"""A pool's planner between a pretended log, store and ranks, on a clock of its own."""
