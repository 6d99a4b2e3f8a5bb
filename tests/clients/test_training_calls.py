"""The SDK's and the commands' training calls against a real server."""

import asyncio
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from pissa_serve.clients import AsyncClient, Client, Columns, errors
from pissa_serve.clients.cli import build_app
from tests.actors.training.pool import batch
from tests.tiny_models import tiny_model


@pytest.fixture
def key(server):
    return server.new_key().key


def new_adapter(client):
    return client.create_adapter(tiny_model("llama"), rank=2)


def hold_back(server, key, adapter):
    """Leaves a gap in its order, behind which requests stay queued for a while."""
    path = f"/v1/adapters/{adapter.id}/optim-step?seq={adapter.info().next_seq + 1}"
    assert server.request("POST", path, key, json={"learning_rate": 0}).status_code == 202


def test_a_batch_in_parts_gives_what_it_gives_whole(server, key):
    data, results = batch(0, (9, 30, 14, 1, 60, 9) * 2), []
    for client in (Client(server.url, key), Client(server.url, key, body_bytes=1024)):
        adapter, methods = new_adapter(client), []
        client._transport.http.event_hooks["request"] = [lambda request, seen=methods: seen.append(request.method)]
        futures = [adapter.train_step(data, learning_rate=0.01), adapter.forward(Columns.of(data))]
        results.append(client.wait(futures))
        assert adapter.info().next_seq == 3
    assert results[0] == results[1] and methods.count("PUT") > 6
    assert list(map(len, results[1][0].logprobs)) == [len(datum.tokens) for datum in data]


def test_an_rl_batch_of_a_million_tokens_is_one_request(server, key):
    adapter = Client(server.url, key).create_adapter("chat", rank=2)
    ids, floats = np.ones((512, 2000), np.int64), np.zeros((512, 2000))
    columns = Columns.from_arrays(ids, ids, weights=floats, logprobs=floats, advantages=floats)
    hold_back(server, key, adapter)
    future = adapter.train_step(columns, "ppo", learning_rate=0.01)
    assert future.cancel()
    with pytest.raises(errors.JobCancelledError):
        future.result()
    assert (adapter.info().next_seq, adapter.info().step) == (4, 0)


def test_gathered_steps_equal_passes_and_their_steps(server, key):
    async def run():
        async with AsyncClient(server.url, key) as client:
            one, two = await asyncio.gather(new_adapter(client), new_adapter(client))
            futures = await asyncio.gather(
                one.train_step(batch(0), learning_rate=0.01, grad_clip_norm=1, return_logprobs=False),
                one.forward(batch(1)),
                two.forward_backward(batch(0)),
                two.optim_step(0.01, grad_clip_norm=1, strict=True),
                two.forward([datum.model_dump() for datum in batch(1)]),
            )
            return await asyncio.gather(*(future.result() for future in futures))

    together, after, passed, stepped, after_two = asyncio.run(run())
    assert (together.logprobs, together.step, together.passes, stepped.passes) == ([], 1, 1, 1)
    expected = (passed.loss, stepped.grad_norm, after_two.loss)
    assert (together.loss, together.grad_norm, after.loss) == pytest.approx(expected, rel=1e-5)


def test_the_commands_step_strictly_and_leave_logprobs_out(server, key, tmp_path):
    def run(*arguments):
        variables = {"PISSA_SERVER": server.url, "PISSA_API_KEY": key}
        words = ["adapters", arguments[0], adapter.id, *map(str, arguments[1:])]
        return json.loads(CliRunner().invoke(build_app(), words, env=variables, catch_exceptions=False).stdout)

    adapter, good, bad = new_adapter(Client(server.url, key)), tmp_path / "good.json", tmp_path / "bad.json"
    good.write_text(json.dumps({"data": [{"tokens": [1, 2], "targets": [2, 3]}]}))
    bad.write_text(json.dumps({"data": [{"tokens": [1, 2], "targets": [2, 3], "weights": [3e38, 3e38]}]}))
    assert run("forward", good, "--no-logprobs")["logprobs"] == []
    for step in (("optim-step",), ("train-step", good)):
        with pytest.raises(errors.InvalidRequestError):
            run("forward-backward", bad)
        with pytest.raises(errors.InvalidRequestError):
            run(*step, "--learning-rate", 0.01, "--strict")
    assert len(run("forward-backward", good)["logprobs"][0]) == 2
    result = run("train-step", good, "--learning-rate", 0.01, "--beta1", 0.5, "--strict", "--no-logprobs")
    assert (result["step"], result["passes"], result["logprobs"]) == (1, 2, [])


@pytest.mark.parametrize("refused", [[{"tokens": [1]}], batch(0, (300,))], ids=["by the SDK", "by the server"])
def test_a_strict_step_knows_of_a_pass_that_was_refused_at_the_call(server, key, refused):
    async def train():
        adapter = await AsyncClient(server.url, key).create_adapter(tiny_model("llama"), rank=2)
        calls = (
            adapter.forward_backward(batch(0)),
            adapter.forward_backward(refused),
            adapter.optim_step(1, strict=True),
        )
        _, refusal, step = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(refusal, errors.InvalidRequestError)
        with pytest.raises(errors.InvalidRequestError, match="no step was taken"):
            await step.result()
        return await (await adapter.train_step(batch(0), learning_rate=1, strict=True)).result()

    stepped = asyncio.run(train())
    assert (stepped.step, stepped.passes) == (1, 1)
