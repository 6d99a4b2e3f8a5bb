"""Turn exclusions into a plain list of targets, which is all that manifests, checkpoints and records ever hold."""

import re
from collections.abc import Iterator, Sequence

from pissa_serve.actors.formats.projection import ANY_NUMBER, HEAD, Projection, named_projections, wide_enough
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.lora import MAX_TARGETS, LoraSettings


def explicit_targets(
    projections: Sequence[Projection], settings: LoraSettings, excluded: Sequence[str] = ()
) -> tuple[str, ...]:
    """Targets that select what the settings do, less every projection that is, or lies within, an excluded module."""
    for module in excluded:
        if not any(_within(p, module) for p in projections):
            known = ", ".join(dict.fromkeys(p.target for p in projections))
            raise InvalidRequestError(
                f"The model has no projection or module named {module!r} to exclude. Its projections are: {known}."
            )
    wanted = [p for p in named_projections(projections, settings) if not any(_within(p, each) for each in excluded)]
    for target in settings.targets or ():
        if not any(p.matches(target) for p in wanted):
            raise InvalidRequestError(f"{target!r} is both a target and excluded.")
    if not wanted:
        raise InvalidRequestError("Every projection is excluded.")
    return names_of(wide_enough(wanted, settings), projections, settings)


def names_of(chosen: Sequence[Projection], every: Sequence[Projection], settings: LoraSettings) -> tuple[str, ...]:
    """The shortest names that select exactly the chosen projections, within the settings' layers."""
    targets = _shortest_names(chosen, every, settings)
    if len(targets) > MAX_TARGETS:
        raise InvalidRequestError(
            f"What is left would take {len(targets):,} targets to name, and at most {MAX_TARGETS} are allowed. "
            "Exclude a projection in all layers and experts alike, and choose among layers with `layers`."
        )
    return targets


def narrow_targets(projections: Sequence[Projection], settings: LoraSettings) -> tuple[str, ...]:
    """The names of the projections, in the settings' layers, that cannot take an adapter of this rank."""
    layers = settings.layers
    narrow = [p for p in projections if p.name != HEAD and p.is_narrow(settings)]
    narrow = [p for p in narrow if layers is None or p.layer in layers]
    return _shortest_names(narrow, projections, settings) if narrow else ()


def _shortest_names(
    chosen: Sequence[Projection], every: Sequence[Projection], settings: LoraSettings
) -> tuple[str, ...]:
    names, layers = {p.name for p in chosen}, settings.layers
    others = (p for p in every if p.name not in names and (layers is None or p.layer is None or p.layer in layers))
    ambiguous = {spelling for p in others for spelling in _spellings(p)}
    shortest = (next((each for each in _spellings(p) if each not in ambiguous), p.name) for p in chosen)
    return tuple(dict.fromkeys(shortest))


def _within(projection: Projection, module: str) -> bool:
    if ANY_NUMBER not in module:
        return f".{module}." in f".{projection.name}."
    parts = (r"\d+" if part == ANY_NUMBER else re.escape(part) for part in ("", *module.split("."), ""))
    return re.search(r"\.".join(parts), f".{projection.name}.") is not None


def _spellings(projection: Projection) -> Iterator[str]:
    """Endings of its path, shortest first: those that hold for every layer and expert, and then those that do not."""
    parts = projection.name.split(".")
    general = [ANY_NUMBER if part.isdigit() else part for part in parts]
    for path in (general, parts):
        yield from (".".join(path[start:]) for start in reversed(range(len(path))) if not parts[start].isdigit())
