"""From examples to tokens, with those marked that are trained."""
