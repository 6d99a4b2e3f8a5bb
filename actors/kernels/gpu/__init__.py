"""The leaves for GPUs, in Triton. Only ranks with a GPU import this package.

Every element of a result is summed by one program in a fixed order. There are no atomics, so results repeat.
"""
