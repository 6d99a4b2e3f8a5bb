"""The Ray actors and their placement. No other folder of the actors imports Ray."""
