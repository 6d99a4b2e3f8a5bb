"""Tenants on a real server, beside transformers, PEFT and torch's AdamW."""

import asyncio
import json
import random
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from pissa_serve.clients import AsyncClient, Client, Datum
from pissa_serve.clients.errors import ArtifactError, ConflictError, InvalidRequestError, NotFoundError
from tests.actors.training.oracle import ModelOracle
from tests.actors.training.pool import ADAM, assert_identical, assert_near, batch
from tests.actors.training.starts import assert_is_the_exact_start
from tests.pissa_server import pissa
from tests.ray_cluster import eventually
from tests.service.pools.training import state, train
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.records
LONG = (40, 30, 50, 9, 70)
"""Several pieces for the shared pool's micro-batches of 64 tokens."""


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def joined(result):
    return torch.tensor([value for row in result.logprobs for value in row])


def scores(loaded, data):
    with torch.no_grad():
        rows = [(loaded(torch.tensor([d.tokens])).logits[0].log_softmax(-1), torch.tensor(d.targets)) for d in data]
    return torch.cat([logprobs.gather(1, targets[:, None])[:, 0] for logprobs, targets in rows])


def test_tenants_that_share_passes_each_follow_adamw(server, model):
    shapes = [{"rank": 4, "init": "pissa"}, {"rank": 2, "alpha": 8, "seed": 1}, {"rank": 3, "train_head": True}]
    shapes.append({"rank": 3, "init": "orthonormal", "train_head": True})
    adapters = [Client(server.url, server.new_key().key).create_adapter(model, **shape) for shape in shapes]
    oracles = [ModelOracle(model, state(adapter), adapter.info().settings.scale) for adapter in adapters]
    assert_is_the_exact_start(oracles[3].model, state(adapters[3]), "orthonormal", 1.0)
    for step in range(3):
        data = [batch(10 * step + number, LONG if number == step else (9, 5)) for number in range(4)]
        passes = [adapter.forward_backward(each) for adapter, each in zip(adapters, data, strict=True)]
        steps = [adapter.optim_step(**dict(ADAM)) for adapter in adapters]
        for oracle, each, passed, stepped in zip(oracles, data, passes, steps, strict=True):
            loss, logprobs = oracle.backward(each)
            assert passed.result().loss == pytest.approx(loss, rel=1e-5)
            torch.testing.assert_close(joined(passed.result()), logprobs, atol=1e-4, rtol=0)
            assert stepped.result().grad_norm == pytest.approx(oracle.step(ADAM), rel=1e-4)
    for adapter, oracle in zip(adapters, oracles, strict=True):
        assert_near(state(adapter), oracle.state(), 1e-4)
        assert adapter.info().step == 3
    assert "lm_head.lora_B" in oracles[2].weights


def test_train_steps_that_share_passes_each_follow_adamw(server, model):
    adapters = [
        Client(server.url, server.new_key().key).create_adapter(model, rank=4, init=init) for init in ("pissa", "lora")
    ]
    oracles = [ModelOracle(model, state(adapter), adapter.info().settings.scale) for adapter in adapters]
    adapters[0].forward_backward(batch(99))
    oracles[0].backward(batch(99))
    for step in range(3):
        data = [batch(10 * step + number, LONG if number == step else (9, 5)) for number in range(2)]
        futures = [a.train_step(each, **dict(ADAM), strict=True) for a, each in zip(adapters, data, strict=True)]
        for number, (oracle, each, future) in enumerate(zip(oracles, data, futures, strict=True)):
            (loss, logprobs), result = oracle.backward(each), future.result()
            assert result.loss == pytest.approx(loss, rel=1e-5)
            torch.testing.assert_close(joined(result), logprobs, atol=1e-4, rtol=0)
            assert result.grad_norm == pytest.approx(oracle.step(ADAM), rel=1e-4)
            assert (result.step, result.passes) == (step + 1, 2 if (step, number) == (0, 0) else 1)
    for adapter, oracle in zip(adapters, oracles, strict=True):
        assert_near(state(adapter), oracle.state(), 1e-4)
        assert [record.step for record in adapter.history()] == [1, 2, 3]


