"""A kernel for the second device's own tests."""

import triton
import triton.language as tl


@triton.jit
def copy_from_address(address, target):
    source = tl.load(address).to(tl.pointer_type(tl.float32))
    tl.store(target + tl.program_id(0), tl.load(source + tl.program_id(0)))
