"""Keeps the adapters that are in use on the device, and the others in host memory or object storage."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pissa_serve.actors.adapters import tiers
from pissa_serve.actors.adapters.flat_layout import FlatLayout
from pissa_serve.actors.adapters.ledger import CACHE, Ledger
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.adapters.spills import Spill, Spills
from pissa_serve.actors.adapters.state import AdapterState, buffer_bytes, operand_bytes
from pissa_serve.actors.adapters.transfers import Transfer, Transfers
from pissa_serve.actors.distributed.agreement import largest, together
from pissa_serve.actors.distributed.refusals import NoRoomError
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.errors import ConflictError, PissaError
from pissa_serve.clients.schemas.pools import Tier

Copy = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


@dataclass
class _Entry:
    sizes: Mapping[Tier, int]
    """The most that the adapter takes in each tier on any rank, so that all ranks count alike."""
    spec: AdapterSpec
    layout: FlatLayout
    frozen: bool
    state: AdapterState | Spill


class AdapterStore:
    """Every rank makes the same calls, and so the same moves. The least recently used adapter leaves a tier first.

    A move builds the new copy on all ranks before any rank lets go of the old one, so a failed move changes nothing.
    """

    def __init__(self, device: torch.device, ledger: Ledger, storage: ObjectStore, transfers: Transfers) -> None:
        self._device, self.ledger, self._transfers = device, ledger, transfers
        self.spills = Spills(storage, transfers, ledger.budgets["host"])
        self._side = tiers.SideCopies(device)
        self._entries: dict[str, _Entry] = {}
        self._drop_cache: Callable[[], None] = lambda: None
        self._fetching: dict[str, Transfer] = {}
        self.fetched: dict[str, PissaError | None] = {}
        """What `begin_fetch` has begun and has since ended, until the caller takes it out."""

    @property
    def can_swap(self) -> bool:
        """Whether room can be made on the device without waiting for the object store."""
        if not self.spills.behind:
            return True
        return all(self._entries[name].sizes["host"] <= self.ledger.free("host") for name in self.ledger.held["device"])

    def can_take(self, size: int, tier: Tier = "device") -> bool:
        """Whether so many bytes can arrive without waiting for the object store."""
        return size <= self.ledger.free(tier) or (self.can_swap if tier == "device" else not self.spills.behind)

    def check_new(self, name: str, spec: AdapterSpec, layout: FlatLayout, frozen: bool) -> dict[Tier, int]:
        """Refuse an adapter that could never be added, or give its size in each tier."""
        if name in self._entries:
            raise ConflictError(f"There already is an adapter {name}.")
        buffers, budget = buffer_bytes(spec, layout.size, frozen), self.ledger.budgets["device"]
        if (size := largest(sum(buffers))) > budget:
            raise NoRoomError(
                f"The adapter needs {size:,} bytes on a rank, and the pool has {budget:,} for all "
                "adapters (device_bytes). Choose a lower rank or expert rank, or fewer targets."
            )
        # One whose state fits is never locked out for its operands. It then has the device to itself.
        on_device = min(largest(sum(buffers) + operand_bytes(spec, layout, frozen)), budget)
        return {"device": on_device, "host": largest(tiers.host_bytes(buffers)), "storage": size}

    def add(
        self, name: str, spec: AdapterSpec, layout: FlatLayout, frozen: bool, build: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        """`build` makes the tensors on the device, once there is room for them."""
        sizes = self.check_new(name, spec, layout, frozen)
        # Adapters that make way for a new decomposed one must not push out the cache that it has just used.
        self._make_room("device", sizes["device"], keep=[CACHE] if spec.init != "lora" and not frozen else ())
        adapter = together(lambda: AdapterState(spec, layout, build(), frozen))
        self._entries[name] = _Entry(sizes, spec, layout, frozen, adapter)
        self.ledger.enter(name, "device", sizes["device"])

    def remove(self, name: str) -> None:
        self.ledger.leave(name)
        if isinstance(state := self._entries.pop(name).state, Spill):
            self.spills.discard(state)
        if name in self._fetching:
            self._transfers.drop(self._fetching.pop(name))

    def count_cache(self, own_bytes: int, drop: Callable[[], None]) -> None:
        """Count a cache in host memory that has just been used. When its turn comes to leave, it is dropped."""
        size, self._drop_cache = largest(own_bytes), drop
        if CACHE in self.ledger.held["host"]:
            self.ledger.leave(CACHE)
        with contextlib.suppress(PissaError):  # the adapters that were to make way for it have stayed
            if self.ledger.could_hold("host", size, keep=()):
                self._make_room("host", size, keep=())
                self.ledger.enter(CACHE, "host", size)
                return
        warnings.warn(
            f"The PiSSA decomposition takes {size:,} bytes on a rank and found no room within host_bytes. "
            "The next PiSSA adapter will wait for it again.",
            stacklevel=2,
        )
        drop()

    def size(self, name: str) -> int:
        """On the device."""
        self.ledger.tier_of(name)
        return self._entries[name].sizes["device"]

    def resident(self, name: str, keep: Collection[str] = ()) -> AdapterState:
        """The adapter, on the device, with those in `keep` left there. Valid until a call that does not keep it."""
        self.ledger.touch(name)
        if self.ledger.tier_of(name) != "device":
            self._make_room("device", self.size(name), keep={name, *keep})
            self._move(name, "device")
        state = self._entries[name].state
        assert isinstance(state, AdapterState)
        return state

    def readable(self, name: str) -> AdapterState:
        """The adapter, not to be changed. One in host memory stays there."""
        state = self._entries[name].state if self.ledger.tier_of(name) == "host" else None
        return state if isinstance(state, AdapterState) else self.resident(name)

    def in_groups(
        self, names: Sequence[str | None], mixing: bool
    ) -> Iterator[dict[int, AdapterState | PissaError | None]]:
        """Make these adapters resident, as many at a time as fit, or one at a time without `mixing`.

        Each group maps positions in `names` to an adapter, or to why it could not be loaded. None stays None.
        Keep no adapter of a group once you ask for the next: its memory would stay taken after it has moved.
        """
        # One group's arrival should push out other adapters before those of the next.
        for name in names:
            if name in self._entries:
                self.ledger.touch(name)
        group: dict[int, AdapterState | PissaError | None] = {}
        held: dict[str, int] = {}
        for index, name in enumerate(names):
            try:
                size = 0 if name is None or name in held else self.size(name)
                if group and (not mixing or size + sum(held.values()) > self.ledger.budgets["device"]):
                    yield group
                    group.clear()
                    held = {}
                group[index] = None if name is None else self.resident(name, keep=held)
                held |= {} if name is None else {name: self.size(name)}
            except PissaError as error:
                group[index] = error
        if group:
            yield group

    @contextlib.contextmanager
    def prefetching(self, names: Sequence[str], keep: Collection[str]) -> Iterator[None]:
        """Copy those in host memory to the device while the body runs, as far as they fit beside those in `keep`."""
        kept = {*keep, *names}
        try:
            for name in names:
                size = self.size(name) if name != CACHE and name in self.ledger.held["host"] else None
                if size is not None and self.ledger.could_hold("device", size, kept) and self.can_take(size):
                    try:
                        self._make_room("device", size, kept)
                        self._move(name, "device", self._side.begin)
                    except PissaError:  # the call that needs the adapter will try again, and report it
                        break
            yield
        finally:
            self._side.join()

    def begin_fetch(self, name: str) -> None:
        """Read it from the storage tier beside the calls: into host memory, or onto the device if it is too large."""
        try:
            self.ledger.touch(name)
        except PissaError as error:
            self.fetched[name] = error
            return
        entry = self._entries[name]
        if not isinstance(entry.state, Spill):
            self.fetched[name] = None
        elif name not in self._fetching:
            target: Tier = "host" if self.ledger.could_hold("host", entry.sizes["host"], keep=()) else "device"
            self._fetching[name] = self._transfers.begin(
                entry.state.read,
                lambda tensors: self._end_fetch(name, target, tensors),
                may_end=lambda: self.can_take(entry.sizes[target], target),
            )

    def evict(self, name: str) -> None:
        """Move an adapter to object storage and wait until it is there, which frees its memory."""
        if self.ledger.tier_of(name) != "storage":
            self._move(name, "storage")
        self.spills.flush()

    def _end_fetch(self, name: str, target: Tier, tensors: Mapping[str, Tensor] | PissaError) -> None:
        del self._fetching[name]
        try:
            if isinstance(tensors, PissaError):
                raise tensors
            self._make_room(target, self._entries[name].sizes[target], keep=())
            self._move(name, target, fetched=tensors)
            self.fetched[name] = None
        except PissaError as error:
            self.fetched[name] = error

    def _make_room(self, tier: Tier, size: int, keep: Collection[str]) -> None:
        assert self.ledger.could_hold(tier, size, keep), "more adapters are wanted at once than the tier holds"
        if not self.can_take(size, tier):
            self.spills.wait_for_room()
        self._push_out(tier, size, keep)

    def _push_out(self, tier: Tier, size: int, keep: Collection[str]) -> None:
        while size > self.ledger.free(tier):
            victim = next(name for name in self.ledger.held[tier] if name not in keep)
            if victim == CACHE:
                self.ledger.leave(CACHE)
                self._drop_cache()
            elif tier == "device" and self.ledger.could_hold("host", self._entries[victim].sizes["host"], keep):
                self._push_out("host", self._entries[victim].sizes["host"], keep)
                self._move(victim, "host")
            else:
                self._move(victim, "storage")

    def _move(
        self, name: str, target: Tier, copy: Copy | None = None, fetched: Mapping[str, Tensor] | None = None
    ) -> None:
        entry, source = self._entries[name], self.ledger.tier_of(name)
        before = entry.state

        def build() -> AdapterState:
            given = tensors = before.tensors if isinstance(before, AdapterState) else fetched or before.read()
            if "device" in (source, target):  # the two lower tiers hand over the same host tensors
                device = self._device if target == "device" else torch.device("cpu")
                tensors = copy(given) if copy else tiers.copy_tensors(given, device)
            if set(given) != set(tensors):
                raise AssertionError(f"A swap turned {sorted(given)} into {sorted(tensors)}.")
            return AdapterState(entry.spec, entry.layout, tensors, entry.frozen)

        after = together(build)
        entry.state = self.spills.add(after.tensors, entry.sizes["host"]) if target == "storage" else after
        self.ledger.move(name, target, entry.sizes[target], entry.sizes["storage"])
        if isinstance(before, Spill):
            self.spills.discard(before)
        if name in self._fetching:  # a call could not wait for the fetch, and has read the adapter itself
            self._transfers.drop(self._fetching.pop(name))
            self.fetched[name] = None
