"""The fingerprint of a model that a group of ranks has read."""

import torch.distributed as dist

from pissa_serve.actors.distributed.agreement import from_all_ranks, together
from pissa_serve.actors.formats.byte_reader import ByteReader
from pissa_serve.actors.formats.fingerprint import fingerprint, hashing_shares, tensor_digests


def shared_fingerprint(weights: ByteReader) -> str:
    """Collective."""
    share = hashing_shares(weights.entries, from_all_ranks(weights.files_read))[dist.get_rank()]
    parts = from_all_ranks(together(lambda: tensor_digests(weights, share)))
    return fingerprint(weights.entries, {name: digest for part in parts for name, digest in part.items()})
