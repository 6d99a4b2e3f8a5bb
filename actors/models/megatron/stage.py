"""One rank's part of a frozen base model."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pissa_serve.actors.formats.projection import HEAD
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.architecture import EMBEDDING, FINAL_NORM, Architecture
from pissa_serve.actors.models.batch import Adapt, Batch
from pissa_serve.actors.models.geometry import local_sites
from pissa_serve.actors.models.layouts import share
from pissa_serve.actors.models.megatron.build import build_gpt
from pissa_serve.actors.models.megatron.hooks import LayerHooks, gather_rows, keep_local
from pissa_serve.actors.models.megatron.linears import layer_linears
from pissa_serve.actors.models.megatron.mixture import Mixture
from pissa_serve.actors.models.megatron.modules import PassContext
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.actors.models.megatron.weights import Binding, Weights, bind, bind_site, layer_bindings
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
        config, place = architecture.config, groups.place
        self.sites = local_sites(architecture, place)
        self.vocabulary = share(config.vocab_size, place.layout.tp, place.tp)
        self.gpt = build_gpt(config, groups, dtype, kernels)
        self._rope = Rope(config, groups.device)
        self._embedding: list[Binding] = []
        self._final_norm: list[Binding] = []
        self._head: list[Binding] = []
        if place.first_stage:
            self._embedding.append(bind(self.gpt.embedding.word_embeddings.weight, EMBEDDING, self.vocabulary))
        if place.last_stage:
            keep_local(self.gpt.output_layer)
            self._final_norm.append(bind(self.gpt.decoder.final_layernorm.weight, FINAL_NORM))
            self._head.append(bind_site(self.gpt.output_layer.weight, self.sites[HEAD]))
        bindings = [*self._embedding, *self._final_norm]
        for layer in self.gpt.decoder.layers:
            bindings += self._prepare(layer)
        if unbound := set(self.gpt.parameters()) - {binding.parameter for binding in (*bindings, *self._head)}:
            names = [name for name, parameter in self.gpt.named_parameters() if parameter in unbound]
            raise AssertionError(f"Megatron built parameters that no checkpoint tensor fills: {names}")
        if not streamed:
            self._load(bindings)
            if self._embedding and self._head and self._head[0].regions[0][0] == EMBEDDING:
                self._head[0].parameter.data = self._embedding[0].parameter.data
            else:
                self._load(self._head)

    @property
    def cache_bytes_per_token(self) -> int:
        config, layout = self.architecture.config, self.groups.place.layout
        heads = config.num_hidden_layers // layout.pp * (config.kv_heads // layout.tp)
        return 2 * heads * config.head_size * self.dtype.itemsize

    def activation_bytes_per_token(self, recompute: bool) -> int:
        """An upper estimate of what a training pass keeps on this rank for its backward pass."""
        config, layout = self.architecture.config, self.groups.place.layout
        hidden, item = config.hidden_size, self.dtype.itemsize
        heads = (config.num_attention_heads + config.kv_heads) * config.head_size // layout.tp
        # Norms keep their input in fp32. Adapters keep the input of each site, for the whole sequence.
        attention = 2 * (4 * hidden // layout.tp + item * hidden) + heads * (3 * item + 4 * config.qk_norm)
        layers = []
        for layer in self.groups.place.layers(config.num_hidden_layers):
            features = 4 * config.intermediate_size
            if config.experts and config.has_experts(layer):
                per_visit = 4 * config.experts.width + (1 + layout.etp) * hidden
                features = config.experts.top_k * per_visit + 4 * config.experts.shared_width + hidden
            layers.append(attention + item * features // layout.tp)
        kept = len(layers) * item * hidden // layout.tp if recompute else sum(layers)
        # A stage holds as many micro-batches as there are stages, and one layer's gradients besides.
        return layout.pp * kept + 2 * max(layers)

    def boundary(self, batch: Batch) -> Tensor:
        """An empty tensor of the shape in which this batch passes between pipeline stages."""
        shape = (len(batch.tokens) // self.groups.tp.size(), 1, self.architecture.config.hidden_size)
        return torch.empty(shape, dtype=self.dtype, device=self.groups.device)

    def forward(self, batch: Batch, received: Tensor | None) -> Tensor:
        """Run this stage's layers. The last stage gives [tokens, hidden], the others what the next one receives."""
        config = self.architecture.config
        if received is None:
            with self._loaded(self._embedding):
                received = self.gpt.embedding(batch.tokens[None], None) * config.multipliers.embedding
            # Its middle axis has a stride for which torch would multiply the rows one by one.
            received = received.view(-1).view(received.shape)
        # The graph must not depend on who has adapters where, or ranks would disagree on the backward collectives.
        received.requires_grad_(torch.is_grad_enabled())
        self.gpt.decoder.set_input_tensor(received)
        with self._loaded(self._final_norm):
            output: Tensor = self.gpt.decoder(
                received, PassContext(config, batch, self._rope.at(batch.positions, self.dtype))
            )
        self.gpt.decoder.set_input_tensor(None)
        return gather_rows(output, self.groups.tp).squeeze(1) if self.groups.place.last_stage else output

    def logits(self, hidden: Tensor, owners: RowGroups, adapt: Adapt | None) -> Tensor:
        """fp32 logits [rows, this rank's vocabulary]. The gradient of `hidden` is this rank's part of a sum."""
        with self._loaded(self._head):
            logits: Tensor = self.gpt.output_layer(hidden)[0]
        if adapt is not None:
            logits = adapt(self.sites[HEAD], hidden, logits, owners)
        if logits.shape[1] > len(self.vocabulary):
            logits = logits[:, : len(self.vocabulary)]
        multiplier = self.architecture.config.multipliers.logits
        return logits.float() if multiplier == 1 else logits.float() * multiplier

    def _prepare(self, layer: Any) -> list[Binding]:
        linears, experts = layer_linears(layer, self.sites), self.architecture.config.experts
        listeners: list[LayerHooks | Mixture] = [LayerHooks(linears, self.groups.tp)]
        if experts and isinstance(layer.mlp, Mixture):
            path = f"model.layers.{layer.layer_number - 1}.{experts.block}.experts"
            layer.mlp.sites = self.sites[f"{path}.gate_proj"], self.sites[f"{path}.down_proj"]
            listeners.append(layer.mlp)
        bindings = list(layer_bindings(layer, linears, self.architecture))
        layer.forward = functools.partial(self._run_layer, layer.forward, listeners, bindings)
        return bindings

    def _run_layer(
        self,
        forward: Callable[..., Any],
        listeners: Sequence[LayerHooks | Mixture],
        bindings: list[Binding],
        hidden_states: Tensor,
        attention_mask: PassContext,
        **rest: Any,
    ) -> Any:
        def run(hidden: Tensor) -> Any:
            for listener in listeners:  # told anew on recompute, when another batch may have passed since
                listener.batch = attention_mask.batch
            try:
                with self._loaded(bindings):
                    return forward(hidden, attention_mask, **rest)
            finally:
                for listener in listeners:
                    del listener.batch

        if self._recompute and torch.is_grad_enabled():
            # The reentrant form repeats the whole layer at a fixed point, which keeps the ranks' collectives in step.
            return checkpoint(run, hidden_states, use_reentrant=True, preserve_rng_state=False)
        return run(hidden_states)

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
