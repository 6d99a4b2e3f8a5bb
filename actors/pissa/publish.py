"""Turn a job's finished tensor files into an artifact."""

from collections.abc import Mapping
from datetime import UTC, datetime

from pissa_serve.actors.formats.checkpoint_index import CHECKPOINT_NAME, CheckpointIndex, ShardFile
from pissa_serve.actors.formats.documents import encode_object
from pissa_serve.actors.formats.fingerprint import fingerprint
from pissa_serve.actors.formats.peft_layout import ADAPTER_CONFIG
from pissa_serve.actors.pissa.plan import ADAPTER, BASE_RECORD, CHECKPOINT, README, RESIDUAL, STEP_ZERO_KINDS, InitPlan
from pissa_serve.actors.pissa.readmes import adapter_readme, residual_readme
from pissa_serve.actors.pissa.workspace import FileReceipt, Workspace
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import Manifest, SourceRecord, Verification


def complete_folders(
    plan: InitPlan, workspace: Workspace, verification: Verification | None, source_fingerprint: str | None
) -> Manifest:
    """Write the small files, those that make a folder loadable last. Gives the manifest, without its timings.

    With a residual, its files' receipts have all that the source's fingerprint is made from.
    """
    source, store = plan.source, workspace.store
    receipts = {key: workspace.receipt(key) for key in (*plan.shard_keys(), *plan.weight_sizes())}
    digests = {name: digest for receipt in receipts.values() for name, digest in receipt.digests.items()}
    base = source.record(source_fingerprint or fingerprint(source.tensors, digests))
    files = {key: receipt.file for key, receipt in receipts.items()}
    documents = {
        f"{ADAPTER}/{README}": adapter_readme(plan, base.fingerprint),
        **_base_documents(plan, base),
        f"{ADAPTER}/{ADAPTER_CONFIG}": encode_object(plan.adapter.config),
        f"{CHECKPOINT}/{CHECKPOINT_NAME}": _step_zero(plan, base, receipts).encode(),
    }
    files |= {key: store.put(key, data) for key, data in documents.items()}
    matrices = {matrix.name: matrix for receipt in receipts.values() for matrix in receipt.matrices}
    return Manifest(
        version=2 if plan.settings.uses_additions else 1,
        created=datetime.now(UTC),
        source=base,
        source_stamp=source.stamp,
        settings=plan.settings,
        layout=plan.layout,
        matrices=tuple(matrices[projection.name] for projection in plan.projections),
        quantized_share=plan.quantized_share,
        verification=verification,
        seconds={},
        files=dict(sorted(files.items())),
    )


def _base_documents(plan: InitPlan, base: SourceRecord) -> dict[str, bytes]:
    """The residual's small files, or else the record of the model that the adapter goes on."""
    if plan.residual is None:
        return {f"{ADAPTER}/{BASE_RECORD}": base.model_dump_json(indent=1).encode()}
    documents = {name: plan.source.files.read(name) for name in plan.source.side_files}
    documents |= {README: residual_readme(plan, base.fingerprint)} | plan.residual.documents()
    return {f"{RESIDUAL}/{name}": data for name, data in documents.items()}


def _step_zero(plan: InitPlan, base: SourceRecord, receipts: Mapping[str, FileReceipt]) -> CheckpointIndex:
    return CheckpointIndex(
        base=base,
        settings=LoraSettings(**plan.settings.model_dump(include=set(LoraSettings.model_fields))),
        init=plan.settings.init,
        step=0,
        kinds=STEP_ZERO_KINDS,
        start_is_weight=plan.settings.init == "pissa",
        shards={
            task.shard: ShardFile(
                **receipts[key].file.model_dump(), projections=tuple(p.name for p in task.projections)
            )
            for key, task in plan.shard_keys().items()
        },
    )
