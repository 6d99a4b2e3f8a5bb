"""Steps within a pass, what a reply holds, and the checks at the door."""

import math
import sys
from array import array

import pytest
import torch.distributed as dist

from pissa_serve.actors.training.calls import BeginCreate, Delete, Describe, Freeze, News, Reply, RunPass, TakeSteps
from pissa_serve.actors.training.orders import check_columns
from pissa_serve.clients.errors import InvalidRequestError, NotFoundError
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.training import Datum, Loss, StepResult
from tests.actors.training.pool import ADAM, assert_identical, batch, run_pool, spec, work
from tests.tiny_models import tiny_model

CLIPPED = ADAM.model_copy(update={"grad_clip_norm": 0.5})


def steps_within_a_pass(pool):
    for name in ("joined", "apart"):
        pool.create(name, spec("pissa"))
        pool.backward(name, batch(0))
        pool.passes({name: batch(1)}, last=False)
    joined = pool.passes({"joined": batch(2)}, first=False, step=CLIPPED)["joined"]
    apart = pool.passes({"apart": batch(2)}, first=False)["apart"]
    assert (joined.loss, joined.logprobs, apart.step) == (apart.loss, apart.logprobs, None)
    assert joined.step == pool.optimize("apart", CLIPPED)
    assert_identical(pool.state("joined"), pool.state("apart"))

    stepped = pool.state("joined")
    pool.backward("joined", batch(3))
    pending = pool.state("joined")
    for weight, reason in ((1e30, "norm is not finite"), (1e38, "is not finite")):
        refused = pool.passes({"joined": batch(4, weight=weight)}, step=ADAM)["joined"]
        assert isinstance(refused, InvalidRequestError) and reason in str(refused)
        assert_identical(pool.state("joined"), pending)
    orphan = pool.passes({"joined": batch(4)}, first=False, step=ADAM)["joined"]
    assert "earlier piece" in str(orphan)
    assert pool.ask(TakeSteps([("joined", None)])) == [StepResult(grad_norm=0, step=1)]
    assert_identical(pool.state("joined"), stepped)


def replies(pool):
    assert pool.handle(Describe()) == Reply((pool.base, pool.budgets), News())
    assert pool.handle(BeginCreate("a", spec())) == Reply(None, News(created={"a": None}, moved={"a": "device"}))
    assert pool.handle(Freeze("a", "frozen")).news == News(moved={"frozen": "device"})
    assert isinstance(pool.handle(Delete("nobody")).result, NotFoundError)
    data = [Datum(tokens=[1, 2], targets=[2, 3], weights=[-1.5, 2]), Datum(tokens=[4], targets=[5])]
    works = [work("a", data), work("frozen", data, return_logprobs=False), work("nobody", data), work(None, data[1:])]
    full, bare, missing, base = pool.ask(RunPass(works, False, 2))
    assert (full.weight, base.weight, bare.logprobs) == (4.5, 1, b"")
    assert isinstance(missing, NotFoundError) and bare.loss == pytest.approx(full.loss)
    if dist.get_rank():
        assert full.logprobs == b""
    else:
        first, second, third = array("f", full.logprobs)
        assert full.loss == pytest.approx(1.5 * first - 2 * second - third)
    assert all("only be run forward" in str(each) for each in pool.ask(RunPass(works[1::2], True, 2)))


def python_lines(pool):
    """Of the product's own code, outside the kernels, whose CPU forms work block by block."""
    pool.create("counted", spec())

    def lines(length):
        call, count = RunPass([work("counted", batch(0, (length,) * 4), step=ADAM)], True, 4096), 0

        def trace(frame, event, _):
            nonlocal count
            count += event == "line"
            file = frame.f_code.co_filename
            return trace if "pissa_serve" in file and "kernels" not in file else None

        sys.settrace(trace)
        pool.ask(call)
        sys.settrace(None)
        return count

    _, few, many = lines(4), lines(4), lines(200)
    assert 0 < few == many


def all_calls(pool):
    steps_within_a_pass(pool)
    replies(pool)
    python_lines(pool)


@pytest.mark.parametrize("layout", [{}, {"ranks": 2}], ids=str)
def test_a_train_step_is_all_or_nothing_and_the_hosts_work_does_not_grow_with_tokens(layout, tmp_path):
    run_pool(tiny_model("llama"), tmp_path, all_calls, layout=layout)


def columns(**changed):
    """Sequences of one, two and three tokens."""
    values = {"offsets": [0, 1, 3, 6], "tokens": [1] * 6, "targets": [2] * 6} | changed
    codes = {"offsets": "i", "tokens": "i", "targets": "i"}
    return Columns(**{name: array(codes.get(name, "f"), each).tobytes() for name, each in values.items()})


@pytest.mark.parametrize(
    ("changed", "loss", "reason"),
    [
        ({"offsets": [0, 1, 6]}, "cross_entropy", "Datum 1 has 5 tokens. This pool takes at most 3."),
        ({"tokens": [1, 10, 11, 12, 1, 1]}, "cross_entropy", "Datum 1 has the token 11, but the vocabulary ends at 9."),
        ({"targets": [1, 1, 1, 10, 1, 1]}, "cross_entropy", "Datum 2 has the token 10"),
        ({"targets": [-100, 1, 1, 1, 1, 1]}, "cross_entropy", "Datum 0 has the token -100"),
        ({"weights": [1, 1, math.nan, 1, 1, 1]}, "cross_entropy", "Datum 1 has NaN in its weights"),
        ({"logprobs": [0] * 6}, "cross_entropy", "Datum 0: the loss cross_entropy does not use logprobs"),
        ({"logprobs": [0] * 6}, "ppo", "Datum 0: the loss ppo needs advantages"),
    ],
)
def test_bad_columns_are_refused_by_datum(changed, loss, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        check_columns(columns(**changed), Loss(name=loss), 10, 3)


def test_infinite_placeholders_pass_the_door():
    check_columns(columns(logprobs=[-math.inf] * 6, advantages=[0] * 6, tokens=[9] * 6), Loss(name="ppo"), 10, 3)
