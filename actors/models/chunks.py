"""How many rows the output head takes at a time. No torch."""

CHUNK_LOGITS = 2**23
GPU_CHUNK_LOGITS = 2**27
MIN_CHUNK_ROWS = 256
"""With fewer, the time goes to reading the head's weight."""


def chunk_rows(vocab_size: int, tp: int, on_gpu: bool) -> int:
    """From the whole vocabulary's size: the ranks' shares can differ, and their chunks must not."""
    return max(MIN_CHUNK_ROWS, (GPU_CHUNK_LOGITS if on_gpu else CHUNK_LOGITS) * tp // vocab_size)
