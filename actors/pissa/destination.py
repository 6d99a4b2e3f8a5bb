"""Whether a job may write to its destination, or is already answered by what is there. No torch, no Ray."""

from collections.abc import Iterator
from contextlib import suppress

from pissa_serve.actors.formats.byte_reader import ByteReader
from pissa_serve.actors.formats.documents import read_document
from pissa_serve.actors.formats.fingerprint import fingerprint, tensor_digests
from pissa_serve.actors.formats.source import CONFIG
from pissa_serve.actors.pissa.claim import check_unclaimed
from pissa_serve.actors.pissa.plan import RESIDUAL, InitPlan
from pissa_serve.actors.pissa.workspace import Workspace
from pissa_serve.actors.storage.store import ObjectStore, record_of
from pissa_serve.clients.errors import ArtifactError, ConflictError, NotFoundError
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME, Manifest

_RESULT_SETTINGS = (
    "init",
    "rank",
    "alpha",
    "rslora",
    "expert_rank",
    "expert_sharing",
    "quantize",
    "quantize_iterations",
    "dtype",
    "adapter_dtype",
    "expert_format",
    "seed",
)


def read_manifest(store: ObjectStore) -> Manifest | None:
    with suppress(NotFoundError):
        return read_document(store, MANIFEST_NAME, Manifest)
    return None


def existing_artifact(plan: InitPlan) -> Manifest | None:
    """The same job's manifest, or None if the job can go ahead. Anything else at the destination raises."""
    store = plan.open_output()
    if (manifest := published_answer(plan, store)) is None:
        check_unclaimed(store)
        Workspace(store).check_no_foreign_files()
        store.check_writable()
    return manifest


def published_answer(plan: InitPlan, store: ObjectStore) -> Manifest | None:
    if (manifest := read_manifest(store)) is None:
        return None
    if difference := next(_differences(plan, manifest), None):
        raise ConflictError(
            f"{store.location} already holds an artifact {difference}. It is never overwritten: choose another output."
        )
    sizes = {info.key: info.size for info in store.list()}
    for key, record in manifest.files.items():
        if sizes.get(key) != record.size:
            raise ArtifactError(f"The artifact at {store.location} is damaged: {key} is missing or has another size.")
    return manifest


def _differences(plan: InitPlan, manifest: Manifest) -> Iterator[str]:
    """The cheapest comparisons come first. The layout is not one: it does not change the result."""
    for name in _RESULT_SETTINGS:
        if (made := getattr(manifest.settings, name)) != (asked := getattr(plan.settings, name)):
            yield f"made with {name} {made}, not {asked}"
    if {matrix.name for matrix in manifest.matrices} != {projection.name for projection in plan.projections}:
        yield "that adapts other matrices"
    if plan.settings.verify and manifest.verification is None:
        yield "that was not verified, which only a job without verification accepts"
    if manifest.source_stamp != plan.source.stamp and not _same_source(plan, manifest):
        yield f"made from other files than {plan.source.name} now has (its source was {manifest.source.model})"


def _same_source(plan: InitPlan, manifest: Manifest) -> bool:
    source = plan.source
    small = {}
    if plan.residual:
        small = {name: source.files.read(name) for name in source.side_files}
        small[CONFIG] = plan.residual.documents()[CONFIG]
    if any(manifest.files.get(f"{RESIDUAL}/{name}") != record_of([data]) for name, data in small.items()):
        return False
    digests = tensor_digests(ByteReader(source.files, source.tensors))
    return fingerprint(source.tensors, digests) == manifest.source.fingerprint
