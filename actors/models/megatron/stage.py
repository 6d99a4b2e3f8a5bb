"""One rank's part of a frozen base model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from pissa_serve.actors.formats.projection import HEAD
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models import footprint
from pissa_serve.actors.models.architecture import EMBEDDING, FINAL_NORM, Architecture
from pissa_serve.actors.models.batch import Adapt, Batch
from pissa_serve.actors.models.geometry import local_sites
from pissa_serve.actors.models.layouts import share
from pissa_serve.actors.models.megatron.build import build_gpt
from pissa_serve.actors.models.megatron.layer import Pass
from pissa_serve.actors.models.megatron.linears import gather_rows, keep_local
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.actors.models.megatron.weights import Binding, Weights, bind, bind_site
from pissa_serve.actors.models.rope import Rope
from pissa_serve.clients.schemas.pools import Kernels


class Stage:
    """A `GPTModel` that takes packed tokens and adapters, and gives its logits a few rows at a time.

    With `streamed`, each layer's weights are read when the pass reaches it and dropped afterwards: one forward pass
    then needs the memory of one layer.
    """

    def __init__(
        self,
        architecture: Architecture,
        groups: Groups,
        weights: Weights,
        dtype: torch.dtype,
        *,
        kernels: Kernels = "torch",
        recompute: bool = False,
        streamed: bool = False,
    ) -> None:
        self.architecture, self.groups, self.dtype = architecture, groups, dtype
        self._weights, self._recompute, self._streamed = weights, recompute, streamed
        decoder, place, vectors = architecture.decoder, groups.place, architecture.vectors
        self.sites = local_sites(architecture, place)
        self.vocabulary = share(decoder.vocab_size, place.layout.tp, place.tp)
        self.gpt = build_gpt(architecture, self.sites, groups, dtype, kernels)
        rotaries = {decoder.layers[number].mixer.rotary for number in place.layers(architecture.num_layers)}
        self._ropes = {rotary: Rope(rotary, groups.device) for rotary in rotaries if rotary}
        self._embedding_multiplier = decoder.multipliers.embedding
        if decoder.multipliers.rounds_embedding:
            self._embedding_multiplier = torch.tensor(self._embedding_multiplier, dtype=dtype).item()
        self._embedding: list[Binding] = []
        self._final_norm: list[Binding] = []
        self._head: list[Binding] = []
        if place.first_stage:
            self._embedding.append(bind(self.gpt.embedding.word_embeddings.weight, vectors[EMBEDDING], self.vocabulary))
        if place.last_stage:
            keep_local(self.gpt.output_layer)
            self._final_norm.append(bind(self.gpt.decoder.final_layernorm.weight, vectors[FINAL_NORM]))
            self._head.append(bind_site(self.gpt.output_layer.weight, self.sites[HEAD]))
        bindings = [*self._embedding, *self._final_norm]
        for layer in self.gpt.decoder.layers:
            bindings += layer.bindings
        if unbound := set(self.gpt.parameters()) - {binding.parameter for binding in (*bindings, *self._head)}:
            names = [name for name, parameter in self.gpt.named_parameters() if parameter in unbound]
            raise AssertionError(f"Megatron built parameters that no checkpoint tensor fills: {names}")
        if not streamed:
            self._load(bindings)
            if self._embedding and self._head and architecture.shares_embedding:
                self._head[0].parameter.data = self._embedding[0].parameter.data
            else:
                self._load(self._head)

    @property
    def cache_bytes_per_token(self) -> int:
        return footprint.cache_bytes_per_token(self.architecture, self.groups.place, self.dtype.itemsize)

    def activation_bytes_per_token(self, recompute: bool) -> int:
        place, item_bytes = self.groups.place, self.dtype.itemsize
        return footprint.activation_bytes_per_token(self.architecture, place, item_bytes, recompute)

    def boundary(self, batch: Batch) -> Tensor:
        """An empty tensor of the shape in which this batch passes between pipeline stages."""
        shape = (len(batch.tokens) // self.groups.tp.size(), self.architecture.decoder.hidden_size)
        return torch.empty(shape, dtype=self.dtype, device=self.groups.device)

    def forward(self, batch: Batch, received: Tensor | None) -> Tensor:
        """Run this stage's layers. The last stage gives [tokens, hidden], the others what the next one receives."""
        if received is None:
            with self._loaded(self._embedding):
                received = self.gpt.embedding(batch.tokens[None], None).squeeze(1) * self._embedding_multiplier
        # The graph must not depend on who has adapters where, or ranks would disagree on the backward collectives.
        received.requires_grad_(torch.is_grad_enabled())
        self.gpt.decoder.set_input_tensor(received)
        rotations = {rotary: rope.at(batch.positions, self.dtype) for rotary, rope in self._ropes.items()}
        with self._loaded(self._final_norm):
            output: Tensor = self.gpt.decoder(received, Pass(batch, rotations, self._recompute, self._loaded))
        self.gpt.decoder.set_input_tensor(None)
        return gather_rows(output, self.groups.tp) if self.groups.place.last_stage else output

    def logits(self, hidden: Tensor, owners: RowGroups, adapt: Adapt | None) -> Tensor:
        """fp32 logits [rows, this rank's vocabulary]. The gradient of `hidden` is this rank's part of a sum."""
        with self._loaded(self._head):
            logits: Tensor = self.gpt.output_layer(hidden)[0]
        if adapt is not None:
            logits = adapt(self.sites[HEAD], hidden, logits, owners)
        if logits.shape[1] > len(self.vocabulary):
            logits = logits[:, : len(self.vocabulary)]
        multiplier = self.architecture.decoder.multipliers.logits
        return logits.float() if multiplier == 1 else logits.float() * multiplier

    def _load(self, bindings: Sequence[Binding]) -> None:
        for binding in bindings:
            binding.load(self._weights, self.groups.device)

    @contextmanager
    def _loaded(self, bindings: Sequence[Binding]) -> Iterator[None]:
        streamed = bindings if self._streamed else ()
        self._load(streamed)
        yield
        for binding in streamed:
            binding.unload()
