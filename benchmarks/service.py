"""What the service itself costs, on a tiny model, beside the first release in the same run.

    python -m benchmarks.service [small] [large] [crowd]

The release is installed from this repository's history. Each server is called through its own SDK.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.timing import print_table
from tests.pissa_server import Server, environment
from tests.tiny_models import tiny_model

RELEASE = "9822cb8"
ROUNDS, TENANTS = 3, 200
SMALLEST = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
"""For 100,000 tokens in one short pass."""
ROLES = {"RankActor": "ranks", "Coordinator": "coordinator", "ServeReplica": "API", "ProxyActor": "proxy"}
"""By what a process's title holds. All others count as Ray's."""
DATA_PATH = ("proxy", "API", "coordinator")
SERVICE = (*DATA_PATH, "Ray")


class Contender(NamedTuple):
    server: Server
    variables: dict[str, str]


class Measurement(NamedTuple):
    seconds: list[float]
    """Of each request."""
    cpu: dict[str, float]
    """Seconds for one request, by role."""


@contextmanager
def installed_release() -> Iterator[dict[str, str]]:
    """The variables that put it ahead of this checkout."""
    with tempfile.TemporaryDirectory() as folder:
        archive, target = f"{folder}/release.tar", f"{folder}/site"
        subprocess.run(["git", "archive", "--prefix=release/", "--output", archive, RELEASE], check=True)
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, archive]
        subprocess.run(install, check=True, capture_output=True)
        yield {"PYTHONPATH": target}


@contextmanager
def serving(variables: dict[str, str], **pool: object) -> Iterator[Contender]:
    pools = json.dumps([{"model": str(tiny_model("llama")), "name": "tiny", **pool}])
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), PISSA_POOLS=pools, **variables) as server:
        yield Contender(server, variables)


def cpu_seconds(server: Server) -> Counter[str]:
    spent: Counter[str] = Counter()
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            title, times = process.cmdline()[0], process.cpu_times()
            role = next((role for word, role in ROLES.items() if word in title), "Ray")
            spent[role] += times.user + times.system
    return spent


def measure(contender: Contender, keys: Sequence[str], work: str, times: int) -> Measurement:
    server, script = contender.server, Path(__file__).with_name("service_client.py")
    command = [sys.executable, "-P", script, server.url, work, str(times)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(**contender.variables), **pipes) as client:
        print(json.dumps(keys), file=client.stdin, flush=True)
        assert client.stdout.readline() == "ready\n"
        before = cpu_seconds(server)
        print(file=client.stdin, flush=True)
        seconds = json.loads(client.stdout.readline())
        after = cpu_seconds(server)
    return Measurement(seconds, {role: (after[role] - before[role]) / len(seconds) for role in after})


def idle_share(server: Server, roles: Sequence[str], seconds: float = 5) -> float:
    """Of one core."""
    before = cpu_seconds(server)
    time.sleep(seconds)
    after = cpu_seconds(server)
    return sum(after[role] - before[role] for role in roles) / seconds


def median_cpu(rounds: Sequence[Measurement], roles: Sequence[str]) -> float:
    return statistics.median(sum(each.cpu.get(role, 0) for role in roles) for each in rounds)


def small_rows(released: Contender, ours: Contender) -> Iterator[list[object]]:
    cases = {
        "The release, two calls": (released, "two_calls", 40),
        "Two calls": (ours, "two_calls", 150),
        "`train_step`": (ours, "train_step", 150),
    }
    rounds: dict[str, list[Measurement]] = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, (contender, work, times) in cases.items():
            rounds[name].append(measure(contender, [contender.server.key], work, times))
    beside = median_cpu(rounds["The release, two calls"], SERVICE)
    for name, measured in rounds.items():
        service = median_cpu(measured, SERVICE)
        parts = ", ".join(
            f"{role} {1000 * median_cpu(measured, [role]):.1f}" for role in SERVICE if role in measured[0].cpu
        )
        latency = statistics.median(seconds for each in measured for seconds in each.seconds)
        rank = median_cpu(measured, ["ranks"])
        yield [name, _ms(service), f"{service / beside:.2f}", parts, _ms(rank), _ms(latency)]


def large_row(released: Contender, ours: Contender, ranks: int) -> list[object]:
    """What these processes would have spent in as long a time of idling is left out."""
    idle = [idle_share(contender.server, DATA_PATH) for contender in (released, ours)]
    costs: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for contender, share, own in zip((released, ours), idle, costs, strict=True):
            measured = measure(contender, [contender.server.key], "large", 5)
            own.append(median_cpu([measured], DATA_PATH) - share * statistics.mean(measured.seconds))
    before, now = map(statistics.median, costs)
    return [ranks, _ms(before), _ms(now), f"{now / before:.2f}"]


def crowd_rows(released: Contender, ours: Contender) -> Iterator[list[object]]:
    cases = {
        "The release, two calls": (released, "two_calls", 3),
        "Two calls": (ours, "two_calls", 8),
        "`train_step`": (ours, "train_step", 8),
    }
    medians = []
    for name, (contender, work, times) in cases.items():
        keys = [contender.server.new_key().key for _ in range(TENANTS)]
        seconds = measure(contender, keys, work, times).seconds
        medians.append(statistics.median(seconds))
        slow = statistics.quantiles(seconds, n=20)[-1]
        yield [name, len(seconds), f"{medians[-1]:.2f} s", f"{slow:.2f} s", f"{medians[0] / medians[-1]:.1f}×"]


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms" if seconds < 0.1 else f"{1000 * seconds:.0f} ms"


def large_rows(release: dict[str, str]) -> Iterator[list[object]]:
    for ranks in (1, 4):
        pool = {"model": str(tiny_model("llama", **SMALLEST)), "ranks": ranks, "micro_batch_tokens": 2**17 // ranks}
        with serving(release, **pool) as released, serving({}, **pool) as ours:
            yield large_row(released, ours, ranks)


def main() -> None:
    parts = sys.argv[1:] or ["small", "large", "crowd"]
    with installed_release() as release:
        if "large" in parts:
            header = ["Ranks", "The release", "Now", "Ratio"]
            print_table("CPU to accept and deliver 100,000 tokens", header, large_rows(release))
        if "small" not in parts and "crowd" not in parts:
            return
        with serving(release) as released, serving({}) as ours:
            if "small" in parts:
                header = ["Server", "The service's CPU", "Of the release's", "In ms", "The rank's CPU", "Latency"]
                print_table("One step of 32 tokens", header, small_rows(released, ours))
            if "crowd" in parts:
                header = ["Server", "Steps", "Median", "95th percentile", "Sooner"]
                print_table(f"{TENANTS} tenants' steps of 32 tokens", header, crowd_rows(released, ours))


if __name__ == "__main__":
    main()
