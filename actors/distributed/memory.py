"""A rank's allocator."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. By default it returns them to the kernel, and each pass faults them in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max = -1, -2, -4
        for option, value in ((mmap_max, 0), (top_pad, 2**26), (trim_threshold, 2**30)):
            ctypes.CDLL(None).mallopt(option, value)


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for this on a GPU, and only a message on the CPU."""
    refusals = ("allocate memory", "bad_alloc", "out of memory")
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(map(str(error).count, refusals))