def test_shuffled_pairs_that_share_prompts_come_back_in_their_order(client, model):
    """Three prompts of 40 tokens in micro-batches of 64: three pieces, none of whose sequences were neighbours."""
    prompts, adapter = [each.tokens for each in batch(0, (40, 40, 40))], client.create_adapter(model, rank=2)
    texts = [[*prompts[n // 2 % 3], n, 2 * n, 3 * n] for n in range(12)]
    data = [Datum(tokens=text[:-1], targets=text[1:]) for text in texts]
    train(adapter, batch(1))
    oracle, original = ModelOracle(model, state(adapter), 1.0), AutoModelForCausalLM.from_pretrained(model)
    result = adapter.train_step(data, "dpo", **dict(ADAM)).result()
    logprobs = oracle.logprobs(data)
    chosen, rejected = (logprobs - scores(original, data)).view(6, 2, -1).sum(2).T
    (loss := -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).sum()).backward()
    torch.testing.assert_close(joined(result), logprobs, atol=1e-4, rtol=0)
    assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), oracle.step(ADAM)), rel=1e-4)
    assert adapter.history()[-1].loss == pytest.approx(result.loss / 6)


def test_exports_are_the_trained_model_and_the_reference_is_the_original(client, model, tmp_path):
    adapter, data = client.create_adapter(model, rank=4, init="pissa"), batch(0)
    train(adapter, data)
    merging = adapter.save(format="merged")
    trained, original = joined(adapter.forward(data).result()), AutoModelForCausalLM.from_pretrained(model)
    reference = joined(adapter.forward(data, reference=True).result())
    torch.testing.assert_close(reference, scores(original, data), atol=1e-4, rtol=0)
    assert (trained - reference).abs().mean() > 0.01

    exported = PeftModel.from_pretrained(original, adapter.export(tmp_path / "lora"))
    merged = AutoModelForCausalLM.from_pretrained(client.download_checkpoint(merging.result(), tmp_path / "merged"))
    imported = client.create_adapter(model, peft=adapter.save(format="peft").result())
    for other in (scores(exported, data), scores(merged, data), joined(imported.forward(data).result())):
        torch.testing.assert_close(other, trained, atol=1e-4, rtol=0)
    assert exported.peft_config["default"].r == imported.info().settings.rank == 8
    assert sorted(each.format for each in client.list_checkpoints(adapter)) == ["merged", "peft"]


def test_an_init_jobs_checkpoint_starts_at_the_base(server, finished_job, model):
    job, key = finished_job
    adapter = Client(server.url, key).create_adapter(model, job=job)
    assert (adapter.info().init, adapter.info().settings.rank, adapter.info().step) == ("pissa", 4, 0)
    assert adapter.forward(batch(0)).result() == adapter.forward(batch(0), reference=True).result()
    assert train(adapter, batch(0))[1].step == 1


def test_checkpoints_resume_exactly_and_outlive_their_adapter(client, model):
    adapter = client.create_adapter(model, rank=4, init="pissa", name="<b>mine</b>", metadata={"run": "7"})
    train(adapter, batch(0))
    adapter.forward_backward(batch(1))
    whole, weights = adapter.save("one/../1", metadata={"a": "b"}), adapter.save(optimizer=False)
    train(adapter, batch(2))
    expected = state(adapter)

    twin = client.create_adapter(model, checkpoint=whole.result())
    assert adapter.load(whole.result()).result().step == 1
    for each in (twin, adapter):
        train(each, batch(2))
        assert_identical(state(each), expected)
    for fresh in ({"checkpoint": weights.result()}, {"checkpoint": whole.result(), "optimizer": False}):
        assert client.create_adapter(model, **fresh).optim_step(1.0).result().step == 0
    with pytest.raises(ArtifactError, match="without optimizer state"):
        adapter.load(weights.result(), optimizer=True).result()
    with pytest.raises(ArtifactError, match="differ from this adapter"):
        adapter.load(client.create_adapter(model, rank=4).save().result()).result()
    assert_identical(state(adapter), expected)

    with pytest.raises(ConflictError, match="has the name"):
        adapter.save("one/../1").result()
    with pytest.raises(ConflictError, match="already has the name"):
        client.create_adapter(model, rank=1, name="<b>mine</b>")
    assert [(each.id, each.metadata) for each in client.list_adapters(name="<b>mine</b>")] == [
        (adapter.id, {"run": "7"})
    ]
    replacing = adapter.save("one/../1", overwrite=True)
    assert adapter.delete().status == "deleted"
    assert client.list_checkpoints(adapter, name="one/../1") == [replacing.result()]
    client.delete_checkpoint(replacing.result())
    assert not Path(replacing.result().location).exists()
    for gone in (adapter.info, lambda: adapter.forward(batch(0)), lambda: twin.load(replacing.result())):
        with pytest.raises(NotFoundError):
            gone()


