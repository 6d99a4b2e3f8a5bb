"""The Ray actor that holds one rank. Importing this module does not import torch."""

import gc
import os
import pickle
import pkgutil
import socket
import time
import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray

from pissa_serve.actors.distributed.memory import is_out_of_memory
from pissa_serve.actors.distributed.pulse import Pulse
from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.actors.distributed.rank_reports import take_reports
from pissa_serve.actors.launch.gpu_environment import prepare_gpu
from pissa_serve.actors.launch.machine import interface_with, usable_cores
from pissa_serve.actors.launch.ray_internals import session_folder
from pissa_serve.clients.errors import PissaError, RankError, RankMemoryError, StorageError
from pissa_serve.clients.schemas.pools import RankInfo

# Callers watch for dead and late ranks. A collective may wait long for a peer that reads or uploads a large file.
COLLECTIVE_TIMEOUT = timedelta(hours=2)

Rendezvous = str | tuple[str, int]
"""A file, or a host and port."""


@dataclass(frozen=True)
class Failure:
    """An error as a value: a raised one would make the caller import whatever defines its class."""

    error: PissaError
    deliberate: bool
    time: float


class RankActor:
    """Joins the process group, builds the worker and passes calls on to it."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._gpu = prepare_gpu()
        self._worker: Any = None
        self._listener: int | None = None
        self._pulse: Pulse | None = None

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def vitals(self) -> RankInfo:
        import torch

        gpu = torch.cuda.is_initialized()
        return RankInfo(
            rank=self._rank,
            node=self.node()[:8],
            device=torch.cuda.get_device_name() if gpu else f"CPU × {torch.get_num_threads()}",
            host_bytes=psutil.Process().memory_info().rss,
            gpu_bytes=torch.cuda.memory_reserved() if gpu else None,
        )

    def open_rendezvous(self, one_node: bool) -> Rendezvous:
        """On the first rank. TCPStore asks DNS about its peers, so ranks on one node meet in a file."""
        if one_node:
            return f"{session_folder()}/rendezvous-{uuid.uuid4().hex}"
        # Left to itself, TCPStore would listen on every interface.
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._listener = listener.detach()
        return host, port

    def start(self, nodes: list[str], rendezvous: Rendezvous, factory: str, args: tuple[Any, ...]) -> Any:
        def build() -> None:
            # The imports make many lasting objects. Searching them for garbage would take a fifth of the time.
            gc.disable()
            self._join(nodes, rendezvous)
            self._worker = pkgutil.resolve_name(factory)(*args)
            gc.freeze()
            gc.enable()

        return self._attempt(build)

    def call(self, call: RankCall[Any]) -> Any:
        take_reports()  # those of an earlier call that nobody listened to
        self._pulse = Pulse(on_gpu=self._gpu is not None)
        return self._attempt(lambda: self._worker.handle(call))

    def handle(self, message: bytes) -> bytes | Failure | None:
        """The first rank's reply. Both come pickled, because Ray passes bytes on without looking into them."""

        def answer() -> bytes | None:
            reply = self._worker.handle(pickle.loads(message))
            return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL) if self._rank == 0 else None

        outcome: bytes | Failure | None = self._attempt(answer)
        return outcome

    @ray.method(concurrency_group="reports")
    def reports(self) -> tuple[list[Any], object]:
        """And the pulse of the thread that takes the calls."""
        return take_reports(), self._pulse and self._pulse.take()

    def _join(self, nodes: list[str], rendezvous: Rendezvous) -> None:
        threads = max(1, usable_cores() // nodes.count(nodes[self._rank]))
        os.environ["OMP_NUM_THREADS"] = str(threads)
        # Left to itself gloo listens where the host's name resolves, which is often on loopback.
        if interface := interface_with(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        import torch

        dist: Any = torch.distributed
        torch.set_num_threads(threads)
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        if isinstance(rendezvous, str):
            store = dist.FileStore(rendezvous, self._ranks)
        else:
            store = dist.TCPStore(
                *rendezvous, self._ranks, self._rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=self._listener
            )
        dist.init_process_group(
            "gloo" if self._gpu is None else "cpu:gloo,cuda:nccl",
            store=store,
            rank=self._rank,
            world_size=self._ranks,
            timeout=COLLECTIVE_TIMEOUT,
        )

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except StorageError as error:  # a disk or a credential may be one node's alone
            return Failure(StorageError(f"Rank {self._rank}: {error}"), deliberate=True, time=time.time())
        except PissaError as error:
            return Failure(error, deliberate=True, time=time.time())
        except Exception as error:
            kind = RankMemoryError if is_out_of_memory(error) else RankError
            wrapped = kind(f"Rank {self._rank} failed: {type(error).__name__}: {error}")
            wrapped.add_note(traceback.format_exc())
            return Failure(wrapped, deliberate=False, time=time.time())
