"""Models as transformers builds them."""
