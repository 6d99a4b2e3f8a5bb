"""Disturbs a server while tenants train, and compares their end with that of undisturbed runs, each alone.

    python -m benchmarks.chaos [--faults 16] [--tenants 8] [--ranks 2] [--seed 0] [--mixing]

The server is on PostgreSQL and S3, and its pool runs a tiny random model. Tenants only keep calling; they handle no
error. With mixing off they must end equal bit for bit, and with it on to within rounding.
"""

import argparse
import random
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
import pytest

from benchmarks.timing import print_table
from pissa_serve.clients import Client, Future
from tests.actors.training.pool import ADAM, assert_identical, assert_near, batch
from tests.pissa_server import Server
from tests.postgres import postgresql_stopped, pytest_unconfigure
from tests.ray_cluster import eventually
from tests.s3 import FaultProxy, fault_proxy, running_minio
from tests.service.pools.training import downloaded_state
from tests.tiny_models import tiny_model

VICTIMS = {"a rank": "ray::RankActor", "the coordinator": "ray::Coordinator", "an API replica": "ray::ServeReplica"}
EVERYTHING = "every process"
KINDS = (*VICTIMS, EVERYTHING)
OUTAGES = ("a stalled store", "a failing store", "a full store", "a restarted database")
OUTAGE_SECONDS = 6


class Trainee:
    """Each step leaves a gradient pending across an answer, and some also save or sample."""

    def __init__(self, client: Client, number: int) -> None:
        self._client, self._number = client, number
        shape = {"rank": 2 + number % 3, "init": ("lora", "pissa")[number % 2], "seed": number}
        self.adapter = client.create_adapter(tiny_model("llama"), **shape)
        self.history: list[list[object]] = []
        self._saves: list[Future] = []

    def step(self) -> None:
        adapter, step = self.adapter, len(self.history)
        seed = 1000 * step + self._number
        seen = [adapter.forward_backward(batch(seed)).result()]
        if step % 5 == 2:
            self._saves.append(adapter.save())
        futures = [adapter.forward_backward(batch(seed, (20, 30, 25))), adapter.optim_step(**dict(ADAM))]
        if step % 5 == 4:
            futures.append(adapter.sampler().sample([1, 2], max_tokens=6, seed=step))
        self.history.append(seen + [future.result() for future in futures])
        assert self.history[-1][2].step == step + 1

    def check(self, exact: bool) -> None:
        """Every result and checkpoint, and the end. The server's counts must hold each step once."""
        steps, [usage] = len(self.history), self._client.usage().tenants
        assert [record.step for record in self.adapter.history()] == list(range(1, steps + 1))
        assert usage.trained_tokens == steps * sum(len(datum.tokens) for datum in batch(0) + batch(0, (20, 30, 25)))
        twin = Trainee(self._client, self._number)
        for _ in self.history:
            twin.step()
        if exact:
            assert twin.history == self.history
        for own, alone in zip(self.history, twin.history, strict=True):
            assert own[2].passes == 2 and own[2].grad_norm == pytest.approx(alone[2].grad_norm, rel=1e-4)
            assert [own[0].loss, own[1].loss] == pytest.approx([alone[0].loss, alone[1].loss], rel=1e-5)
        for own, alone in zip([*self._saves, self.adapter.save()], [*twin._saves, twin.adapter.save()], strict=True):
            states = [downloaded_state(self._client, save.result()) for save in (own, alone)]
            assert_identical(*states) if exact else assert_near(*states, 1e-4)


