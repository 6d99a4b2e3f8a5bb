"""A transformers model's own forward pass, cut in two at the input of its output head."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pissa_serve.actors.formats.projection import HEAD
from pissa_serve.actors.kernels.cpu_products import frozen_linear
from pissa_serve.actors.kernels.row_groups import RowGroups
from pissa_serve.actors.models.batch import Adapt
from pissa_serve.actors.models.geometry import Site
from pissa_serve.actors.models.transformers.discovery import decoder_layers
from pissa_serve.actors.models.transformers.hooks import Hooks
from pissa_serve.actors.models.transformers.rectangles import Rectangle
from pissa_serve.actors.models.transformers.rotary import LengthScaling


class Runner:
    """Both halves run the model's `forward`, so whatever it does around its head, such as capping, is done here too.

    For the first half the head is given no rows. For the second the decoder repeats a recorded answer, and the head is
    given the wanted rows in its place.
    """

    def __init__(self, model: Any, sites: dict[str, Site], device: torch.device) -> None:
        self.model, self.device, self.scaling = model, device, LengthScaling(model)
        self.recompute = False
        self.layers = [layer for _, layer in decoder_layers(model)]
        self._head, self._head_site = model.get_output_embeddings(), sites[HEAD]
        self._hooks = Hooks(model, {name: site for name, site in sites.items() if name != HEAD})
        self._some_tokens = torch.zeros(1, 2, dtype=torch.long, device=device)
        self._decoder, self._recorded = self._record_decoder()
        for layer in self.layers:
            layer.forward = functools.partial(self._run_layer, layer.forward)

    def hidden(self, rectangle: Rectangle, use_cache: bool = False, **inputs: Any) -> tuple[Tensor, Any]:
        """What the head would be given, [sequences, width, features], and the model's output with its cache."""
        given: list[Tensor] = []

        def withhold(_head: Any, args: tuple[Tensor]) -> Tensor:
            given.append(args[0])
            return args[0].detach()[:, :0]

        with self._within(rectangle), self._head.register_forward_pre_hook(withhold):
            output = self.model(input_ids=rectangle.tokens, use_cache=use_cache, return_dict=True, **inputs)
        (hidden,) = given
        return hidden, output

    def logits(self, hidden: Tensor, owners: RowGroups, adapt: Adapt | None) -> Tensor:
        """[rows, features] gives [rows, vocabulary]."""

        def project(_input: Tensor) -> Tensor:
            logits = frozen_linear(hidden, self._head.weight, self._head.bias)
            return (adapt(self._head_site, hidden, logits, owners) if adapt else logits)[None]

        with _replaced(self._decoder, lambda *_, **__: self._recorded), _replaced(self._head, project):
            logits: Tensor = self.model(input_ids=self._some_tokens, use_cache=False, return_dict=True).logits
        return logits.squeeze(0)

    @torch.no_grad()
    def _record_decoder(self) -> tuple[Any, Any]:
        """The outermost module around the layers that the model calls, and what it answers."""
        around = [each for each in self.model.modules() if each is not self.model and self.layers[0] in each.modules()]
        answers = {}
        handles = [
            each.register_forward_hook(lambda module, _, answer: answers.update({module: answer})) for each in around
        ]
        self.model(input_ids=self._some_tokens, use_cache=False, return_dict=True)
        for handle in handles:
            handle.remove()
        return next((module, answers[module]) for module in around if module in answers)

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self.recompute and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        rectangle = self._hooks.rectangle

        def run(*inputs: Any) -> Any:
            with self._within(rectangle):  # other rectangles have passed by the time that it is repeated
                return forward(*inputs, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, determinism_check="none")

    @contextmanager
    def _within(self, rectangle: Rectangle | None) -> Iterator[None]:
        before, self._hooks.rectangle = self._hooks.rectangle, rectangle
        try:
            yield
        finally:
            self._hooks.rectangle = before


@contextmanager
def _replaced(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    own, module.forward = module.forward, forward
    try:
        yield
    finally:
        module.forward = own
