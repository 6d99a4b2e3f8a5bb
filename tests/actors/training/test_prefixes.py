"""Sequences that begin alike are computed once, and losses over whole sequences: against transformers, one by one."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pissa_serve.actors.kernels.cpu import packed_attention
from pissa_serve.actors.training.bundles import bundle
from pissa_serve.actors.training.orders import check_data
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.training import Datum, Loss
from tests.actors.training.oracle import ModelOracle, joined
from tests.actors.training.other_models import open_pool, other_model
from tests.actors.training.pool import assert_near, batch, from_first_rank, run_pool, run_pools, spec, succeeded, work
from tests.actors.training.test_operation_counts import work_within
from tests.ranks import run_ranks
from tests.second_device import card, run_on_second_device
from tests.tiny_models import tiny_model

PROMPT, OTHER = list(range(40, 52)), list(range(70, 79))
TEXTS = [
    [*PROMPT, 1, 2, 3, 4],
    [*OTHER, 5, 6],
    [*PROMPT, 7, 8, 9],
    [*PROMPT, 1, 2, 10, 11, 12],  # a branch of a branch
    [*PROMPT[:8], 99],  # it ends within the others, with a target of its own
    [*PROMPT, 7, 8, 9],  # twice
    [*OTHER, 5, 13, 14],
    [3, 1, 4, 1, 5],
]
TREE_ROWS, DISTINCT_ROWS = (15 + 2 + 2) + 11 + 4, sum(len(text) - 1 for text in TEXTS) - 14
LOSSES = {
    "cross_entropy": Loss(),
    "ppo": Loss(name="ppo"),
    "gspo": Loss(name="gspo", clip_low=0.7, clip_high=1.3),
    "dpo": Loss(name="dpo", beta=0.5),
    "dpo with a reference": Loss(name="dpo"),
}


def data_for(name):
    """Every token has inputs of its own, shared or not. A placeholder stands where there is no weight."""
    generator, data = torch.Generator().manual_seed(0), []
    for text in TEXTS:
        weights, noise, advantages = torch.randn(3, len(text) - 1, generator=generator)
        inputs = {"weights": weights.clamp(min=-0.3) + 0.3}
        inputs["logprobs"] = (noise - 5.2).where(inputs["weights"] != 0, -1e30)
        inputs["advantages"] = advantages
        kept = {"cross_entropy": 1, "dpo": 1, "dpo with a reference": 2}.get(name, 3)
        data.append(Datum(tokens=text[:-1], targets=text[1:], **dict(list(inputs.items())[:kept])))
    return data


def textbook_loss(name, scores, originals):
    """Sequence by sequence."""
    total, margins = 0, []
    for datum, p, original in zip(data_for(name), scores, originals, strict=True):
        w = torch.tensor(datum.weights)
        p, original, kept = p[w != 0], original[w != 0], w != 0
        w, q = w[kept], torch.tensor(datum.logprobs)[kept] if datum.logprobs else original
        if name == "cross_entropy":
            total -= w @ p
        elif name.startswith("dpo"):
            margins.append(w @ (p - q))
        else:
            ratio = (p - q).exp() if name == "ppo" else (p - q).mean().exp().detach() * (p - p.detach()).exp()
            low, high, a = *LOSSES[name].settings.values(), torch.tensor(datum.advantages)[kept]
            total -= w @ torch.minimum(ratio * a, ratio.clamp(low, high) * a)
    for chosen, rejected in zip(margins[::2], margins[1::2], strict=True):
        total -= F.logsigmoid(LOSSES[name].settings["beta"] * (chosen - rejected))
    return total


def every_loss(pool):
    """All in one pass, whose chunks of logits and bands of attention end inside the trees."""
    targets = tuple(dict.fromkeys(p.target for p in pool.stage.architecture.projections))
    for name in LOSSES:
        pool.create(name, spec(rank=2, targets=targets))
        pool.train(name, batch(0, (6,)))
    with (
        mock.patch("pissa_serve.actors.models.head.chunk_rows", return_value=13),
        mock.patch.object(packed_attention, "WINDOW_QUERIES", 7),
    ):
        results = pool.run([work(name, data_for(name), loss) for name, loss in LOSSES.items()], True)
        with mock.patch.object(pool.stage, "forward", wraps=pool.stage.forward) as forward:
            pool.forward("ppo", data_for("cross_entropy"))
    rows = sum(len(call.args[0].tokens) for call in forward.call_args_list)
    return dict(zip(LOSSES, from_first_rank(results), strict=True)), {name: pool.state(name) for name in LOSSES}, rows


def check(model, results, states):
    lengths = [len(text) - 1 for text in TEXTS]
    with torch.no_grad():
        originals = ModelOracle(model, states["dpo"], scale=0).logprobs(data_for("dpo")).split(lengths)
    for name, result in results.items():
        oracle = ModelOracle(model, states[name], 1.0)
        scores = oracle.logprobs(data_for(name))
        (loss := textbook_loss(name, scores.split(lengths), originals)).backward()
        torch.testing.assert_close(joined(succeeded(result)), scores, rtol=0, atol=1e-5)
        assert result.loss == pytest.approx(loss.item(), rel=1e-5), name
        gradients = {f"{key}.grad": weight.grad for key, weight in oracle.weights.items()}
        assert_near({key: states[name][key] for key in gradients}, gradients)


def test_windows_sinks_and_latents_share_prefixes_and_a_hybrid_only_whole_sequences(tmp_path):
    families = {"mistral": TREE_ROWS, "gpt_oss": TREE_ROWS, "deepseek_v3": TREE_ROWS, "qwen3_5_text": DISTINCT_ROWS}
    seen = run_pools(list(map(tiny_model, families)), tmp_path, every_loss)
    for (family, expected), (results, states, rows) in zip(families.items(), seen, strict=True):
        check(tiny_model(family), results, states)
        assert rows == expected, family


@pytest.mark.layouts
@pytest.mark.parametrize("layout", [{"tp": 2, "pp": 2}, {"ep": 2, "ranks": 2}], ids=str)
def test_on_layouts_and_in_micro_batches_too_small_for_a_tree(layout, tmp_path):
    model = tiny_model("qwen3_moe")
    results, states, _ = run_pool(model, tmp_path, every_loss, layout=layout, micro_batch_tokens=18, recompute=True)
    check(model, results, states)


def through_transformers(folder, scratch):
    return every_loss(open_pool(folder, scratch))


def test_through_transformers_equal_sequences_share(tmp_path):
    [(results, states, rows)] = run_ranks(1, through_transformers, other_model("gpt_neox"), tmp_path)
    check(other_model("gpt_neox"), results, states)
    assert rows == DISTINCT_ROWS


def on_a_card(pool):
    from pissa_serve.actors.training import passes

    card.runs_kernels = False
    for name in ("ppo", "gspo"):
        pool.create(name, spec(rank=2))
        with work_within(passes, "run_forward_backward") as counted:
            pool.backward(name, data_for(name), LOSSES[name])
        assert counted[0].operations["segment_reduce"] and not counted[0].reads and not counted[0].to_device


def test_the_host_does_not_wait_for_a_card_within_the_pass(tmp_path):
    run_pool(tiny_model("qwen3", num_hidden_layers=1), tmp_path, on_a_card, run=run_on_second_device)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=2, max_size=14),
    st.sampled_from(["cross_entropy", "dpo"]),
    st.integers(1, 30),
    st.booleans(),
)
def test_bundles_hold_each_sequence_once_and_share_only_what_is_equal(texts, name, budget, branching):
    texts, loss = texts[len(texts) % 2 :], Loss(name=name)
    bundles = bundle(Columns.of(Datum(tokens=text, targets=text) for text in texts), loss, budget, branching)
    assert sorted(n for each in bundles for n in each.sequences) == list(range(len(texts)))
    for each in bundles:
        own = [texts[n] for n in each.sequences]
        assert each.shared[0] == 0 and each.rows == sum(map(len, own)) - sum(each.shared)
        assert len(own) == loss.together or each.rows <= max(budget, max(map(len, own)) + budget // 8)
        for (before, text), count in zip(itertools.pairwise(own), each.shared[1:], strict=True):
            assert len(before) >= count and before[:count] == text[:count]
            assert branching or not count or before == text
        if name == "dpo":
            assert [n + 1 for n in each.sequences[::2] if n % 2 == 0] == each.sequences[1::2]


def test_a_prompt_that_fills_the_budget_is_still_shared_and_a_bundles_tokens_are_bounded():
    texts = np.concatenate((np.zeros((16, 2048), int), np.arange(1, 17).repeat(16).reshape(16, 16)), 1)
    assert [each.rows for each in bundle(Columns.from_arrays(texts, texts), Loss(), 2048, True)] == [2048 + 256]
    same = np.zeros((1100, 1024), int)
    bundles = bundle(Columns.from_arrays(same, same), Loss(), 2048, True)
    assert [(each.tokens, each.load(2048)) for each in bundles] == [(2**20, 2048), (76 * 1024, 1024)]


def test_shuffled_answers_find_their_prompt_and_a_short_common_start_is_not_shared():
    texts = [[0, prompt] + [7] * 30 + [answer] * 8 for answer in range(4) for prompt in (1, 2)]
    bundles = bundle(Columns.of(Datum(tokens=text, targets=text) for text in texts), Loss(), 2048, True)
    assert [(each.sequences, each.rows) for each in bundles] == [([0, 2, 4, 6], 64), ([1, 3, 5, 7], 64)]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("gspo", [Datum(tokens=[1], targets=[2], logprobs=[0], advantages=[1])], "gspo needs weights"),
        ("dpo", data_for("ppo"), "dpo does not use advantages"),
        ("dpo", data_for("dpo")[:3], "takes pairs.*there are 3"),
    ],
)
def test_inputs_that_do_not_suit_the_loss_are_refused(name, data, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        check_data(data, Loss(name=name), 131, 256)
