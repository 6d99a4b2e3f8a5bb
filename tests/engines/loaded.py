"""Compares what an engine has loaded with what was trained, in the engine's own layout of the weights."""

import torch

from pissa_serve.actors.formats.projection import HEAD
from tests.actors.pissa.jobs import tensors_in


def _decoder(tensors):
    return [(name, tensor) for name, tensor in tensors.items() if not name.startswith(("mtp.", "vision_tower."))]


@torch.no_grad()
def trained_changes(model, adapter):
    """By parameter: the trained checkpoint less the original, both as the engine's model loads them."""
    model.load_weights(_decoder(adapter.trained_tensors()))
    trained = {name: parameter.clone() for name, parameter in model.named_parameters()}
    model.load_weights(_decoder(tensors_in(adapter.model)))
    changes = {parameter: (name, trained[name] - parameter) for name, parameter in model.named_parameters()}
    return {parameter: (name, change.nan_to_num()) for parameter, (name, change) in changes.items()}


def largest_error(adapter, trained, applied, head):
    """`applied` has ΔW by parameter, and `head` is the output head's. A dropped key shows as its whole ΔW."""
    assert sum(bool(change.any()) for _, change in trained.values()) > 0
    pairs = [(name, change, applied.get(parameter, 0)) for parameter, (name, change) in trained.items()]
    if HEAD in adapter.changes:
        expected = adapter.changes[HEAD]
        pairs.append((HEAD, expected, 0 if head is None else head[: len(expected)]))
    errors = {name: float((expected - found).abs().max()) for name, expected, found in pairs if expected.numel()}
    wrong = {name: error for name, error in errors.items() if not error < 1e-5}
    assert not wrong, wrong
    return max(errors.values())
