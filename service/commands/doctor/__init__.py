"""`pissa doctor`: finds what would keep the service from running here, and says how to mend it."""
