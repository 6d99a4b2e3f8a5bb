"""Many clients on one tiny model: statuses, the server's memory, and a small tenant's latency beside a flood.

python -m benchmarks.load [--clients 200] [--seconds 120]
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.timing import print_table
from pissa_serve.clients import AsyncClient, Datum
from tests.actors.training.pool import batch
from tests.pissa_server import Server
from tests.tiny_models import tiny_model

SMALL, LARGE = batch(0, (32,)), batch(0, (256,) * 64)
statuses: Counter[int] = Counter()


async def count(response: httpx.Response) -> None:
    statuses[response.status_code] += 1


def connect(server: Server, key: str) -> AsyncClient:
    client = AsyncClient(server.url, key)
    client._transport.http.event_hooks["response"] = [count]  # also sees the answers that the SDK retries
    return client


async def train(client: AsyncClient, data: list[Datum], until: float) -> list[float]:
    """The seconds that each step took, from sending its batch to the step's result."""
    adapter, seconds = await client.create_adapter(tiny_model("llama"), rank=4), []
    while (start := time.monotonic()) < until:
        futures = [await adapter.forward_backward(data), await adapter.optim_step(1e-4)]
        for future in futures:
            await future.result()
        seconds.append(time.monotonic() - start)
    await adapter.delete()
    return seconds


def memory(server: Server) -> int:
    total = 0
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total // 2**20


def latency(seconds: list[float]) -> list[object]:
    return [len(seconds), f"{statistics.median(seconds):.2f} s", f"{statistics.quantiles(seconds, n=20)[-1]:.2f} s"]


async def run(server: Server, clients: int, seconds: float) -> None:
    crowd = [connect(server, server.new_key().key) for _ in range(clients)]
    small, flooder = crowd[:2]
    rows = [["One small tenant", *latency(await train(small, SMALL, time.monotonic() + seconds / 8))]]
    until = time.monotonic() + seconds / 4
    beside, *_ = await asyncio.gather(train(small, SMALL, until), *(train(flooder, LARGE, until) for _ in range(8)))
    rows.append(["The same, while another floods 8 adapters with 16,384 tokens a step", *latency(beside)])

    until = time.monotonic() + seconds
    training, sizes = asyncio.gather(*(train(client, SMALL, until) for client in crowd)), []
    for _ in range(4):
        await asyncio.sleep(seconds / 4)
        sizes.append(await asyncio.to_thread(memory, server))
    rows.append([f"{clients} small tenants at once", *latency([s for each in await training for s in each])])
    print_table("A step of 32 tokens on a tiny model", ["Load", "Steps", "Median", "95th percentile"], rows)
    print(f"\nAnswers by status: {dict(statuses)}. Memory of all server processes at each quarter, MiB: {sizes}.")
    assert max(statuses) < 500


def queue_rows(server: Server) -> Iterator[list[object]]:
    """The first sequence number is sent last, so the whole queue waits for it."""
    adapter = server.admin.create_adapter(tiny_model("llama"), rank=4)
    body, path = {"data": [datum.model_dump() for datum in SMALL]}, f"/v1/adapters/{adapter.id}/forward"
    with httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}, timeout=60, trust_env=False) as http:
        for length in (100, 1000):
            first, start = adapter.info().next_seq, time.monotonic()
            answers = [http.post(path, params={"seq": first + (n + 1) % length}, json=body) for n in range(length)]
            filled, last = time.monotonic(), f"/v1/futures/{answers[-2].json()['id']}?wait=30"
            while (status := http.get(last).json()["status"]) == "queued":
                pass
            assert status == "succeeded" and all(answer.status_code == 202 for answer in answers)
            yield [length, *(f"{1000 * span / length:.0f} ms" for span in (filled - start, time.monotonic() - filled))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    pools = json.dumps([{"model": str(tiny_model("llama")), "gap_seconds": 600}])
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), PISSA_POOLS=pools) as server:
        print_table("A request's cost as the queue grows", ["Queue", "To accept", "To run"], queue_rows(server))
        asyncio.run(run(server, options.clients, options.seconds))


if __name__ == "__main__":
    main()
