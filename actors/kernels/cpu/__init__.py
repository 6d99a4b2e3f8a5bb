"""The leaves for CPUs, on torch."""
