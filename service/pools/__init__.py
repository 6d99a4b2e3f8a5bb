"""Running trainer pools: their supervision, and the coordinator that feeds each one's ranks from the log."""
