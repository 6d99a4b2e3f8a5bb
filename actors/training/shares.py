"""Share out a GPU's free memory between activations, adapters and the key-value cache. No torch.

A pool's ranks and `pissa plan` both use it.
"""

from collections.abc import Mapping

from pissa_serve.actors.models.chunks import GPU_CHUNK_LOGITS
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.pools import Budgets

SHARES = {"micro_batch_tokens": 0.4, "device_bytes": 0.4, "cache_tokens": 0.2}
SPARE = 0.1
"""The share of free memory that is left for the solver, collectives and the allocator's gaps."""
HEAD_BYTES = 12 * GPU_CHUNK_LOGITS
"""A chunk of logits in fp32 and in the base's dtype, and its gradient."""
MIN_MICRO_BATCH_TOKENS = 256
MAX_MICRO_BATCH_TOKENS = 2**14
"""Larger ones multiply no faster, and make others wait longer for their turn."""
MAX_CACHE_TOKENS = 2**22
"""Each decoding step sends the device a number for each block."""


def room_in(free: int) -> float:
    """How much of what the base leaves free the three budgets may take together."""
    return (1 - SPARE) * free - HEAD_BYTES


def share_out(free: int, activation_bytes: int, cache_bytes: int, given: Mapping[str, int]) -> Budgets:
    """Choose the budgets that are not `given`. The activations' and the cache's bytes are those of one token."""
    unit_bytes = {"micro_batch_tokens": activation_bytes, "device_bytes": 1, "cache_tokens": max(1, cache_bytes)}
    taken = {name: value * unit_bytes[name] for name, value in given.items()}
    if taken.get("cache_tokens", 0) > free:
        raise InvalidRequestError(
            f"cache_tokens needs {taken['cache_tokens']:,} bytes on a GPU, and the base leaves {free:,}."
        )
    # The other two are limits, not allocations. One that is beyond the whole card limits nothing.
    room = room_in(free) - sum(size for size in taken.values() if size <= free)
    shares = {name: share for name, share in SHARES.items() if name not in given or taken[name] > free}
    if room <= 0 and len(given) < len(SHARES):
        raise InvalidRequestError(
            f"The base leaves {free:,} bytes on a GPU, which is too little beside the budgets that were set. "
            "Use more GPUs for the model, or set micro_batch_tokens, device_bytes and cache_tokens."
        )
    sizes = {
        name: max(1, int(room * share / sum(shares.values()) / unit_bytes[name])) for name, share in shares.items()
    }
    if "micro_batch_tokens" in sizes:
        # A power of two, so that a little more or less memory after a restart does not cut the passes differently.
        tokens = 1 << (sizes["micro_batch_tokens"].bit_length() - 1)
        sizes["micro_batch_tokens"] = min(max(tokens, MIN_MICRO_BATCH_TOKENS), MAX_MICRO_BATCH_TOKENS)
    if "cache_tokens" in sizes:
        sizes["cache_tokens"] = min(sizes["cache_tokens"], MAX_CACHE_TOKENS)
    return Budgets(**sizes | dict(given))
