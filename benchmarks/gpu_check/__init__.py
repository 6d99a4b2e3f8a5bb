"""What `scripts/gpu-check` runs. `__main__`, `wheels`, `parts` and `table` need only the standard library."""
