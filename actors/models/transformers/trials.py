"""Try a loaded model on a few tokens, to find out what it can do and to refuse what would be silently wrong.

Each trial compares two ways to the same numbers. A shortcut that fails its trial is not taken.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt
from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.transformers import caches
from pissa_serve.actors.models.transformers.rectangles import Rectangle
from pissa_serve.actors.models.transformers.runner import Runner
from pissa_serve.clients.errors import ModelError

logger = logging.getLogger(__name__)
_LENGTH = "get_seq_length"
LENGTHS = (11, 5, 8)
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.03}
"""For the median over tokens of the relative error. Rounding can send a single token to other experts."""


@dataclass(frozen=True)
class Abilities:
    mixes: bool
    """Whether several adapters' sequences can share a rectangle."""
    caches: bool
    """Whether its cache gives what a full pass would, also after its sequences are rearranged."""
    joins: bool
    """Whether sequences of different lengths can share a cache."""
    token_bytes: int
    state_bytes: int
    """See `Past.sizes`."""


@torch.no_grad()
def try_out(runner: Runner, sites: Mapping[str, Site], vocab_size: int, dtype: torch.dtype) -> Abilities:
    trials = _Trials(runner, vocab_size, TOLERANCES[dtype])
    name = type(runner.model).__name__
    musts = {
        "its logits cannot be computed a few rows at a time": trials.head,
        "a token's result depends on later tokens, on other sequences or on earlier passes": trials.isolation,
        "it uses a projection's weight in a way that an adapter cannot follow": lambda: trials.adapters(sites),
    }
    for fault, trial in musts.items():
        if reason := _failure(trial):
            raise ModelError(f"{name} cannot run in a pool: {fault} ({reason}).")

    def can(trial: Callable[[], None], otherwise: str) -> bool:
        if reason := _failure(trial):
            logger.warning("%s %s (%s).", name, otherwise, reason)
        return not reason

    mixes = can(trials.mixing, "takes one adapter's sequences at a time")
    has_cache = can(trials.caching, "samples without a cache, computing each sequence again for each token")
    joins = has_cache and can(trials.joining, "decodes sequences together only while they are one request's")
    return Abilities(mixes, has_cache, joins, *(trials.past(0, 2).sizes() if has_cache else (0, 0)))


def _failure(trial: Callable[[], None]) -> str | None:
    try:
        trial()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]
    return None


def _weaken(_site: Site, _x: Tensor, y: Tensor, groups: RowGroups) -> Tensor:
    """Stands for adapters: each owner scales every product by a number of its own."""
    return y * (1 - 0.25 * groups.row_owners[:, None]).to(y.dtype)


class _Trials:
    def __init__(self, runner: Runner, vocab_size: int, tolerance: float) -> None:
        self._runner, self._tolerance = runner, tolerance
        # The ends of a vocabulary hold the special tokens.
        shape, generator = (len(LENGTHS), max(LENGTHS)), torch.Generator().manual_seed(0)
        self._tokens = torch.randint(vocab_size // 8, vocab_size // 2, shape, generator=generator).to(runner.device)

    def head(self) -> None:
        expected = self._runner.model(input_ids=self._tokens[:1], use_cache=False, return_dict=True).logits[0]
        owners = RowGroups.of_sizes([len(expected)], self._runner.device)
        self._compare(self._runner.logits(self._alone(0), owners, None), expected)

    def isolation(self) -> None:
        self._compare_rows([0] * len(LENGTHS), None)

    def mixing(self) -> None:
        self._compare_rows(range(len(LENGTHS)), _weaken)

    @torch.enable_grad()
    def adapters(self, sites: Mapping[str, Site]) -> None:
        """A backward pass works, and the model does not depend on the weight of a site that it never called."""
        called: set[Site] = set()

        def note(site: Site, x: Tensor, y: Tensor, _groups: RowGroups) -> Tensor:
            called.add(site)
            return y + 0 * x.sum(1, keepdim=True).to(y.dtype)

        self._alone(0, adapt=note).sum().backward()
        for name, site in sites.items():
            if site not in called and site.shards[0].projections[0].layer is not None:
                weight = self._runner.model.get_parameter(name if site.is_expert else f"{name}.weight")
                weight.requires_grad_()
                used = self._alone(0).requires_grad
                weight.requires_grad_(False)
                if used:
                    raise ValueError(f"{name} is read and not called")

    def caching(self) -> None:
        past = self.past(0, LENGTHS[0] - 2)
        self.past(1, LENGTHS[1])  # a model that keeps state outside its cache is now misled
        self._compare_steps(past.rows([0, 0], self._runner.device), [0, 0])

    def joining(self) -> None:
        parts = [self.past(row, length - 2) for row, length in enumerate(LENGTHS)]
        if not parts[0].joinable:
            raise ValueError("its cache is of a kind of its own")
        past = caches.join(parts)

        # Such a layer would count padding as positions, maybe with no effect before thousands of them.
        def refuse(*_: Any, **__: Any) -> int:
            raise ValueError("a layer asks for the cache's length")

        with ExitStack() as hooks:
            for layer in self._runner.layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: setattr(past.cache, _LENGTH, refuse)))
                hooks.enter_context(layer.register_forward_hook(lambda *_: delattr(past.cache, _LENGTH)))
            self._compare_steps(past, range(len(LENGTHS)))

    def past(self, row: int, length: int) -> caches.Past:
        return caches.start(self._runner, Rectangle(self._tokens[row : row + 1, :length], [1], 2, _weaken))[1]

    def _alone(self, row: int, owner: int = 0, adapt: Adapt | None = None) -> Tensor:
        rectangle = Rectangle(self._tokens[row : row + 1, : LENGTHS[row]], [owner], len(LENGTHS), adapt)
        return self._runner.hidden(rectangle)[0][0]

    def _compare_rows(self, owners: Sequence[int], adapt: Adapt | None) -> None:
        together, _ = self._runner.hidden(Rectangle(self._tokens, owners, len(LENGTHS), adapt))
        for row, length in enumerate(LENGTHS):
            self._compare(together[row, :length], self._alone(row, owners[row], adapt))

    def _compare_steps(self, past: caches.Past, rows: Sequence[int]) -> None:
        steps = []
        for _ in range(2):
            tokens = self._tokens[list(rows), past.lengths][:, None]
            steps.append(caches.advance(self._runner, past, Rectangle(tokens, [1] * len(rows), 2, _weaken)))
        for row, actual in zip(rows, torch.stack(steps, 1), strict=True):
            self._compare(actual, self._alone(row, 1, _weaken)[-2:])

    def _compare(self, actual: Tensor, expected: Tensor) -> None:
        actual, expected = actual.float(), expected.float()
        error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median().item()
        if not error <= self._tolerance:
            raise ValueError(f"the results differ by {error:.2%}")
