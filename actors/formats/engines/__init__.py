"""Adapters as serving engines read them. Each engine's module lays one out, or refuses with the reason."""
