"""A whole frozen base on one rank, as transformers builds it."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt, Batch
from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.transformers.hooks import whole_sites
from pissa_serve.actors.models.transformers.loading import load_model
from pissa_serve.actors.models.transformers.outline import WholeModel
from pissa_serve.actors.models.transformers.rectangles import PADDED_SHARE, Rectangle, deal_to_rectangles
from pissa_serve.actors.models.transformers.runner import Runner
from pissa_serve.actors.models.transformers.trials import try_out
from pissa_serve.clients.errors import ModelError

if TYPE_CHECKING:
    from pissa_serve.actors.models.megatron.process_groups import Groups

CACHE_COPIES = 3
"""A cache is padded, and exists twice while its sequences are rearranged."""
STATE_TOKENS = 256
"""So many tokens of the cache's budget stand for a sample of a model that keeps only a state."""
MEASURED_TOKENS = 1024


class WholeStage:
    """A `Stage`. Each sequence is a row of its own in a rectangle, so no state or attention passes between them."""

    def __init__(
        self,
        config: Mapping[str, Any],
        architecture: WholeModel,
        groups: "Groups",
        weights: TensorReader,
        dtype: torch.dtype,
        *,
        recompute: bool = False,
    ) -> None:
        self.architecture, self.groups, self.dtype = architecture, groups, dtype
        self.sites, self.vocabulary = whole_sites(architecture.projections), range(architecture.vocab_size)
        model = load_model(config, weights, dtype, groups.device)
        try:
            self.runner = Runner(model, self.sites, groups.device)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise ModelError(f"{type(model).__name__} does not run on tokens alone: {error}") from error
        self.runner.recompute = recompute
        self.abilities = try_out(self.runner, self.sites, architecture.vocab_size, dtype)

    @property
    def cache_bytes_per_token(self) -> int:
        return CACHE_COPIES * self._token_bytes

    def cache_tokens_for(self, length: int) -> int:
        """How much of the cache's budget a sample of this length takes."""
        abilities = self.abilities
        state = -(-abilities.state_bytes // self._token_bytes)
        return state if abilities.state_bytes and not abilities.token_bytes else state + length

    @property
    def _token_bytes(self) -> int:
        return self.abilities.token_bytes or max(1, self.abilities.state_bytes // STATE_TOKENS)

    def activation_bytes_per_token(self, recompute: bool) -> int:
        """Measured on one sequence. Attention without a fused kernel takes more for each token of a longer one."""
        length = min(MEASURED_TOKENS, self.architecture.context or MEASURED_TOKENS)
        weights = {tensor.untyped_storage().data_ptr() for tensor in self.runner.model.parameters()}
        saved: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

        def keep_input(_site: Site, x: Tensor, y: Tensor, _groups: RowGroups) -> Tensor:
            keep(x)
            return y + x[:, :1].to(y.dtype)

        def end_layer(*_: Any) -> None:
            layers.append(sum(each.untyped_storage().nbytes() for at, each in saved.items() if at not in weights))
            saved.clear()

        layers: list[int] = []
        tokens = torch.arange(length, device=self.groups.device)[None] % self.architecture.vocab_size
        with (
            ExitStack() as stack,
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda _: tokens),
        ):
            stack.callback(setattr, self.runner, "recompute", self.runner.recompute)
            self.runner.recompute = False
            for layer in self.runner.layers:
                stack.enter_context(layer.register_forward_hook(end_layer))
            hidden, _ = self.runner.hidden(Rectangle(tokens, [0], 1, keep_input))
        kept = len(layers) * hidden.nbytes if recompute else sum(layers)
        return int(PADDED_SHARE * (kept + 2 * max(layers)) / length)

    def boundary(self, batch: Batch) -> Tensor:
        raise AssertionError("A whole model has no neighbouring stage.")

    def forward(self, batch: Batch, received: Tensor | None) -> Tensor:
        positions, row_owners = torch.stack((batch.positions, batch.owners.row_owners)).cpu()
        starts = (positions == 0).nonzero()[:, 0]
        lengths, owned_by = starts.diff(append=torch.tensor([len(positions)])), row_owners[starts].tolist()
        sizes, device = lengths.tolist(), self.groups.device
        pieces, rows = [], []
        for members in deal_to_rectangles(sizes, lambda index: self.kind(sizes[index], owned_by[index])):
            columns = torch.arange(max(sizes[index] for index in members))
            real = columns < lengths[members, None]
            places = starts[members, None] + columns.minimum(
                lengths[members, None] - 1
            )  # the last token is the padding
            owners = [owned_by[index] for index in members]
            rectangle = Rectangle(batch.tokens[places.to(device)], owners, batch.owners.owners, batch.adapt)
            hidden, _ = self.runner.hidden(rectangle)
            pieces.append(hidden.flatten(0, 1)[real.flatten().nonzero()[:, 0].to(device)])
            rows.append(places[real])
        packed = torch.cat(pieces)[torch.cat(rows).argsort().to(device)]
        return packed.requires_grad_() if torch.is_grad_enabled() else packed

    def logits(self, hidden: Tensor, owners: RowGroups, adapt: Adapt | None) -> Tensor:
        logits = self.runner.logits(hidden, owners, adapt)[:, : len(self.vocabulary)].float()
        # The caller overwrites them, and a cap may need its own result for the backward pass.
        return logits.clone() if logits.requires_grad else logits

    def kind(self, length: int, owner: int) -> tuple[int, int]:
        """Equal for sequences that can share a rectangle."""
        return self.runner.scaling.of(length), 0 if self.abilities.mixes else owner
