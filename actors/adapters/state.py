"""One adapter's whole training state on one rank."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pissa_serve.actors.adapters.flat_layout import FlatLayout, Section
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.models.adapting import Operands

PENDING = ("grad", "partial")
"""Present only at times: the gradient of finished requests, and that of the request under way."""


class Bounds(NamedTuple):
    """No weight, and no first moment, is larger on this rank."""

    weight: float
    moment: float


def inventory(spec: AdapterSpec, size: int, frozen: bool) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor that an adapter always has. All are fp32. A frozen one has only its terms."""
    if frozen:
        return {"weight": (spec.terms, size)}
    return {**dict.fromkeys(spec.kinds, (size,)), "step": (), "earlier_steps": ()}


def buffer_bytes(spec: AdapterSpec, size: int, frozen: bool) -> list[int]:
    """The buffers that an adapter can come to have in any tier."""
    return [4 * size * spec.terms] if frozen else [4 * size] * (len(spec.kinds) + len(PENDING))


def operand_bytes(spec: AdapterSpec, layout: FlatLayout, frozen: bool) -> int:
    """What its products take besides, on the device. Terms that the state holds in the right dtype take nothing."""
    total = 0
    for section in layout.sections:
        dtype = _dtype(spec, section)
        if dtype != torch.float32 or (spec.terms > 1 and not frozen):
            total += spec.terms * dtype.itemsize * (section.elements.stop - section.elements.start)
    return total


def _dtype(spec: AdapterSpec, section: Section) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, spec.expert_dtype if section.experts and spec.expert_dtype else spec.dtype)
    return dtype


class AdapterState:
    """All state is in `tensors`: there is no shared optimizer, and nothing else that a swap could leave behind.

    A PiSSA adapter adds `s·(B·(A−A₀) + (B−B₀)·A₀)·x` to the unchanged base. That equals `s·(BA − B₀A₀)·x`, is exactly
    zero at the start, and keeps small updates when cast to 16 bits, because the differences are taken in fp32.
    """

    def __init__(
        self, spec: AdapterSpec, layout: FlatLayout, tensors: Mapping[str, Tensor], frozen: bool = False
    ) -> None:
        expected = inventory(spec, layout.size, frozen) | {name: (layout.size,) for name in PENDING if name in tensors}
        if (found := {name: tuple(tensor.shape) for name, tensor in tensors.items()}) != expected:
            raise AssertionError(f"An adapter's state must be {expected}, not {found}.")
        self.spec, self.layout, self.frozen = spec, layout, frozen
        self.tensors = dict(tensors)
        self._terms: list[Tensor] | None = None
        self.bounds: Bounds | None = None
        """Like the terms, they can be made again from the tensors."""

    def open_request(self, first_piece: bool) -> None:
        if first_piece:
            self.tensors.pop("partial", None)
            self.tensors["partial"] = torch.zeros_like(self.tensors["weight"])

    def weights_changed(self, bounds: Bounds | None = None) -> None:
        self._terms, self.bounds = None, bounds

    def operands(self, learning: bool = False) -> list[Operands]:
        """The terms are made at the first pass after a step, and then kept. A learner's gradient goes to `partial`."""
        sections, scale = self.layout.sections, self.spec.settings.scale
        if self._terms is None:
            self._terms = [self._terms_of(section) for section in sections]
        gradients = [self.tensors["partial"][None, s.elements] if learning else None for s in sections]
        return [
            Operands(s.experts, terms, s.places, scale, gradient, s.shares)
            for s, terms, gradient in zip(sections, self._terms, gradients, strict=True)
        ]

    def frozen_copy(self) -> dict[str, Tensor]:
        """The tensors of a frozen adapter with the present update, which is all that sampling needs."""
        terms = self.tensors["weight"].new_empty(self.spec.terms, self.layout.size)
        self._write_terms(terms, slice(0, self.layout.size))
        return {"weight": terms}

    def _terms_of(self, section: Section) -> Tensor:
        weight, dtype, elements = self.tensors["weight"], _dtype(self.spec, section), section.elements
        if self.frozen or self.spec.terms == 1:
            return weight.view(self.spec.terms, -1)[:, elements].to(dtype)
        terms = weight.new_empty(self.spec.terms, elements.stop - elements.start, dtype=dtype)
        self._write_terms(terms, elements)
        return terms

    def _write_terms(self, terms: Tensor, elements: slice) -> None:
        weight = self.tensors["weight"]
        if self.spec.terms == 1:
            terms[0] = weight[elements]
            return
        start = self.tensors["start"]
        for region in self.layout.regions:
            if elements.start <= region.elements.start < elements.stop:
                a, b = slice(region.elements.start, region.first_b), slice(region.first_b, region.elements.stop)
                terms_a, terms_b = (terms[:, s.start - elements.start : s.stop - elements.start] for s in (a, b))
                torch.sub(weight[a], start[a], out=terms_a[0])
                terms_b[0] = weight[b]
                terms_a[1] = start[a]
                torch.sub(weight[b], start[b], out=terms_b[1])
