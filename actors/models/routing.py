"""Which experts each token visited, as the sampler reports it and a pass replays it. No torch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.description.feed_forward import Experts
from pissa_serve.clients.errors import InvalidRequestError


class RoutingShape(NamedTuple):
    """A token's routing is [layers, top_k] numbers of experts. A dense layer has zeros."""

    layers: int
    top_k: int
    experts: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("u1" if self.experts <= 256 else "<u2")

    @property
    def token_bytes(self) -> int:
        return self.layers * self.top_k * self.dtype.itemsize

    def read(self, routing: bytes) -> NDArray[Any]:
        """[tokens, layers, top_k]"""
        return np.frombuffer(routing, self.dtype).reshape(-1, self.layers, self.top_k)


def routing_shape(model: object) -> RoutingShape | None:
    """None: it has no router of ours."""
    blocks = [layer.feed_forward for layer in model.decoder.layers] if isinstance(model, Architecture) else []
    mixtures = [block for block in blocks if isinstance(block, Experts)]
    return RoutingShape(len(blocks), mixtures[0].top_k, mixtures[0].count) if mixtures else None


def required(shape: RoutingShape | None) -> RoutingShape:
    if shape is None:
        raise InvalidRequestError("This pool has no routing to replay: its model is dense, or transformers runs it.")
    return shape
