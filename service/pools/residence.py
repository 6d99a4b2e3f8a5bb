"""Brings adapters onto the ranks, and takes them off."""

from dataclasses import replace

from pissa_serve.actors.adapters.peft_import import read_peft_adapter
from pissa_serve.actors.adapters.spec import AdapterSpec, FromCheckpoint, FromPeft, Origin
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ArtifactError, PissaError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.service.base.pool_plan import PoolPlan
from pissa_serve.service.pools.lanes import Lane, Ticket
from pissa_serve.service.pools.ranks import Ranks
from pissa_serve.service.pools.snapshots import Snapshots
from pissa_serve.service.records.journal import Journal, Outcome
from pissa_serve.service.records.payloads import Source
from pissa_serve.service.records.tables import AdapterRow


class Residence:
    def __init__(self, plan: PoolPlan, ranks: Ranks, journal: Journal, snapshots: Snapshots) -> None:
        self._plan, self._ranks, self._journal, self._snapshots = plan, ranks, journal, snapshots

    def start(self, lane: Lane, ticket: Ticket) -> None:
        """Create or load. Stored weights may change later, so they are snapshotted before the answer."""
        row, source = self._journal.adapter(lane.id), self._journal.payload(ticket)
        spec, origin = self._read(row, source) if source.location else (_spec(row), None)
        if not row.size:
            self._journal.reserve(lane, self._snapshot_bytes(spec))
        self.leave(lane)
        self._ranks.call("create", lane.id, spec, origin, slow=True)
        lane.resident, lane.applied, lane.loading = True, ticket.seq, True
        values = {
            "settings": spec.settings.model_dump(),
            "init": spec.init,
            "fingerprint": self._ranks.base.fingerprint,
        }

        def answer(stored: dict[str, object] | PissaError) -> None:
            lane.loading = False
            if isinstance(stored, PissaError):
                self.leave(lane)
                self.fail(lane, ticket, stored)
            else:
                self._journal.finish_start(ticket, values | stored)
                lane.pass_turn(ticket)

        if origin is None:
            answer({})
        else:
            self._snapshots.write(lane, answer)

    def restore(self, lane: Lane) -> None:
        """From its snapshot or seed, with what has changed it since put back in the lane."""
        row, base = self._journal.adapter(lane.id), self._ranks.base
        if row.fingerprint != base.fingerprint:
            raise ArtifactError(
                f"The adapter was made for other weights ({(row.fingerprint or '')[:12]}) than {base.model} now has "
                f"({base.fingerprint[:12]}). It is kept: start the pool on the earlier model or revision."
            )
        self._ranks.call(
            "create", lane.id, _spec(row), FromCheckpoint(row.snapshot) if row.snapshot else None, slow=True
        )
        lane.resident, lane.applied = True, row.snapshot_seq
        for ticket in self._journal.to_replay(lane.id):
            lane.add(ticket)

    def leave(self, lane: Lane) -> None:
        """Nothing is lost: the snapshot and the log hold all that was answered."""
        if lane.resident:
            self._ranks.call("delete", lane.id)
        lane.forget_state()

    def delete(self, lane: Lane, error: PissaError | None = None) -> None:
        self.leave(lane)
        self._journal.end_adapter(lane, error)
        lane.tickets = []

    def fail(self, lane: Lane, ticket: Ticket, error: PissaError) -> None:
        """The request has changed nothing."""
        if ticket.kind == "create":
            self.delete(lane, error)
        elif ticket.replay:
            self.leave(lane)
            for waiting in lane.waiting:
                self.fail(lane, waiting, type(error)(f"The adapter could not be rebuilt: {error}"))
        else:
            self._journal.finish([Outcome(ticket, error)])
            lane.pass_turn(ticket)

    def _read(self, row: AdapterRow, source: Source) -> tuple[AdapterSpec, Origin]:
        store = open_store(source.location or "")
        origin: Origin
        if source.peft:
            settings = read_peft_adapter(store, self._plan.architecture, self._ranks.base).settings
            spec, origin = AdapterSpec(settings, "lora"), FromPeft(store.location)
        else:
            index = read_index(store)
            optimizer = "exp_avg" in index.kinds if source.optimizer is None else source.optimizer
            spec, origin = AdapterSpec(index.settings, index.init), FromCheckpoint(store.location, optimizer)
        if row.settings and self._shape(_spec(row)) != self._shape(spec):
            raise ArtifactError(
                f"The weights at {store.location} differ from this adapter in init, rank, scale or targets. "
                "Create a new adapter from them."
            )
        return replace(spec, seed=row.seed, dtype=row.dtype, expert_dtype=row.expert_dtype), origin

    def _snapshot_bytes(self, spec: AdapterSpec) -> int:
        targeted = select_projections(self._plan.architecture.projections, spec.settings)
        parameters = sum(p.rank_under(spec.settings) * (p.in_features + p.out_features) for p in targeted)
        return 4 * parameters * len(spec.kinds)

    def _shape(self, spec: AdapterSpec) -> object:
        """The same for all spellings of the same settings."""
        targeted = select_projections(self._plan.architecture.projections, spec.settings)
        return spec.init, spec.settings.scale, [(p.name, p.rank_under(spec.settings)) for p in targeted]


def _spec(row: AdapterRow) -> AdapterSpec:
    return AdapterSpec(
        LoraSettings.model_validate(row.settings), row.init or "lora", row.seed, row.dtype, row.expert_dtype
    )
