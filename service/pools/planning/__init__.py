"""Decides a pool's next call, and applies its outcome. Plain Python: no clock, no database, no tensors and no Ray."""
