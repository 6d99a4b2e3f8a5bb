"""Exports in the engines' own code. `scripts/check-engines` runs this, and pytest does not."""
