"""The tenants of `benchmarks.service`. It uses whichever release's SDK is on its path, and so imports nothing else.

It warms up, prints a line, and waits for one. Then it works, and prints how many seconds each request took.
"""

import asyncio
import json
import random
import sys
import time
from collections.abc import Callable

from pissa_serve.clients import AsyncClient, Client, Datum

MODEL, RATE = "tiny", 1e-4


def batch(sequences: int, length: int) -> list[Datum]:
    draw = random.Random(0)
    rows = [draw.choices(range(100), k=length + 1) for _ in range(sequences)]
    return [Datum(tokens=row[:-1], targets=row[1:]) for row in rows]


def await_start() -> None:
    print("ready", flush=True)
    input()


def repeated(work: Callable[[], object], warm_ups: int, times: int) -> list[float]:
    for _ in range(warm_ups):
        work()
    await_start()
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds


def one_tenant(client: Client, work: str, times: int) -> list[float]:
    adapter, small, large = client.create_adapter(MODEL, rank=4), batch(1, 32), batch(400, 250)

    def two_calls() -> None:
        for future in (adapter.forward_backward(small), adapter.optim_step(RATE)):
            future.result()

    if work == "large":
        return repeated(lambda: adapter.forward(large).result(), 0, times)
    if work == "two_calls":
        return repeated(two_calls, 5, times)
    return repeated(lambda: adapter.train_step(small, learning_rate=RATE).result(), 5, times)


async def crowd(clients: list[AsyncClient], work: str, times: int) -> list[float]:
    """Every tenant goes on until all have taken their steps, so that the last ones do not have the server alone."""
    adapters = await asyncio.gather(*(client.create_adapter(MODEL, rank=4) for client in clients))
    small, seconds = batch(1, 32), []

    async def train(adapter) -> None:
        while len(seconds) < times * len(adapters):
            start = time.perf_counter()
            if work == "two_calls":
                futures = [await adapter.forward_backward(small), await adapter.optim_step(RATE)]
            else:
                futures = [await adapter.train_step(small, learning_rate=RATE)]
            for future in futures:
                await future.result()
            seconds.append(time.perf_counter() - start)

    await_start()
    await asyncio.gather(*map(train, adapters))
    return seconds[: times * len(adapters)]


def main() -> None:
    url, work, times = sys.argv[1:]
    keys = json.loads(input())
    if len(keys) == 1:
        seconds = one_tenant(Client(url, keys[0]), work, int(times))
    else:
        seconds = asyncio.run(crowd([AsyncClient(url, key) for key in keys], work, int(times)))
    print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main()
