"""Kills a server's processes while tenants train, and compares their end with that of an undisturbed run.

    python -m benchmarks.chaos [--kills 20] [--tenants 8] [--ranks 2] [--seed 0]

The pool runs a tiny random model with mixing off. Tenants only keep calling; they handle no error.
"""

import argparse
import random
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.timing import print_table
from pissa_serve.clients import Client
from tests.actors.training.pool import ADAM, assert_identical, batch
from tests.pissa_server import Server
from tests.ray_cluster import eventually
from tests.service.pools.training import state
from tests.tiny_models import tiny_model

VICTIMS = {"a rank": "ray::RankActor", "the coordinator": "ray::Coordinator", "an API replica": "ray::ServeReplica"}
EVERYTHING = "every process"
KINDS = (*VICTIMS, EVERYTHING)


class Trainee:
    """Each step leaves a gradient pending across an answer, and some also save or sample."""

    def __init__(self, client: Client, number: int) -> None:
        self._client, self._number = client, number
        shape = {"rank": 2 + number % 3, "init": ("lora", "pissa")[number % 2], "seed": number}
        self.adapter = client.create_adapter(tiny_model("llama"), **shape)
        self.history: list[list[object]] = []

    def step(self) -> None:
        adapter, step = self.adapter, len(self.history)
        seed = 1000 * step + self._number
        seen = [adapter.forward_backward(batch(seed)).result()]
        if step % 5 == 2:
            adapter.save()
        futures = [adapter.forward_backward(batch(seed, (20, 30, 25))), adapter.optim_step(**dict(ADAM))]
        if step % 5 == 4:
            futures.append(adapter.sampler().sample([1, 2], max_tokens=6, seed=step))
        self.history.append(seen + [future.result() for future in futures])
        assert self.history[-1][2].step == step + 1

    def check(self) -> None:
        twin = Trainee(self._client, self._number)
        for _ in self.history:
            twin.step()
        assert twin.history == self.history
        assert_identical(state(self.adapter), state(twin.adapter))


class Victim:
    """A server that can lose processes, and be started again."""

    def __init__(self, folder: Path, pool: str, settings: str = "", **variables: object) -> None:
        (folder / "server.toml").write_text(f"{settings}\n[[pools]]\nmodel = '{tiny_model('llama')}'\n{pool}")
        self._folder, self.variables, self._stack = folder, variables, ExitStack()
        self.server: Server | None = None

    def start(self) -> None:
        self._stack.close()
        port = self.server and self.server.port
        fresh = Server(self._folder, "--config", self._folder / "server.toml", port=port, **self.variables)
        self.server = self._stack.enter_context(fresh)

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


def disturb(victim: Victim, kills: Sequence[str], tenants: int, seed: int) -> tuple[dict[str, list[float]], int]:
    """Gives the seconds from each kill until every tenant has finished a step begun after it, and the steps taken."""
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
                start = time.monotonic()
                victim.kill(kind, chance)
                await_steps(2)
                seconds[kind].append(time.monotonic() - start)
        finally:
            stop.set()
        for thread in threads:
            thread.result()
        list(pool.map(Trainee.check, trainees))
    return seconds, sum(len(trainee.history) for trainee in trainees)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 20, "tenants": 8, "ranks": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    kills = [KINDS[number % len(KINDS)] for number in range(options.kills)]
    random.Random(options.seed).shuffle(kills)
    pool = f"tp = {options.ranks}\nmixing = false\nmicro_batch_tokens = 64\nsnapshot_requests = 10"
    with tempfile.TemporaryDirectory() as folder, Victim(Path(folder), pool) as victim:
        seconds, steps = disturb(victim, kills, options.tenants, options.seed)
    rows = [
        [kind, len(times), f"{statistics.median(times):.1f} s", f"{max(times):.1f} s"]
        for kind, times in seconds.items()
    ]
    title = f"{options.tenants} tenants took {steps} steps, each equal to an undisturbed run's bit for bit"
    print_table(title, ["Killed", "Times", "Median recovery", "Longest"], rows)


if __name__ == "__main__":
    main()
