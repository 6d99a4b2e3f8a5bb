"""What training and sampling ask of a frozen base, whether Megatron or transformers runs it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.models.geometry import Site

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from pissa_serve.actors.kernels.row_groups import RowGroups
    from pissa_serve.actors.models.batch import Adapt, Batch
    from pissa_serve.actors.models.megatron.process_groups import Groups


class Outline(Protocol):
    """What adapters need to know of a model. It has no tensors, and can be sent to another process."""

    @property
    def projections(self) -> tuple[Projection, ...]:
        """In the model's order; the output head is last."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def num_layers(self) -> int: ...

    @property
    def num_experts(self) -> int: ...


class Stage(Protocol):
    """One rank's part of a frozen base model. It takes packed tokens and adapters, and gives logits a few at a time."""

    @property
    def architecture(self) -> Outline: ...

    @property
    def groups(self) -> "Groups": ...

    @property
    def dtype(self) -> "torch.dtype": ...

    @property
    def sites(self) -> Mapping[str, Site]:
        """Where adapters act on this rank."""

    @property
    def vocabulary(self) -> range:
        """The tokens whose logits this rank computes."""

    @property
    def cache_bytes_per_token(self) -> int:
        """What sampling keeps on this rank for each token."""

    def activation_bytes_per_token(self, recompute: bool) -> int:
        """An upper estimate of what a training pass keeps on this rank for its backward pass."""

    def boundary(self, batch: "Batch") -> "Tensor":
        """An empty tensor of the shape in which this batch passes between pipeline stages."""

    def forward(self, batch: "Batch", received: "Tensor | None") -> "Tensor":
        """Run this stage's layers. The last stage gives [tokens, hidden], the others what the next one receives."""

    def logits(self, hidden: "Tensor", owners: "RowGroups", adapt: "Adapt | None") -> "Tensor":
        """fp32 logits [rows, this rank's vocabulary]. The gradient of `hidden` is this rank's part of a sum."""
