"""Adapter layers, tenant state and the adapter store."""
