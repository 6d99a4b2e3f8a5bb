"""One adapter's whole training state on one rank."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pissa_serve.actors.adapters.flat_layout import FlatLayout
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.models.adapting import Operands, add_product_
from pissa_serve.actors.models.geometry import Site

PENDING = ("grad", "partial")
"""Present only at times: the gradient of finished requests, and that of the request under way."""


def inventory(spec: AdapterSpec, size: int, frozen: bool) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor that a tenant always has. All are fp32."""
    if frozen:
        return {"weight": (size,)}
    return {**dict.fromkeys(spec.kinds, (size,)), "step": ()}


def peak_bytes(spec: AdapterSpec, size: int, frozen: bool) -> int:
    return 4 * size * (1 if frozen else len(spec.kinds) + len(PENDING))


class AdapterState:
    """All state is in `tensors`: there is no shared optimizer, and nothing else that a swap could leave behind.

    A PiSSA tenant adds `s·(B·(A−A₀) + (B−B₀)·A₀)·x` to the unchanged base. That equals `s·(BA − B₀A₀)·x`, is exactly
    zero at the start, and keeps small updates when cast to 16 bits, because the differences are taken in fp32.
    """

    def __init__(
        self, spec: AdapterSpec, layout: FlatLayout, tensors: Mapping[str, Tensor], frozen: bool = False
    ) -> None:
        expected = inventory(spec, layout.size, frozen) | {name: (layout.size,) for name in PENDING if name in tensors}
        if (found := {name: tuple(tensor.shape) for name, tensor in tensors.items()}) != expected:
            raise AssertionError(f"A tenant's state must be {expected}, not {found}.")
        self.spec, self.layout, self.frozen = spec, layout, frozen
        self.tensors = dict(tensors)
        self._scale = spec.settings.scale
        self._dtypes = {False: getattr(torch, spec.dtype), True: getattr(torch, spec.expert_dtype or spec.dtype)}
        self._views: dict[str, dict[Site, tuple[Tensor, Tensor]]] = {}
        self._operands: dict[Site, Operands] = {}

    def open_request(self, first_piece: bool) -> None:
        if first_piece:
            self.drop("partial")
            self.tensors["partial"] = torch.zeros_like(self.tensors["weight"])

    def drop(self, name: str) -> Tensor | None:
        self._views.pop(name, None)
        return self.tensors.pop(name, None)

    def low_rank(self, site: Site) -> tuple[Tensor, Tensor]:
        """The update at a site as an ordinary LoRA in fp32, shaped like `Slot.views`; for PiSSA, of twice the rank."""
        a, b = self._view("weight", site)
        if "start" not in self.tensors:
            return a, b
        a0, b0 = self._view("start", site)
        return torch.cat((a - a0, a0), 1), torch.cat((b, b - b0))

    def operands(self, site: Site) -> Operands | None:
        if (known := self._operands.get(site)) or (slot := self.layout.slots.get(site)) is None:
            return known
        (down, up), dtype = self.low_rank(site), self._dtypes[site.is_expert]
        operands = Operands(down.flatten(0, 1).to(dtype), up.to(dtype), slot.columns, self._scale)
        if dtype == torch.float32 and "start" not in self.tensors:  # mere views, which follow the weights
            self._operands[site] = operands
        return operands

    def accumulate(self, site: Site, x: Tensor, inner: Tensor, d_inner: Tensor, d_y: Tensor) -> None:
        slot = self.layout.slots[site]
        d_a, d_b = self._view("partial", site)
        if "start" in self.tensors:
            # Only A−A₀ moves with A, and A·x is the sum of the two halves.
            halves = (len(slot.shards), 2, slot.rank)
            d_inner = d_inner.unflatten(1, halves)[:, :, 0].flatten(1)
            inner = inner.unflatten(1, halves).sum(2).flatten(1)
        add_product_(d_a.flatten(0, 1), d_inner.T, x, self._scale)
        for part, (in_output, in_up) in zip(inner.chunk(len(slot.columns), 1), slot.columns, strict=True):
            add_product_(d_b[:, in_up], part.T, d_y[:, in_output], self._scale)

    def _view(self, name: str, site: Site) -> tuple[Tensor, Tensor]:
        views = self._views.setdefault(name, {})
        if site not in views:
            views[site] = self.layout.slots[site].views(self.tensors[name])
        return views[site]
