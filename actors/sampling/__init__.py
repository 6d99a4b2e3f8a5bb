"""Generation on a pool: the key-value cache, its schedule and the choice of tokens."""
