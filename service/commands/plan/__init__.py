"""`pissa plan`."""