class Victim:
    """A server that can lose processes, and be started again."""

    def __init__(self, folder: Path, pool: str, settings: str = "", **variables: object) -> None:
        self.config = folder / "server.toml"
        self.config.write_text(f"{settings}\n[[pools]]\nmodel = '{tiny_model('llama')}'\n{pool}")
        self._folder, self.variables, self._stack = folder, variables, ExitStack()
        self.server: Server | None = None
        self.proxy: FaultProxy | None = None

    def start(self) -> None:
        self._stack.close()
        port = self.server and self.server.port
        fresh = Server(self._folder, "--config", self.config, port=port, **self.variables)
        self.server = self._stack.enter_context(fresh)

    @contextmanager
    def outage(self, kind: str) -> Iterator[None]:
        if kind == "a restarted database":
            with postgresql_stopped():
                yield
            return
        over = threading.Event()
        self.proxy.fault = {
            "a stalled store": lambda method, path: over.wait() and None,
            "a failing store": lambda method, path: "503",
            "a full store": lambda method, path: "507" if method in ("PUT", "POST") else None,
        }[kind]
        try:
            yield
        finally:
            self.proxy.fault = lambda method, path: None
            over.set()

    def kill(self, kind: str, chance: random.Random) -> None:
        if kind == EVERYTHING:
            processes = self.server.processes()
        else:
            processes = [chance.choice(eventually(lambda: self.server.processes(VICTIMS[kind])))]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if kind == EVERYTHING:
            self.start()

    def __enter__(self) -> "Victim":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@contextmanager
def deployed_victim(folder: Path, s3_client: Any, pool: str) -> Iterator[Victim]:
    """On PostgreSQL, and on S3 behind a proxy that can fail."""
    s3_client.create_bucket(Bucket="victim")
    settings = "store = 's3://victim/store'"
    with fault_proxy() as proxy, Victim(folder, pool, settings, database="postgresql", **proxy.variables) as victim:
        victim.proxy = proxy
        yield victim


def disturb(victim: Victim, kills: Sequence[str], tenants: int, seed: int) -> tuple[dict[str, list[float]], int]:
    """Gives the seconds from each fault's end until every tenant has finished a new step, and the steps taken."""
    chance, stop, seconds = random.Random(seed), threading.Event(), defaultdict(list)
    clients = [Client(victim.server.url, victim.server.new_key().key) for _ in range(tenants)]
    trainees = [Trainee(client, number) for number, client in enumerate(clients)]

    def keep_training(trainee: Trainee) -> None:
        while not stop.is_set():
            trainee.step()

    def await_steps(count: int) -> None:
        goals = {trainee: len(trainee.history) + count for trainee in trainees}
        eventually(lambda: any(t.done() for t in threads) or all(len(t.history) >= n for t, n in goals.items()), 300)

    with ThreadPoolExecutor(tenants) as pool:
        threads = [pool.submit(keep_training, trainee) for trainee in trainees]
        try:
            await_steps(1)
            for kind in kills:
                time.sleep(chance.random())
                if kind in OUTAGES:
                    with victim.outage(kind):
                        time.sleep(OUTAGE_SECONDS)
                start = time.monotonic()
                if kind not in OUTAGES:
                    victim.kill(kind, chance)
                await_steps(2)
                seconds[kind].append(time.monotonic() - start)
        finally:
            stop.set()
        for thread in threads:
            thread.result()
    for trainee in trainees:
        trainee.check(exact=not victim.server.admin.list_pools()[0].settings.mixing)
    return seconds, sum(len(trainee.history) for trainee in trainees)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"faults": 16, "tenants": 8, "ranks": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--mixing", action="store_true")
    options = parser.parse_args()
    faults = list(islice(cycle(KINDS + OUTAGES), options.faults))
    random.Random(options.seed).shuffle(faults)
    pool = (
        f"tp = {options.ranks}\nmixing = {str(options.mixing).lower()}\nmicro_batch_tokens = 64\nsnapshot_requests = 10"
    )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(pytest_unconfigure)  # which stops PostgreSQL
        (folder / "minio").mkdir()
        s3_client = stack.enter_context(running_minio(folder / "minio"))
        victim = stack.enter_context(deployed_victim(folder, s3_client, pool))
        seconds, steps = disturb(victim, faults, options.tenants, options.seed)
    rows = [
        [kind, len(times), f"{statistics.median(times):.1f} s", f"{max(times):.1f} s"]
        for kind, times in seconds.items()
    ]
    equal = "to within rounding, with mixing on" if options.mixing else "bit for bit, with mixing off"
    title = f"{options.tenants} tenants took {steps} steps, each equal to an undisturbed run's {equal}"
    print_table(title, ["Lost", "Times", "Median recovery", "Longest"], rows)


if __name__ == "__main__":
    main()
