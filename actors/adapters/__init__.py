"""An adapter's state, how it starts and is saved, and the adapter store."""
