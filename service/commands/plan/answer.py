"""Try the layouts that a machine allows, and put the simplest that fits first."""

import itertools
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pydantic import Field

from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.formats.targets import explicit_targets, narrow_targets
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.layouts import resolve_layout
from pissa_serve.actors.models.stage import Outline
from pissa_serve.clients.errors import InvalidRequestError, LayoutError
from pissa_serve.clients.schemas.base import Answer, DType
from pissa_serve.clients.schemas.layout import Layout, LayoutOptions
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.service.base.memory.adapters import AdapterSize
from pissa_serve.service.base.memory.fit import Option, Work, try_layout
from pissa_serve.service.base.memory.hardware import Hardware
from pissa_serve.service.base.pool_plan import DEFAULT_SEQUENCE_TOKENS
from pissa_serve.service.commands.plan.model import Model, read_model
from pissa_serve.service.commands.plan.question import Question

USUAL_SEQUENCE_TOKENS = 2048
NODE_GPUS = 8
"""Tensor parallelism beyond one node is slow."""
MOST_SUGGESTED_GPUS = 256


class Plan(Answer):
    fits: bool
    model: str
    model_type: str
    runtime: str = Field(description="megatron or transformers.")
    dtype: DType
    quantization: str | None = Field(description="How the weights are stored. They are held in `dtype`.")
    hardware: Hardware
    rank: int
    tenants: int
    sequence_tokens: int
    left_out: tuple[str, ...]
    best: Option = Field(description="The first of `layouts`; if none fits, the one that needs least of a rank.")
    layouts: tuple[Option, ...] = Field(description="Those that fit, the simplest first.")
    command: str | None
    gpus_needed: int | None = Field(description="If it does not fit: a number of such GPUs on which it would.")


def answer(question: Question) -> Plan:
    hardware, model = question.hardware(), read_model(question.model, question.revision, question.dtype)
    outline = model.base.outline
    settings = LoraSettings(
        rank=question.rank, expert_rank=question.expert_rank, expert_sharing=question.expert_sharing
    )
    targets = explicit_targets(outline.projections, settings, question.exclude_targets or ())
    adapter = AdapterSize(outline, AdapterSpec(settings.model_copy(update={"targets": targets}), question.init))
    work = Work(model.base, adapter, question.tenants, _sequence_tokens(question, model))
    options = list(_options(work, hardware))
    fitting = sorted((option for option in options if option.fits), key=_complexity)
    best = fitting[0] if fitting else min(options, key=lambda option: max(rank.total for rank in option.memory))
    return Plan(
        fits=best.fits,
        model=question.model,
        model_type=model.model_type,
        runtime="megatron" if isinstance(outline, Architecture) else "transformers",
        dtype=model.base.dtype,
        quantization=model.quantization,
        hardware=hardware,
        rank=question.rank,
        tenants=question.tenants,
        sequence_tokens=work.sequence_tokens,
        left_out=narrow_targets(outline.projections, settings),
        best=best,
        layouts=tuple(fitting),
        command=_command(question, work, best) if fitting else None,
        gpus_needed=None if fitting else _gpus_needed(work, hardware),
    )


def _sequence_tokens(question: Question, model: Model) -> int:
    if model.context and (question.sequence_tokens or 0) > model.context:
        raise InvalidRequestError(f"--sequence-tokens is above the {model.context:,} positions of {question.model}.")
    return question.sequence_tokens or min(USUAL_SEQUENCE_TOKENS, model.context or USUAL_SEQUENCE_TOKENS)


def _options(work: Work, hardware: Hardware) -> Iterator[Option]:
    """Each layout once: recomputing only where it does not fit otherwise."""
    for layout in _layouts(work.base.outline, hardware.gpus or 1):
        plain = try_layout(work, hardware, layout, recompute=False)
        yield plain if plain.fits else try_layout(work, hardware, layout, recompute=True)


def _layouts(outline: Outline, ranks: int) -> Iterator[Layout]:
    """Those that use all the ranks. An expert is split as the rest of its layer is, or not at all."""
    if not isinstance(outline, Architecture):
        yield Layout(ranks=ranks)
        return
    divisors = [number for number in range(1, ranks + 1) if ranks % number == 0]
    for tp, pp, ep in itertools.product(divisors, divisors, divisors if outline.num_experts else [1]):
        for etp in sorted({1, tp}) if outline.num_experts else [tp]:
            with suppress(LayoutError):
                if max(tp, ep * etp) * pp <= ranks:
                    yield resolve_layout(LayoutOptions(tp=tp, pp=pp, ep=ep, etp=etp, ranks=ranks), outline, ranks)


def _complexity(option: Option) -> tuple[int, ...]:
    """Recomputing adds a third to each pass. After that, fewer splits mean less traffic and more replicas."""
    layout = option.layout
    return layout.tp > NODE_GPUS, option.recompute, layout.tp * layout.pp, layout.pp, layout.etp, layout.ep


def _gpus_needed(work: Work, hardware: Hardware) -> int | None:
    counts = (1 << power for power in range(hardware.gpus.bit_length(), MOST_SUGGESTED_GPUS.bit_length()))
    for gpus in counts if hardware.gpus else ():
        layouts, more = _layouts(work.base.outline, gpus), replace(hardware, gpus=gpus)
        if any(try_layout(work, more, layout, recompute=True).fits for layout in layouts):
            return gpus
    return None


def _command(question: Question, work: Work, option: Option) -> str:
    layout = option.layout
    flags: dict[str, object] = question.model_dump(include={"model", "revision", "dtype"}, exclude_none=True)
    flags |= {axis: degree for axis, degree in layout if degree != (layout.tp if axis == "etp" else 1)}
    flags |= option.budgets.model_dump(include=set(option.set_budgets))
    if work.sequence_tokens > DEFAULT_SEQUENCE_TOKENS:
        flags["max_sequence_tokens"] = work.sequence_tokens
    words = [word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    return shlex.join(["pissa", "serve", *words, *["--recompute"] * option.recompute])
