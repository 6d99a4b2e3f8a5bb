"""Packing, losses and the training step."""
