"""How the SDK waits and cancels, against a stand-in whose requests end when told."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pissa_serve.clients import AsyncClient, Client, Datum, errors
from pissa_serve.clients.sdk import waiting
from tests.pissa_server import Command
from tests.ray_cluster import eventually


def steps(client, count):
    return [client.adapter("a").optim_step(1) for _ in range(count)]


@pytest.fixture
def client(stand_in, monkeypatch):
    monkeypatch.setattr(waiting, "RETRY_SECONDS", 0.01)
    with Client(stand_in.url, "tml-x") as connected:
        yield connected


def test_one_result_collects_the_others_that_are_still_held(stand_in, client):
    dropped = steps(client, 1)[0].id
    futures = steps(client, waiting.FUTURES_PER_LOOK + 1)
    stand_in.end(*futures)
    assert [future.result().step for future in futures] == list(range(2, len(futures) + 2))
    assert list(map(len, stand_in.waits)) == [waiting.FUTURES_PER_LOOK, 1]
    assert dropped not in stand_in.waits[0]


def test_threads_leave_one_anothers_futures_alone(stand_in, client):
    with ThreadPoolExecutor(4) as threads:
        futures, results = [], []
        for count in range(1, 5):
            futures += steps(client, 1)
            results.append(threads.submit(futures[-1].result))
            eventually(lambda count=count: len(stand_in.waits) == count)
        stand_in.end(*futures)
        assert [result.result().step for result in results] == [1, 2, 3, 4]
    assert stand_in.waits == [[future.id] for future in futures]


def test_wait_gives_all_results_or_the_first_error(stand_in, client, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_WAITED_FUTURES", 2)
    monkeypatch.setattr(waiting, "FUTURES_PER_LOOK", 0)
    *early, late = futures = steps(client, 5)
    stand_in.end(*early)
    with pytest.raises(errors.WaitTimeoutError, match=late.id):
        client.wait(futures, timeout=0)
    assert [result.step for result in client.wait(reversed(early))] == [4, 3, 2, 1]
    assert max(map(len, stand_in.waits)) == 2 and client.wait([]) == []
    assert not late.done() and late.cancel() and late.done() and late.cancel() and not early[0].cancel()
    with pytest.raises(errors.JobCancelledError):
        client.wait(futures)
    with pytest.raises(errors.InvalidRequestError, match="that it gave out"):
        Client(stand_in.url, "tml-x").wait(futures)


def test_another_futures_trouble_is_its_own(stand_in, client):
    expired, future = steps(client, 2)
    stand_in.errors[expired.id] = "not_found"
    with pytest.raises(errors.WaitTimeoutError):
        future.result(0.2)
    assert sum(expired.id in ids for ids in stand_in.waits) == 1
    for ask in (expired.result, expired.done):
        with pytest.raises(errors.NotFoundError):
            ask()


def test_a_stopped_pool_is_borne_for_the_patience_or_until_the_timeout(stand_in, client):
    [future], [impatient] = steps(client, 1), steps(Client(stand_in.url, "tml-x", patience=0), 1)
    stand_in.errors |= {future.id: "unavailable", impatient.id: "unavailable"}
    for ask in (impatient.result, lambda: future.result(0.05)):
        with pytest.raises(errors.UnavailableError, match="It is unavailable"):
            ask()
    with ThreadPoolExecutor(1) as threads:
        result, before = threads.submit(future.result), len(stand_in.waits)
        eventually(lambda: len(stand_in.waits) > before + 10)
        stand_in.errors.clear()
        stand_in.end(future)
        assert result.result().step == 1


def test_coroutines_share_a_wait_and_a_later_one_is_not_held_up(stand_in):
    async def run():
        async with AsyncClient(stand_in.url, "tml-x") as client:
            futures = [await client.adapter("a").optim_step(1) for _ in range(100)]
            together = asyncio.gather(*(future.result() for future in futures))
            await asyncio.to_thread(eventually, lambda: stand_in.waits)
            stand_in.end(later := await client.adapter("a").optim_step(1))
            assert (await later.result()).step == 101 and not together.done()
            assert list(map(len, stand_in.waits)) == [100, 1]
            stand_in.end(*futures[:60])
            await asyncio.to_thread(eventually, lambda: len(stand_in.waits) == 3)
            stand_in.end(*futures)
            assert [result.step for result in await together] == list(range(1, 101))
            assert list(map(len, stand_in.waits)) == [100, 1, 40]

    asyncio.run(run())


def test_a_coroutine_that_leaves_a_shared_wait_disturbs_no_other(stand_in):
    async def run():
        async with AsyncClient(stand_in.url, "tml-x") as client:
            futures = [await client.adapter("a").optim_step(1) for _ in range(3)]
            timeouts = (None, waiting.SHARED_FROM_SECONDS + 0.1, None)
            gone, timed, kept = (asyncio.create_task(f.result(t)) for f, t in zip(futures, timeouts, strict=True))
            with pytest.raises(errors.WaitTimeoutError):
                await timed
            gone.cancel()
            await asyncio.wait([gone])
            stand_in.end(futures[2])
            assert (await kept).step == 3
            assert await futures[0].cancel()
            await asyncio.sleep(0)
            assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())


def test_an_older_server_is_named_as_the_cause(stand_in, client):
    [future], adapter, data = steps(client, 1), client.adapter("a"), [Datum(tokens=[1], targets=[2])]
    new = [future.result, future.cancel, lambda: adapter.forward(data), lambda: adapter.optim_step(1, strict=True)]
    stand_in.refuse = lambda path: (422, "invalid_request")
    for headers, kind in (({"Pissa-Protocol": 2}, errors.InvalidRequestError), ({}, errors.OutdatedServerError)):
        stand_in.headers = headers
        for call in [*new, lambda: client.resume_tenant("pool", "ann")]:
            with pytest.raises(kind):
                call()
    with pytest.raises(errors.InvalidRequestError):
        adapter.optim_step(1)


@pytest.mark.parametrize(
    ("arguments", "answers"),
    [(("create", "model", "--rank", 2), True), (("export", "a", "out"), True), (("train-step", "a"), False)],
)
def test_ctrl_c_cancels_what_a_command_waits_for(stand_in, tmp_path, arguments, answers):
    (tmp_path / "batch.json").write_text(json.dumps({"data": [{"tokens": [1], "targets": [2]}]}))
    over = threading.Event()
    if not answers:
        arguments += (tmp_path / "batch.json", "--learning-rate", 1)
        stand_in.refuse = lambda path: path.endswith("/cancel") and not over.wait()
    with Command(tmp_path / "log", "adapters", *arguments, PISSA_SERVER=stand_in.url, PISSA_API_KEY="x") as command:
        eventually(lambda: stand_in.waits)
        assert command.interrupt() == 130
    over.set()
    assert stand_in.calls[-1] == ("POST", "/v1/futures/request-1/cancel")
    assert ("Cancelled request-1." if answers else "request-1 may still run") in command.log.read_text()
