"""Losses, requests in pieces, and requests that fail."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from pissa_serve.actors.models.packing import plan_micro_batches
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.training import AdamSettings, Datum, Loss
from tests.actors.training.oracle import ModelOracle
from tests.actors.training.pool import assert_identical, assert_near, batch, from_first_rank, run_pool, spec, work
from tests.tiny_models import tiny_model

# Each token's loss from its log-probability p, the sampler's q, the advantage a and the ratio r.
LOSSES = {
    Loss(name="importance_sampling"): lambda p, q, a, r: -r * a,
    Loss(name="ppo"): lambda p, q, a, r: torch.maximum(-r * a, -r.clamp(0.8, 1.2) * a),
    Loss(name="ppo", clip_low=0.5, clip_high=3): lambda p, q, a, r: torch.maximum(-r * a, -r.clamp(0.5, 3) * a),
    Loss(name="cispo", clip_high=1.1): lambda p, q, a, r: -r.clamp(0, 1.1).detach() * p * a,
    Loss(name="dro", beta=0.3): lambda p, q, a, r: -p * a + 0.15 * (p - q) ** 2,
}


def rollouts():
    generator = torch.Generator().manual_seed(0)

    def noise(datum):
        return torch.randn(len(datum.tokens), generator=generator)

    return [Datum(**dict(d) | {"logprobs": noise(d) - 5, "advantages": noise(d)}) for d in batch(0, (150, 200))]


def every_loss_in_one_pass(pool):
    for index in range(len(LOSSES)):
        pool.create(str(index), spec("pissa"))
    # Several chunks of logits, whose edges fall inside sequences.
    with mock.patch("pissa_serve.actors.models.chunks.CHUNK_LOGITS", 1):
        results = pool.run([work(str(index), rollouts(), loss) for index, loss in enumerate(LOSSES)], True)
    return results, [pool.state(str(index)) for index in range(len(LOSSES))]


def test_rl_losses_and_their_gradients(tmp_path):
    model, data = tiny_model("qwen3"), rollouts()
    q, a, w = (torch.tensor([x for d in data for x in getattr(d, n)]) for n in ("logprobs", "advantages", "weights"))
    results, states = run_pool(model, tmp_path, every_loss_in_one_pass, layout={"tp": 2})
    for formula, result, state in zip(LOSSES.values(), results, states, strict=True):
        oracle = ModelOracle(model, state, 1.0)
        p = oracle.logprobs(data)
        loss = (w * formula(p, q, a, (p - q).exp())).sum()
        loss.backward()
        assert result.loss == pytest.approx(loss.item(), rel=1e-4)
        gradients = {f"{name}.grad": weight.grad for name, weight in oracle.weights.items()}
        assert_near({name: state[name] for name in gradients}, gradients)


def bad_neighbours(pool):
    good, huge = batch(1), batch(2, weight=1e30)
    for name in ("good", "alone", "huge", "nan", "overflow", "overflow alone"):
        pool.create(name, spec("pissa"))
    pool.store.resident("nan").tensors["weight"].fill_(math.nan)
    for name in ("overflow", "overflow alone"):
        pool.backward(name, good)
    results = pool.passes(
        {
            "nan": good,
            "good": good,
            "overflow": [d.model_copy(update={"weights": [1e38] * len(d.tokens)}) for d in good],
        }
    )
    reasons = {"nan": "not finite", "overflow": "not finite"}
    for name, reason in reasons.items():
        assert isinstance(results[name], InvalidRequestError)
        assert reason in str(results[name])
    pool.backward("alone", good)
    assert_near(pool.state("good"), pool.state("alone"))
    assert_identical(pool.state("overflow"), pool.state("overflow alone"))  # its earlier gradient is intact

    before = pool.state("huge")
    pool.backward("huge", huge)  # finite, but its square is not
    with pytest.raises(InvalidRequestError, match="no step"):
        pool.optimize("huge")
    assert_identical(pool.state("huge"), before)


@pytest.mark.parametrize(("family", "layout"), [("llama", {"pp": 2}), ("qwen3_moe", {"tp": 2, "ep": 2})], ids=str)
def test_a_bad_request_fails_alone_in_a_shared_pass(family, layout, tmp_path):
    run_pool(tiny_model(family), tmp_path, bad_neighbours, layout=layout)


def overflowing_steps(pool):
    """The weights grow a hundred thousand million times with each step."""
    huge = AdamSettings(learning_rate=1e6, weight_decay=1e5, grad_clip_norm=1e-3)
    pool.create("a", spec("pissa"))
    pool.backward("a", batch(0))
    gradient, states = pool.store.resident("a").tensors["grad"].clone(), [pool.state("a")]
    for _ in range(3):
        pool.optimize("a", huge)
        pool.store.resident("a").tensors["grad"] = gradient.clone()  # a pass over such weights would overflow
        states.append(pool.state("a"))
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match="would make weights infinite"):
            pool.optimize("a", huge)
        assert_identical(pool.state("a"), states[-1])
        pool.evict("a")  # which forgets what was known of its size
    # Its bounds prove nothing now, but a step that is safe is still taken.
    assert pool.optimize("a", AdamSettings(learning_rate=1e-3, eps=1e-30)).step == 4
    return states


def test_a_step_that_would_overflow_fails_and_changes_nothing(tmp_path):
    states = run_pool(tiny_model("llama"), tmp_path, overflowing_steps, layout={"tp": 2})
    names = [name for name in states[0] if name.endswith(".weight")]
    weights = [states[0][name].clone().requires_grad_() for name in names]
    optimizer = torch.optim.AdamW(weights, 1e6, (0.9, 0.95), weight_decay=1e5)
    for state in [*states[1:], None]:
        for name, weight in zip(names, weights, strict=True):
            weight.grad = states[0][name.replace(".weight", ".grad")].clone()
        torch.nn.utils.clip_grad_norm_(weights, 1e-3)
        optimizer.step()
        assert all(weight.isfinite().all() for weight in weights) == (state is not None)
        for name, weight in zip(names, weights, strict=True) if state else ():
            assert_near({name: state[name].double()}, {name: weight.detach().double()})


def overflowing_train_step(pool):
    pool.create("a", spec(targets=["q_proj"]))
    weight = pool.store.resident("a").tensors["weight"]
    weight[weight != 0] = 1e27  # A alone: while B is zero, the pass stays finite
    pool.backward("a", batch(0, weight=1e-20))
    before = pool.state("a")
    [refusal] = pool.passes(
        {"a": batch(1, weight=1e-20)}, step=AdamSettings(learning_rate=1e6, weight_decay=1e6)
    ).values()
    assert "would make weights infinite" in str(refusal)
    assert_identical(pool.state("a"), before)


def test_a_train_step_that_would_overflow_leaves_the_earlier_gradient(tmp_path):
    run_pool(tiny_model("llama"), tmp_path, overflowing_train_step)


def in_pieces(pool):
    first, second = batch(1), batch(2)
    for name in ("pieces", "whole", "other"):
        pool.create(name, spec("pissa"))
    pool.backward("whole", first + second)
    pool.run([work("pieces", batch(3), Loss(), last=False)], True)  # a request that is given up
    pool.run([work("pieces", first, Loss(), last=False)], True)
    pool.evict("pieces")
    pool.train("other", first)
    [result] = from_first_rank(pool.run([work("pieces", second, Loss(), first=False)], True))
    assert result.loss == pool.forward("whole", second).loss
    assert_near(pool.state("pieces"), pool.state("whole"))


def test_a_request_in_pieces_adds_up(tmp_path):
    run_pool(tiny_model("llama"), tmp_path, in_pieces, layout={"ranks": 2})


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40)), min_size=1), st.integers(1, 4), st.integers(1, 64))
def test_micro_batches_hold_every_sequence_once_within_the_budget(sizes, replicas, budget):
    plans = plan_micro_batches(sizes, replicas, budget)
    assert len(plans) == replicas
    assert len({len(plan) for plan in plans}) == 1
    assert sorted(index for plan in plans for members in plan for index in members) == list(range(len(sizes)))
    for members in (members for plan in plans for members in plan):
        assert len(members) <= 1 or sum(sizes[index][1] for index in members) <= budget
        assert [sizes[index][0] for index in members] == sorted(sizes[index][0] for index in members)
    loads = [sum(sizes[index][1] for members in plan for index in members) for plan in plans]
    assert max(loads) - min(loads) <= max(size for _, size in sizes)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Loss(name="cross_entropy", beta=1), "no setting beta"),
        (lambda: Loss(name="ppo", clip_low=2), "above clip_high"),
        (lambda: Datum(tokens=[1, 2], targets=[1]), "2 tokens but 1 targets"),
        (lambda: Datum(tokens=[1], targets=[1], weights=[math.nan]), "finite"),
        (lambda: Datum(tokens=[-1], targets=[1]), "greater than or equal to 0"),
    ],
)
def test_inputs_that_could_not_be_honoured_are_refused(make, reason):
    with pytest.raises(ValidationError, match=reason):
        make()