def test_every_request_sent_twice_and_unordered_gives_the_sequential_result(server, tenant, client, model):
    sequential, shuffled = (client.create_adapter(model, rank=4) for _ in range(2))
    calls = []
    for step in range(3):
        train(sequential, batch(step))
        calls += [
            ("forward-backward", {"data": [datum.model_dump() for datum in batch(step)]}),
            ("optim-step", dict(ADAM)),
        ]

    def send(seq, route, body):
        return server.request("POST", f"/v1/adapters/{shuffled.id}/{route}?seq={seq}", tenant.key, json=body)

    order = random.Random(0).sample(2 * list(range(6)), 12)
    answers = {(place, send(place + 1, *calls[place]).json()["id"]) for place in order}
    assert len(answers) == 6
    assert_identical(state(shuffled), state(sequential))
    assert send(2, "optim-step", {"learning_rate": 1.0}).status_code == 409

    after_gap = send(20, "optim-step", dict(ADAM)).json()
    assert server.request("GET", f"/v1/futures/{after_gap['id']}?wait=30", tenant.key).json()["result"]["step"] == 3
    assert "too late" in send(19, *calls[0]).json()["error"]["message"]


def test_a_bad_request_fails_alone(client, model):
    adapter, twin = (client.create_adapter(model, rank=4) for _ in range(2))
    refused = {
        "vocabulary": Datum(tokens=[131], targets=[0]),
        "at most 256": Datum(tokens=[0] * 257, targets=[0] * 257),
    }
    for named, datum in refused.items():
        with pytest.raises(InvalidRequestError, match=named):
            adapter.forward_backward([datum])
    overflowing = adapter.forward_backward([*batch(0, LONG), Datum(tokens=[1], targets=[2], weights=[1e300])])
    for each in (adapter, twin):
        train(each, batch(1))
    with pytest.raises(InvalidRequestError, match="not finite"):
        overflowing.result()
    assert_identical(state(adapter), state(twin))


@pytest.mark.parametrize(
    ("settings", "kind", "named"),
    [
        ({"rank": 99}, InvalidRequestError, "Rank 99 is too large"),
        ({"rank": 2, "targets": ["nope"]}, InvalidRequestError, "no projection named 'nope'"),
        ({"rank": 2, "expert_sharing": "outer"}, InvalidRequestError, "no expert is targeted"),
        ({"rank": 2, "dropout": 0.1}, InvalidRequestError, "dropout is not a known setting"),
        ({"rank": 2, "checkpoint": "checkpoint-0123456789abcdef"}, InvalidRequestError, "rank cannot be set"),
        ({"checkpoint": "checkpoint-0123456789abcdef"}, NotFoundError, "no checkpoint"),
        ({}, InvalidRequestError, "give a rank"),
    ],
)
def test_a_refused_adapter_leaves_nothing(client, model, settings, kind, named):
    with pytest.raises(kind, match=named):
        client.create_adapter(model, name="kept free", **settings)
    assert client.list_adapters() == []
    with pytest.raises(NotFoundError, match=r"No pool serves 'other'.*chat"):
        client.create_adapter("other", rank=2)


def test_calls_gathered_on_the_async_client_run_in_their_order(server, tenant, client, model):
    async def gathered():
        async with AsyncClient(server.url, tenant.key) as awaited:
            adapter = await awaited.create_adapter(model, rank=4)
            pairs = [
                (adapter.forward_backward(batch(step, LONG)), adapter.optim_step(**dict(ADAM))) for step in range(4)
            ]
            futures = await asyncio.gather(*(call for pair in pairs for call in pair))
            return await asyncio.gather(*(future.result() for future in futures))

    blocking = client.create_adapter(model, rank=4)
    assert asyncio.run(gathered()) == [result for step in range(4) for result in train(blocking, batch(step, LONG))]


