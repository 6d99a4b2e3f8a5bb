"""Open the linears and the fused experts of a transformers model to adapters."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.kernels.cpu_products import frozen_linear
from pissa_serve.actors.kernels.experts import experts_linear
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.geometry import Shard, Site
from pissa_serve.actors.models.transformers.rectangles import Rectangle


def whole_sites(projections: Sequence[Projection]) -> dict[str, Site]:
    """A site for each linear, under its name, and for each 3-D parameter of experts, under that one's name."""
    held: dict[str, dict[str, list[Projection]]] = defaultdict(lambda: defaultdict(list))
    gated = {p.name.rsplit(".", 2)[0] for p in projections if p.expert is not None and p.target == "gate_proj"}
    for p in projections:
        name = p.name
        if p.expert is not None:
            block = p.name.rsplit(".", 2)[0]
            name = f"{block}.{'gate_up_proj' if block in gated and p.target != 'down_proj' else p.target}"
        held[name][p.target].append(p)
    sites = {}
    for number, (name, parts) in enumerate(held.items()):
        shards = tuple(map(_whole_shard, parts.values()))
        first = shards[0].projections[0]
        # Nothing is split here. Experts are marked as in Megatron, which tells the factor that they can share.
        sites[name] = Site(number, shards, splits_inputs=first.expert is not None and first.writes_hidden)
    return sites


def _whole_shard(projections: list[Projection]) -> Shard:
    outputs, inputs = projections[0].out_features, projections[0].in_features
    return Shard(tuple(projections), range(outputs), range(inputs), outputs)


class Hooks:
    rectangle: Rectangle | None = None
    """Set for the time of a pass. Without one, the model computes as transformers wrote it."""

    def __init__(self, model: Any, sites: dict[str, Site]) -> None:
        blocks: dict[str, dict[str, Site]] = defaultdict(dict)
        for name, site in sites.items():
            if site.is_expert:
                block, _, parameter = name.rpartition(".")
                blocks[block][parameter] = site
                continue
            linear = model.get_submodule(name)
            if type(linear) is torch.nn.Linear:
                product = functools.partial(frozen_linear, weight=linear.weight, bias=linear.bias)
                linear.forward = product  # type: ignore[method-assign]
            linear.register_forward_hook(functools.partial(self._after_linear, site))
        for block, by_parameter in blocks.items():
            experts = model.get_submodule(block)
            run = self._run_routed if hasattr(experts, "_apply_gate") else self._run_own_way
            experts.forward = functools.partial(self._run_experts, run, experts, experts.forward, by_parameter)

    def _after_linear(self, site: Site, _module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if self.rectangle is None or self.rectangle.adapt is None:
            return output
        return _adapted(self.rectangle, site, args[0], output, self.rectangle.groups(args[0].shape[:-1]))

    def _run_experts(
        self, run: Any, experts: Any, forward: Callable[..., Any], sites: dict[str, Site], *args: Any, **kwargs: Any
    ) -> Any:
        if self.rectangle is None:
            return forward(*args, **kwargs)
        return run(self.rectangle, experts, forward, sites, *args, **kwargs)

    @staticmethod
    def _run_routed(
        rectangle: Rectangle,
        experts: Any,
        _forward: Callable[..., Any],
        sites: dict[str, Site],
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
    ) -> Tensor:
        """For experts behind transformers' common interface, which gives each token's choices and their weights."""
        (tokens, top_k), count = top_k_index.shape, len(experts.down_proj)
        owners = rectangle.groups(hidden_states.shape[:-1])
        keys, order = (top_k_index * owners.owners + owners.row_owners[:, None]).flatten().sort(stable=True)
        every_key = torch.arange(count * owners.owners, device=keys.device)
        groups = RowGroups(torch.searchsorted(keys, every_key, right=True, out_int32=True), owners.owners, len(keys))
        expert_of = keys // owners.owners

        def project(name: str, x: Tensor) -> Tensor:
            weights = getattr(experts, name)
            y = experts_linear(x, weights.mT if experts.is_transposed else weights, groups)
            if experts.has_bias:
                y = y + getattr(experts, f"{name}_bias")[expert_of]
            return _adapted(rectangle, sites[name], x, y, groups)

        # Each row is picked once, so that the backward pass sums in a fixed order.
        rows = hidden_states.repeat_interleave(top_k, 0)[order]
        if experts.has_gate:
            rows = project("down_proj", experts._apply_gate(project("gate_up_proj", rows)))
        else:
            rows = project("down_proj", experts.act_fn(project("up_proj", rows)))
        if getattr(experts, "has_post_expert_norm", False):
            rows = experts._apply_post_expert_norm(rows, expert_of)
        by_token = rows[order.argsort()].view(tokens, top_k, -1)
        return (by_token * top_k_weights[:, :, None]).sum(1).to(hidden_states.dtype)

    @staticmethod
    def _run_own_way(
        rectangle: Rectangle,
        experts: Any,
        forward: Callable[..., Any],
        sites: dict[str, Site],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """For experts that each take every token, in one batched product."""
        with _BatchedProducts(rectangle, {id(getattr(experts, name)): site for name, site in sites.items()}):
            return forward(*args, **kwargs)


class _BatchedProducts(TorchFunctionMode):
    def __init__(self, rectangle: Rectangle, sites_by_weight: dict[int, Site]) -> None:
        super().__init__()
        self._rectangle, self._sites = rectangle, sites_by_weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        # The weight may be given as a transposed view.
        if func is torch.bmm and (site := self._sites.get(id(args[1])) or self._sites.get(id(args[1]._base))):
            groups = self._rectangle.groups(args[0].shape[1:2], len(output))
            return _adapted(self._rectangle, site, args[0], output, groups)
        return output


def _adapted(rectangle: Rectangle, site: Site, x: Tensor, y: Tensor, groups: RowGroups) -> Tensor:
    if rectangle.adapt is None:
        return y
    rows = x.reshape(groups.rows, len(site.shards[0].inputs))
    if torch.is_grad_enabled() and not rows.requires_grad:  # an adapter learns only from an input that does
        rows = rows.detach().requires_grad_()
    outputs = y.reshape(groups.rows, sum(shard.width for shard in site.shards)).contiguous()
    return rectangle.adapt(site, rows, outputs, groups).view(y.shape)
