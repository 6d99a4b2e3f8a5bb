"""All that can be known about an init job before a rank starts. Every refusal of a model or a setting happens here."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from pissa_serve.actors.formats.byte_reader import READ_AHEAD_BYTES
from pissa_serve.actors.formats.checkpoint_index import CHECKPOINT_NAME, Kind, shard_specs
from pissa_serve.actors.formats.model_layout import ModelLayout, model_layout
from pissa_serve.actors.formats.peft_layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftLayout, peft_layout
from pissa_serve.actors.formats.projection import HEAD, Projection, select_projections
from pissa_serve.actors.formats.source import ModelSource, resolve_source
from pissa_serve.actors.formats.targets import explicit_targets, narrow_targets
from pissa_serve.actors.formats.tensor_files import ITEM_BYTES, TensorSpec, file_size
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.families import read_architecture
from pissa_serve.actors.models.layouts import resolve_layout
from pissa_serve.actors.pissa.nf4_plan import plan_nf4
from pissa_serve.actors.pissa.tasks import Task, plan_tasks
from pissa_serve.actors.storage.s3_store import UPLOAD_BUFFER_BYTES
from pissa_serve.actors.storage.store import CHUNK_BYTES, ObjectStore, open_store
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.init import QUANTIZE_ITERATIONS, InitEstimate, InitRequest, MatrixGroup
from pissa_serve.clients.schemas.layout import Layout

RESIDUAL, ADAPTER, CHECKPOINT = "residual", "adapter", "checkpoint"
README = "README.md"
BASE_RECORD = "base_model.json"
ADAPTER_KEY = f"{ADAPTER}/{ADAPTER_WEIGHTS}"
STEP_ZERO_KINDS: tuple[Kind, ...] = ("weight", "exp_avg", "exp_avg_sq")

BUFFER_BYTES = 4 * CHUNK_BYTES + 2 * READ_AHEAD_BYTES
"""A chunk as read, in fp32 and as written, and the read-ahead of the source and of the checkpoint."""


@dataclass(frozen=True)
class InitPlan:
    settings: InitRequest
    """The request with its defaults filled in, its paths absolute and its revision pinned."""
    source: ModelSource
    architecture: Architecture | None
    """None for a model that only transformers can run."""
    layout: Layout
    projections: tuple[Projection, ...]
    """The targeted ones, in the model's order."""
    tasks: tuple[Task, ...]
    residual: ModelLayout | None
    """None for the orthonormal start, whose adapter goes on the source itself."""
    adapter: PeftLayout
    routed: bool
    """Whether the model has experts, targeted or not."""
    left_out: tuple[str, ...] = ()
    """The default targets that are narrower than the rank."""

    @property
    def dtype(self) -> DType:
        return self.settings.dtype or self.source.dtype

    @property
    def residual_files(self) -> dict[str, dict[str, TensorSpec]]:
        return self.residual.files if self.residual else {}

    @property
    def quantized_share(self) -> float | None:
        if self.residual is None or self.residual.nf4 is None:
            return None
        counts = {name: math.prod(shape) for name, shape in self.source.shapes.items()}
        return sum(counts[name] for name in self.residual.nf4.matrices) / sum(counts.values())

    def open_output(self) -> ObjectStore:
        if self.settings.output is None:
            raise InvalidRequestError("The job has no output. Name a folder or an s3:// prefix.")
        return open_store(self.settings.output)

    def shard_keys(self) -> dict[str, Task]:
        return {f"{CHECKPOINT}/{task.shard}": task for task in self.tasks}

    def weight_sizes(self) -> dict[str, int]:
        """The tensor bytes of the files that are made from the checkpoint's shards."""
        files = {f"{RESIDUAL}/{file}": specs for file, specs in self.residual_files.items()}
        files[ADAPTER_KEY] = self.adapter.specs
        return {key: sum(spec.nbytes for spec in specs.values()) for key, specs in files.items()}

    def keys(self) -> list[str]:
        """Every file of the artifact but the manifest."""
        base = [f"{ADAPTER}/{BASE_RECORD}"]
        if self.residual:
            base = [f"{RESIDUAL}/{name}" for name in (*self.source.side_files, README, *self.residual.documents())]
        small = [f"{ADAPTER}/{README}", f"{ADAPTER}/{ADAPTER_CONFIG}", f"{CHECKPOINT}/{CHECKPOINT_NAME}"]
        return [*self.shard_keys(), *self.weight_sizes(), *base, *small]

    def estimate(self) -> InitEstimate:
        shapes = Counter(
            (p.target, p.out_features, p.in_features, p.rank_under(self.settings), self._shared_factor(p))
            for p in self.projections
        )
        shards = (shard_specs(task.projections, self.settings, STEP_ZERO_KINDS) for task in self.tasks)
        files = (*self.residual_files.values(), self.adapter.specs, *shards)
        uploads = UPLOAD_BUFFER_BYTES if self.settings.output and self.open_output().remote else 0
        largest_batch = max(batch.peak_bytes for task in self.tasks for batch in task.batches)
        return InitEstimate(
            layout=self.layout,
            matrices=tuple(
                MatrixGroup(
                    target=target, out_features=rows, in_features=columns, rank=rank, count=count, shared=shared
                )
                for (target, rows, columns, rank, shared), count in shapes.items()
            ),
            solve_bytes_per_rank=largest_batch + BUFFER_BYTES + uploads,
            verify_bytes_per_rank=self._verify_bytes() if self.settings.verify else 0,
            bytes_to_write=sum(map(file_size, files)) + (sum(self.source.side_files.values()) if self.residual else 0),
            left_out=self.left_out,
            quantized_share=self.quantized_share,
        )

    def _shared_factor(self, projection: Projection) -> Literal["A", "B"] | None:
        if projection.stack_under(self.settings) is None:
            return None
        return "B" if projection.writes_hidden else "A"

    def _verify_bytes(self) -> int:
        """In fp32, which the noise of a 16-bit dtype is measured against. Loading holds a second copy."""
        if self.architecture is None:
            return sum(4 * entry.nbytes // ITEM_BYTES[entry.dtype] for entry in self.source.tensors.values())
        layers: Counter[int | None] = Counter()
        for p in self.architecture.projections:
            parts = self.layout.tp if p.expert is None else self.layout.ep * self.layout.etp
            layers[p.layer] += 4 * p.out_features * p.in_features // parts
        return 2 * max(layers.values())


def plan_job(request: InitRequest, available_ranks: int) -> InitPlan:
    """Reads the model's configuration and headers. No Ray; and no torch for a Megatron family, unquantized."""
    output = None if request.output is None else open_store(request.output)
    source = resolve_source(request.model, request.revision)
    architecture = read_architecture(source.config, source.shapes)
    if architecture is None:
        from pissa_serve.actors.models.transformers.discovery import discover_projections

        every = discover_projections(source.config, source.shapes)
    else:
        every = architecture.projections
    left_out = () if request.targets else narrow_targets(every, request)
    if request.exclude_targets or left_out:
        targets = explicit_targets(every, request, request.exclude_targets or ())
        request = request.model_copy(update={"targets": targets, "exclude_targets": None})
    chosen = select_projections(every, request)
    if any(p.name == HEAD for p in chosen):
        raise InvalidRequestError(f"An init job leaves the output head as it is. Remove {HEAD} from the targets.")
    layout = resolve_layout(request, architecture, available_ranks)
    dtype = request.dtype or source.dtype
    nf4 = plan_nf4(source, every, chosen, dtype) if request.quantize else None
    residual: ModelLayout | None = model_layout(source, chosen, dtype, nf4)  # it also refuses what is not in floats
    base = output.url(RESIDUAL) if output else RESIDUAL
    if request.init == "orthonormal":
        residual, base = None, source.name
    adapter = peft_layout(
        source,
        every,
        request,
        base=base,
        dtype=request.adapter_dtype,
        expert_format=request.expert_format,
    )
    settings = request.model_copy(
        update={
            "model": source.name,
            "revision": source.revision,
            "output": output and output.location,
            "dtype": dtype if residual else None,
            "quantize_iterations": request.quantize and (request.quantize_iterations or QUANTIZE_ITERATIONS),
            "alpha": request.alpha or float(request.rank),
            "expert_format": adapter.expert_format,
            "expert_rank": adapter.expert_format and (request.expert_rank or request.rank),
            **layout.model_dump(),
        }
    )
    tasks = plan_tasks(chosen, settings, source, architecture, layout, quantize=nf4 is not None)
    routed = any(p.expert is not None for p in every)
    return InitPlan(settings, source, architecture, layout, tuple(chosen), tasks, residual, adapter, routed, left_out)
