"""How much the host has to do for a card: operations launched, and reads that wait for the card.

The models have Qwen3-30B-A3B's kind of layer, at tiny widths. The kernels are launched but their bodies are skipped.
"""

import contextlib
import functools
from unittest import mock

import pytest

from pissa_serve.actors.adapters.flat_layout import FlatLayout
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.training.calls import BeginSave
from pissa_serve.actors.training.orders import PassWork
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.sampling import SampleRequest
from tests.actors.training.pool import CROSS_ENTROPY, batch, run_pool, run_pools, spec, succeeded
from tests.second_device import card, count_work, run_on_second_device
from tests.tiny_models import FAMILIES, tiny_model

NARROW = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
ON_A_CARD = {"run": run_on_second_device, "dtype": "bfloat16", "cache_tokens": 2**14}
TOKENS = 256


def counted(pool, adapters):
    """Mixed ranks, and sequences of many lengths."""
    card.runs_kernels = False
    names, counts = [str(number) for number in range(adapters)], {}
    # No value matters here, and the host's own work on thousands of projections is slow under the count.
    with mock.patch.object(pool.pissa, "prepare"), mock.patch.object(FlatLayout, "factors", return_value=()):
        for number, name in enumerate(names):
            with count_work() as counts["create"]:
                pool.create(name, spec("pissa", rank=1 + number % 4, alpha=2))
            pool.freeze(name, f"frozen {name}")
    share = TOKENS // adapters
    works = [
        PassWork(name, Columns.of(batch(0, (1 + n % 7, share - 1 - n % 7))), CROSS_ENTROPY)
        for n, name in enumerate(names)
    ]
    for kind in ("first pass", "second pass"):
        with count_work() as counts[kind]:
            results = pool.run(works, True)
        assert all(map(succeeded, results))
    with count_work() as counts["save"], mock.patch.object(pool.trainer._transfers, "begin"):
        pool.ask(BeginSave(names[0], str(pool.scratch / "saved"), True))
    with count_work() as counts["step"]:
        pool.optimize(names[0])
    with count_work() as counts["swap"]:
        pool.evict(names[0])
        pool.store.resident(names[0])
    request = SampleRequest(prompt=[1] * 10, num_samples=adapters, max_tokens=50, top_p=0.9, ignore_eos=True)
    pool.sample([SampleWork(name, f"frozen {name}", request, 0) for name in names], 1)
    with count_work() as counts["token"]:
        assert not pool.sample([], 1)
    return counts


def count(scratch, layers, experts, adapters, **layout):
    moe = {"num_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": 8} if experts else {}
    model = tiny_model("qwen3_moe" if experts else "qwen3", fused=True, num_hidden_layers=layers, **NARROW, **moe)
    return run_pool(model, scratch, counted, adapters, **ON_A_CARD, layout=layout)


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    return functools.cache(lambda *shape, **layout: count(tmp_path_factory.mktemp("counts"), *shape, **layout))


def per_layer(counts, work, what, *shape, **layout):
    one, two = (getattr(counts(layers, *shape, **layout)[work], what).total() for layers in (1, 2))
    return two - one


@pytest.mark.parametrize("work", ["first pass", "token"])
def test_a_layers_operations_do_not_grow_with_experts_adapters_or_samples(counts, work):
    assert per_layer(counts, work, "operations", 128, 16) == per_layer(counts, work, "operations", 8, 1) > 0


def test_sixteen_adapters_on_128_experts_take_at_most_half_as_much_again_as_one_on_8(counts):
    """At 48 layers, from the counts at one and two."""
    many, few = (
        counts(1, *shape)["first pass"].operations.total() + 47 * per_layer(counts, "first pass", "operations", *shape)
        for shape in ((128, 16), (8, 1))
    )
    assert many <= 1.5 * few


def test_48_layers_of_128_experts(counts):
    full = counts(48, 128, 2)
    assert full["first pass"].operations.total() < 25_000
    assert full["token"].operations.total() < 8_000
    assert "bmm" not in full["first pass"].operations  # a linear that torch has not folded into one product
    assert full["token"].reads.total() == 1
    for work in ("create", "save", "step", "swap"):
        assert sum(each.total() for each in (full[work].operations, full[work].to_host, full[work].to_device)) <= 40


