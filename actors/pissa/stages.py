"""An init job from claim to manifest, on ranks of any origin. No torch, no Ray."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

from pissa_serve.actors.distributed.rank_call import RankCall, Result
from pissa_serve.actors.pissa import calls
from pissa_serve.actors.pissa.claim import Claim
from pissa_serve.actors.pissa.destination import existing_artifact, published_answer, read_manifest
from pissa_serve.actors.pissa.plan import InitPlan
from pissa_serve.actors.pissa.publish import complete_folders
from pissa_serve.actors.pissa.tasks import deal
from pissa_serve.actors.pissa.workspace import Workspace
from pissa_serve.clients.errors import (
    ConflictError,
    InvalidRequestError,
    JobCancelledError,
    PissaError,
    VerificationError,
)
from pissa_serve.clients.schemas.init import Progress, Stage
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME, Manifest, Verification

Cancelled = Callable[[], bool]


class InitRanks(Protocol):
    """Ranks that each hold an InitWorker."""

    def call(
        self, call: RankCall[Result], *, on_progress: Callable[[int, Any], None], cancelled: Cancelled
    ) -> list[Result]: ...


StartRanks = Callable[[Cancelled], AbstractContextManager[InitRanks]]


def produce(
    plan: InitPlan,
    start_ranks: StartRanks,
    on_progress: Callable[[Progress], None],
    cancelled: Cancelled,
    *,
    tidy: bool = True,
) -> Manifest:
    """Leaving the ranks' context must stop them. Where it cannot, turn `tidy` off: a rerun then clears up a failure."""
    if manifest := existing_artifact(plan):
        return manifest
    store = plan.open_output()
    workspace = Workspace(store)
    with Claim(store) as claim:
        if manifest := published_answer(plan, store):  # by a job that ended between the check and the claim
            return manifest
        try:
            workspace.begin(plan)
            manifest = _Run(plan, workspace, claim, on_progress, cancelled).to_manifest(start_ranks)
        except BaseException as error:
            with suppress(PissaError):  # the first error is the one to report, and a rerun tidies up too
                if tidy:
                    claim.confirm()
                    _tidy_up(workspace, error)
            raise
        with suppress(PissaError):  # the artifact stands, whatever becomes of the job's records
            workspace.forget()
        return manifest


def _tidy_up(workspace: Workspace, error: BaseException) -> None:
    if read_manifest(workspace.store):
        return
    if isinstance(error, InvalidRequestError | VerificationError) or not workspace.receipted():
        workspace.clear()  # a rerun could use none of it
    else:
        workspace.drop_unreceipted()


class _Run:
    def __init__(
        self,
        plan: InitPlan,
        workspace: Workspace,
        claim: Claim,
        on_progress: Callable[[Progress], None],
        cancelled: Cancelled,
    ) -> None:
        self._plan, self._workspace, self._claim = plan, workspace, claim
        self._on_progress, self._cancel_asked = on_progress, cancelled
        self._progress = Progress(stage="starting")
        self._since = time.monotonic()
        self._seconds: dict[str, float] = {}

    def to_manifest(self, start_ranks: StartRanks) -> Manifest:
        self._enter("starting")
        with start_ranks(self._cancelled) as ranks:
            self._write_tensors(ranks)
            fingerprint = None if self._plan.residual else self._call(ranks, calls.HashSource())[0]
            verification = self._verify(ranks)
        self._enter("publishing")
        self._claim.confirm()
        manifest = complete_folders(self._plan, self._workspace, verification, fingerprint)
        self._enter("publishing")
        manifest = manifest.model_copy(update={"seconds": self._seconds})
        store = self._workspace.store
        if not store.put_if_absent(MANIFEST_NAME, manifest.model_dump_json().encode()):
            raise ConflictError(f"Another job published to {store.location} first.")
        return manifest

    def _write_tensors(self, ranks: InitRanks) -> None:
        plan = self._plan
        finished = self._reusable(ranks)
        shards = {key: len(task.projections) for key, task in plan.shard_keys().items() if key not in finished}
        sizes = plan.weight_sizes()
        files = {key: size for key, size in sizes.items() if key not in finished}
        decompose, write = calls.Decompose(set(shards)), calls.WriteFiles(deal(files, plan.layout.ranks))

        if plan.source.revision:
            self._enter("downloading")
            self._call(ranks, calls.FetchSource(decompose, write))
        self._enter("decomposing", len(plan.projections), sum(shards.values()))
        self._call(ranks, decompose)
        self._enter("writing", sum(sizes.values()), sum(files.values()))
        self._call(ranks, write)

    def _verify(self, ranks: InitRanks) -> Verification | None:
        if not self._plan.settings.verify:
            return None
        self._enter("verifying")
        return self._call(ranks, calls.Verify())[0]

    def _reusable(self, ranks: InitRanks) -> set[str]:
        """An earlier run's files that are still whole."""
        receipted = self._workspace.receipted()
        finished = receipted.difference(*self._call(ranks, calls.FindDamaged(receipted)))
        shards = self._plan.shard_keys()
        for key in finished & shards.keys():
            # A model that has since gained a Megatron family has its matrices in another order.
            if {m.name for m in self._workspace.receipt(key).matrices} != {p.name for p in shards[key].projections}:
                finished.remove(key)
        if not finished >= shards.keys():
            # Factors that are solved again may differ in their last bits from those subtracted.
            finished &= shards.keys()
        self._workspace.drop(receipted - finished)
        return finished

    def _call(self, ranks: InitRanks, call: RankCall[Result]) -> list[Result]:
        def advance(_: int, amount: int) -> None:
            self._report(self._progress.done + amount)

        results = ranks.call(call, on_progress=advance, cancelled=self._cancelled)
        if self._progress.done < self._progress.total:
            self._report(self._progress.total)
        return results

    def _report(self, done: int) -> None:
        self._progress = self._progress.model_copy(update={"done": done})
        self._on_progress(self._progress)

    def _enter(self, stage: Stage, total: int = 0, left: int = 0) -> None:
        """Book the time since the last call, and announce the stage."""
        now, ended = time.monotonic(), self._progress.stage
        self._seconds[ended] = round(self._seconds.get(ended, 0) + now - self._since, 3)
        self._since, self._progress = now, Progress(stage=stage, total=total)
        self._report(total - left)
        if self._cancelled():
            raise JobCancelledError("The job was cancelled.")

    def _cancelled(self) -> bool:
        self._claim.check()
        return self._cancel_asked()
