"""A pool's planner between a simulated log, store and ranks, on a clock of its own."""