def test_a_sampler_keeps_its_weights_while_training_goes_on(client, model):
    adapter, prompt = client.create_adapter(model, rank=4, init="pissa"), [5, 6, 7]
    train(adapter, batch(0))
    sampler, saved = adapter.sampler(), adapter.save().result()
    settings = {"num_samples": 3, "max_tokens": 12, "seed": 1, "ignore_eos": True}
    drawn = sampler.sample(prompt, **settings).result()
    data = [Datum(tokens=[*prompt, *each.tokens[:-1]], targets=[*prompt[1:], *each.tokens]) for each in drawn.samples]
    for sample, scored in zip(drawn.samples, adapter.forward(data).result().logprobs, strict=True):
        assert sample.logprobs == pytest.approx(scored[2:], abs=1e-4)
    train(adapter, batch(1))
    assert (
        sampler.sample(prompt, **settings).result()
        == client.sampler(model, saved).sample(prompt, **settings).result()
        == drawn
    )
    assert adapter.sampler().sample(prompt, **settings).result() != drawn

    [greedy] = client.sampler(model).sample(prompt, temperature=0, max_tokens=8).result().samples
    expected = AutoModelForCausalLM.from_pretrained(model).generate(torch.tensor([prompt]), max_new_tokens=8)
    assert prompt + greedy.tokens == expected[0].tolist()
    sampler.close()
    with pytest.raises(NotFoundError):
        sampler.sample(prompt)


def test_a_small_tenant_passes_a_flood_of_training_and_sampling(server, client, model):
    flooder = Client(server.url, server.new_key().key)
    big, small = flooder.create_adapter(model, rank=2), client.create_adapter(model, rank=2)
    flood = [
        big.forward_backward(batch(0, (60,) * 150)),
        flooder.sampler(model).sample([1], num_samples=2, max_tokens=250, ignore_eos=True),
    ]
    train(small, batch(0))
    assert client.sampler(model).sample([1], max_tokens=2).result().samples
    assert not any(future.done() for future in flood)
    assert len(flood[0].result().logprobs) == 150 and len(flood[1].result().samples[0].tokens) == 250


def test_a_repeat_gets_its_first_answer_after_its_checkpoint_is_gone(server, tenant, client, model):
    adapter = client.create_adapter(model, rank=2)
    saved = adapter.save().result()

    def send():
        calls = {"/v1/adapters": {"model": str(model)}, f"/v1/adapters/{adapter.id}/load": {}}
        answers = [
            server.request("POST", path, tenant.key, {"Idempotency-Key": path}, json=body | {"checkpoint": saved.id})
            for path, body in calls.items()
        ]
        return [answer.json()["id"] for answer in answers]

    first = send()
    assert [server.request("GET", f"/v1/futures/{id}?wait=30").json()["status"] for id in first] == ["succeeded"] * 2
    client.delete_checkpoint(saved)
    assert send() == first


def test_a_batch_of_bad_tokens_is_refused_at_its_first(server, tenant, client, model):
    path, datum = f"/v1/adapters/{client.create_adapter(model, rank=2).id}/forward", {"targets": [-100] * 99}
    answer = server.request("POST", path, tenant.key, json={"data": [datum | {"tokens": [1] * 99}] * 99})
    assert answer.json()["error"]["message"] == "data.0.targets.0: Input should be greater than or equal to 0."


def test_the_commands(server, tenant, client, model, tmp_path):
    def run(*arguments):
        done = pissa(*arguments, PISSA_SERVER=server.url, PISSA_API_KEY=tenant.key)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    (file := tmp_path / "batch.json").write_text(json.dumps({"data": [d.model_dump() for d in batch(0)]}), "utf-8-sig")
    made = run("adapters", "create", model, "-r", 4, "--init", "PiSSA", "--targets", "q_proj", "v_proj", "--name", "n")
    passed, stepped = train(client.create_adapter(model, rank=4, init="pissa", targets=["q_proj", "v_proj"]), batch(0))
    assert json.loads(run("adapters", "forward-backward", made, file)) == dict(passed)
    saved = run("adapters", "save", made)
    flags = [word for name, value in ADAM for word in (f"--{name.replace('_', '-')}", value)]
    assert json.loads(run("adapters", "optim-step", made, *flags)) == dict(stepped)
    assert run("adapters", "load", made, "--checkpoint", saved).endswith("at step 0.")
    eventually(lambda: client.adapter(made).info().tier == "device")
    assert run("adapters", "list").splitlines()[2].split()[:6] == [made, "ready", "pissa", "4", "0", "device"]
    assert [each["id"] for each in json.loads(run("checkpoints", "list", "--json"))] == [saved]
    assert "chat" in run("pools", "list")
