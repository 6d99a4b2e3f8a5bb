"""The solver's memory, from shapes alone."""


def working_bytes(m_local: int, n: int, rank: int) -> int:
    """Estimate the peak memory that solving one matrix adds to its input."""
    return 8 * (m_local * n + 4 * n * n + (m_local + n) * rank)