@pytest.mark.parametrize("work", ["first pass", "token"])
@pytest.mark.parametrize(("experts", "layout", "reads"), [(0, {}, 0), (8, {}, 0), (8, {"ep": 2}, 1)], ids=str)
def test_the_host_reads_the_card_only_in_layers_whose_experts_are_on_other_ranks(counts, work, experts, layout, reads):
    assert per_layer(counts, work, "reads", experts, 1, **layout) == reads
    assert per_layer(counts, work, "to_device", experts, 1, **layout) == 0


def pass_and_token(pool):
    """With one adapter and one sample, and with eight of each on a longer sequence among short ones."""
    from pissa_serve.actors.training import passes

    card.runs_kernels = False
    names, counts = [f"{number}" for number in range(8)], {}
    with mock.patch.object(pool.pissa, "prepare"), mock.patch.object(FlatLayout, "factors", return_value=()):
        for name in names:
            pool.create(name, spec("pissa", rank=2))
            pool.freeze(name, f"frozen {name}")
    for users, lengths in ((names[:1], (70,)), (names, (200, 3))):
        works = [PassWork(name, Columns.of(batch(0, lengths)), CROSS_ENTROPY) for name in users]
        request = SampleRequest(prompt=[1] * 10, num_samples=len(users), max_tokens=3, ignore_eos=True)
        pool.sample([SampleWork(name, f"frozen {name}", request, 0) for name in users], 1)
        with work_within(pool.stage, "forward") as counts["token", len(users)]:
            pool.sample([], 1)
        with work_within(passes, "run_forward_backward") as counts["pass", len(users)]:
            assert all(map(succeeded, pool.run(works, True)))
    return counts, pool.stage.architecture.num_layers


@contextlib.contextmanager
def work_within(owner, name):
    """Gives a list with the work of each call of this function."""
    counted, function = [], getattr(owner, name)

    def call(*args):
        with count_work() as work:
            result = function(*args)
        counted.append(work)
        return result

    with mock.patch.object(owner, name, call):
        yield counted


@pytest.fixture(scope="module")
def counts_by_family(tmp_path_factory):
    hybrid = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    models = [
        tiny_model(name, **hybrid if "linear_key_head_dim" in config else {}) for name, config in FAMILIES.items()
    ]
    scratch = tmp_path_factory.mktemp("families")
    return dict(zip(FAMILIES, run_pools(models, scratch, pass_and_token, **ON_A_CARD), strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_layers_keep_to_the_budgets(family, counts_by_family):
    """A few layers, with the embedding and the head, take no more than their share of the budgets for 48."""
    counts, layers = counts_by_family[family]
    for kind, budget in (("pass", 25_000), ("token", 8_000)):
        [one], [eight] = (counts[kind, adapters] for adapters in (1, 8))
        assert 0 < one.operations.total() == eight.operations.total() < budget * layers / 48
        assert not eight.reads and not eight.to_device


def test_pissas_operands_are_made_once_a_step(counts):
    first, second = (counts(2, 8, 1)[work].operations["sub"] for work in ("first pass", "second pass"))
    assert first - second == 8  # A − A₀ and B − B₀ in each of four regions


def decoding_traces(pool):
    """A request ends and blocks are added between these steps, within one padded size."""
    card.runs_kernels = False
    pool.create("a", spec(), frozen=True)
    requests = [SampleRequest(prompt=[1] * n, num_samples=3, max_tokens=n, ignore_eos=True) for n in (7, 40)]
    pool.sample([SampleWork(str(number), "a", request, 0) for number, request in enumerate(requests)], 1)
    traces, ended = [], {}
    for _ in range(20):
        with count_work() as counts:
            ended |= pool.sample([], 1)
        traces.append(counts.trace)
    assert list(ended) == ["0"]
    return traces


def test_decoding_steps_launch_the_same_operations_on_the_same_shapes(tmp_path):
    model = tiny_model("qwen3_moe", **NARROW)
    first, *others = run_pool(model, tmp_path, decoding_traces, **ON_A_CARD)
    assert all(trace == first for trace in others)
    assert [name for name, _ in first].count("triton:_attend") == 2  # one for each layer
