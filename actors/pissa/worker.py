"""What one rank of an init job does. It needs `torch.distributed` and no Ray."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist

from pissa_serve.actors.distributed.agreement import together
from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.actors.distributed.rank_reports import report_progress
from pissa_serve.actors.formats.checkpoint import Factors, ShardReader
from pissa_serve.actors.formats.model_writer import write_model_file
from pissa_serve.actors.formats.peft_format import AdapterReader, write_adapter_weights
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.shared_fingerprint import shared_fingerprint
from pissa_serve.actors.formats.tensor_files import read_header
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.pissa import calls
from pissa_serve.actors.pissa.decompose import Decomposer
from pissa_serve.actors.pissa.nf4_views import Nf4View, rounded_source, written_residual
from pissa_serve.actors.pissa.plan import ADAPTER, ADAPTER_KEY, CHECKPOINT, RESIDUAL, InitPlan
from pissa_serve.actors.pissa.verify import Nf4Probes, Probe, verify
from pissa_serve.actors.pissa.workspace import FileReceipt, Workspace
from pissa_serve.actors.svd.precision import exact_products
from pissa_serve.clients.errors import StorageError, VerificationError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.manifest import Verification

if TYPE_CHECKING:
    from pissa_serve.actors.models.megatron.process_groups import Groups


class InitWorker:
    def __init__(self, plan: InitPlan) -> None:
        self._plan = plan
        self._rank = dist.get_rank()
        self._device = torch.device("cpu")
        if torch.cuda.is_available():
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._weights = TensorReader(plan.source.files, plan.source.tensors)
        self._store = plan.open_output()
        self._workspace = Workspace(self._store)
        if self._workspace.unfinished_job() is None:
            raise StorageError(
                f"Rank {self._rank} does not see {self._store.location}. "
                "On several machines, the output must be on a shared file system or in S3."
            )
        self._groups: Groups | None = None
        # Importing Megatron takes seconds. Ranks that share no matrix and verify nothing have no use for its groups.
        if plan.architecture is not None and (plan.settings.verify or any(len(task.team) > 1 for task in plan.tasks)):
            from pissa_serve.actors.models.megatron.process_groups import join

            self._groups = join(plan.layout)

    def handle(self, call: RankCall[Any]) -> Any:
        match call:
            case calls.FindDamaged():
                return self._find_damaged(call.keys)
            case calls.FetchSource():
                return self._fetch(call.decompose.keys, call.write.owners)
            case calls.Decompose():
                return self._decompose(call.keys)
            case calls.WriteFiles():
                return self._write(call.owners)
            case calls.HashSource():
                return shared_fingerprint(self._weights)
            case calls.Verify():
                return self._verify()
        raise TypeError(f"An init job's rank does not take {type(call).__name__}.")

    def _fetch(self, keys: Collection[str], owners: Mapping[str, int]) -> None:
        plan = self._plan
        tasks = [task for key, task in plan.shard_keys().items() if key in keys and self._rank in task.team]
        tensors = {projection.stored.tensor for task in tasks for projection in task.projections}
        for file in plan.residual_files:
            if plan.residual and owners.get(f"{RESIDUAL}/{file}") == self._rank:
                tensors.update(plan.residual.sources(file))
        plan.source.fetch(tensors, self._rank)

    def _find_damaged(self, keys: Collection[str]) -> list[str]:
        return [
            key for key in sorted(keys)[self._rank :: self._plan.layout.ranks] if not self._workspace.is_intact(key)
        ]

    def _decompose(self, keys: Collection[str]) -> None:
        """All ranks go through the tasks in one order, so teams that overlap cannot wait for each other for ever."""
        for key, task in self._plan.shard_keys().items():
            if key not in keys or self._rank not in task.team:
                continue
            group = None
            if self._groups is not None and len(task.team) > 1:
                group = getattr(self._groups, task.group)
            decomposer = Decomposer(self._weights, self._plan.settings, group, self._device)
            if receipt := decomposer.run(task, self._store.at(CHECKPOINT)):
                self._workspace.add_receipt(key, receipt)

    def _write(self, owners: Mapping[str, int]) -> None:
        plan = self._plan
        factors = self._checkpoint().read
        for key in sorted(key for key, owner in owners.items() if owner == self._rank):
            digests: dict[str, str] = {}
            if key == ADAPTER_KEY or plan.residual is None:
                record = write_adapter_weights(self._store.at(ADAPTER), plan.adapter, factors)
                report_progress(plan.weight_sizes()[key])
            else:
                folder, _, file = key.partition("/")
                store, scale = self._store.at(folder), -plan.settings.scale
                record, digests = write_model_file(
                    store, plan.residual, file, self._weights, factors, scale, report_progress
                )
            self._workspace.add_receipt(key, FileReceipt(file=record, digests=digests))

    def _checkpoint(self) -> ShardReader:
        shards = {task.shard: [p.name for p in task.projections] for task in self._plan.tasks}
        return ShardReader(self._store.at(CHECKPOINT), self._plan.settings, shards)

    def _verify(self) -> Verification | None:
        """transformers runs on the first rank alone, and the others return None."""
        plan = self._plan
        if plan.residual is None:
            together(self._compare_adapter_with_checkpoint)
        if self._groups is None and self._rank:
            return None
        written = self._probe(self._written_base(), AdapterReader(self._store.at(ADAPTER), plan.adapter))
        verifier: Literal["megatron", "transformers"] = "megatron" if self._groups else "transformers"
        with exact_products(self._device):  # TF32's rounding alone is far above the limit for fp32
            return verify(plan, self._probe(self._weights), written, verifier, self._nf4_probes())

    def _compare_adapter_with_checkpoint(self) -> None:
        """While B is zero, no forward pass shows a wrong A."""
        adapter, checkpoint = AdapterReader(self._store.at(ADAPTER), self._plan.adapter), self._checkpoint()
        for p in (p for task in self._plan.tasks if task.team[0] == self._rank for p in task.projections):
            pairs = zip(adapter.get(p) or (), checkpoint.read(p), strict=True)
            if not all(torch.equal(written.float(), solved) for written, solved in pairs):
                raise VerificationError(f"The adapter differs from the checkpoint in {p.name}. Nothing was published.")

    def _written_base(self) -> TensorReader | Nf4View:
        """The model that the adapter goes on."""
        if (residual := self._plan.residual) is None:
            return self._weights
        folder = self._store.at(RESIDUAL)
        entries = {name: entry for file in residual.files for name, entry in read_header(folder, file).items()}
        files = TensorReader(folder, entries)
        return written_residual(residual.nf4, files) if residual.nf4 else files

    def _nf4_probes(self) -> Nf4Probes | None:
        plan, checkpoint = self._plan, self._checkpoint()
        if plan.residual is None or plan.residual.nf4 is None:
            return None

        def factors(projection: Projection) -> Factors | None:
            return checkpoint.read(projection) if projection.name in plan.adapter.adapted else None

        return Nf4Probes(
            intended=self._probe(rounded_source(plan.residual.nf4, self._weights, factors, plan.settings.scale)),
            plain=self._probe(rounded_source(plan.residual.nf4, self._weights, lambda _: None, 0.0)),
        )

    def _probe(self, weights: TensorReader | Nf4View, adapter: AdapterReader | None = None) -> Probe:
        plan, groups = self._plan, self._groups
        factors, scale = (adapter.get, adapter.scale) if adapter else (None, 1.0)

        def probe(tokens: list[int], name: DType) -> torch.Tensor:
            dtype = getattr(torch, name)
            if plan.architecture is not None and groups is not None:
                from pissa_serve.actors.pissa.megatron_probe import megatron_logprobs

                return megatron_logprobs(plan.architecture, groups, weights, dtype, tokens, factors, scale)
            from pissa_serve.actors.pissa.transformers_probe import transformers_logprobs

            tensors = {tensor: weights.read(tensor) for tensor in plan.source.tensors}
            return transformers_logprobs(plan.source.config, tensors, dtype, tokens, plan.projections, factors, scale)

        return probe
