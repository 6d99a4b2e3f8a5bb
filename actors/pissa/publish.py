"""Turn a job's finished tensor files into an artifact."""

from collections.abc import Mapping
from datetime import UTC, datetime

from pissa_serve.actors.formats.checkpoint_index import CHECKPOINT_NAME, CheckpointIndex, ShardFile
from pissa_serve.actors.formats.documents import encode_object
from pissa_serve.actors.formats.fingerprint import fingerprint
from pissa_serve.actors.formats.peft_layout import ADAPTER_CONFIG
from pissa_serve.actors.pissa.plan import ADAPTER, CHECKPOINT, README, RESIDUAL, STEP_ZERO_KINDS, InitPlan
from pissa_serve.actors.pissa.readmes import adapter_readme, residual_readme
from pissa_serve.actors.pissa.workspace import FileReceipt, Workspace
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import Manifest, SourceRecord, Verification


def complete_folders(plan: InitPlan, workspace: Workspace, verification: Verification | None) -> Manifest:
    """Write the small files, those that make a folder loadable last. Gives the manifest, without its timings."""
    source, store = plan.source, workspace.store
    receipts = {key: workspace.receipt(key) for key in (*plan.shard_keys(), *plan.weight_sizes())}
    digests = {name: digest for receipt in receipts.values() for name, digest in receipt.digests.items()}
    base = source.record(fingerprint(source.tensors, digests))
    files = {key: receipt.file for key, receipt in receipts.items()}
    documents = {
        **{f"{RESIDUAL}/{name}": source.files.read(name) for name in source.side_files},
        f"{RESIDUAL}/{README}": residual_readme(plan, base.fingerprint),
        f"{ADAPTER}/{README}": adapter_readme(plan, base.fingerprint),
        **{f"{RESIDUAL}/{name}": data for name, data in plan.residual.documents().items()},
        f"{ADAPTER}/{ADAPTER_CONFIG}": encode_object(plan.adapter.config),
        f"{CHECKPOINT}/{CHECKPOINT_NAME}": _step_zero(plan, base, receipts).encode(),
    }
    files |= {key: store.put(key, data) for key, data in documents.items()}
    matrices = {matrix.name: matrix for receipt in receipts.values() for matrix in receipt.matrices}
    return Manifest(
        created=datetime.now(UTC),
        source=base,
        source_stamp=source.stamp,
        settings=plan.settings,
        layout=plan.layout,
        matrices=tuple(matrices[projection.name] for projection in plan.projections),
        verification=verification,
        seconds={},
        files=dict(sorted(files.items())),
    )


def _step_zero(plan: InitPlan, base: SourceRecord, receipts: Mapping[str, FileReceipt]) -> CheckpointIndex:
    return CheckpointIndex(
        base=base,
        settings=LoraSettings(**plan.settings.model_dump(include=set(LoraSettings.model_fields))),
        init="pissa",
        step=0,
        kinds=STEP_ZERO_KINDS,
        start_is_weight=True,
        shards={
            task.shard: ShardFile(
                **receipts[key].file.model_dump(), projections=tuple(p.name for p in task.projections)
            )
            for key, task in plan.shard_keys().items()
        },
    )
