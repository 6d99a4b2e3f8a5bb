"""Training through the unmodified SDK, against PEFT and torch's AdamW."""

import pytest
import tinker
import torch

from tests.service.tinker.user import (
    ADAM,
    Oracle,
    assert_close,
    assert_same_model,
    base_model,
    batch,
    column,
    logprobs_in,
    logprobs_under,
    pissa_oracle,
    train_both,
)
from tests.service.tinker.wire import datum, pass_body

ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}


def test_lora_trains_as_peft_does_with_alpha_32_and_the_head(user, tmp_path):
    trainer = user.trainer()
    model = user.exported(trainer, tmp_path / "start")
    assert model.base_model.model.lm_head.scaling["default"] == 32 / 4
    assert_same_model(trainer, base_model())
    train_both(trainer, Oracle(model), 0, 1, 2)


def test_pissa_trains_and_exports_as_peft_does(user, tmp_path):
    trainer, oracle = user.pissa_trainer(), pissa_oracle()
    train_both(trainer, oracle, 0, 1, 2)
    assert_same_model(trainer, user.exported(trainer, tmp_path / "end"))


def test_metadata_and_flags_shape_the_adapter(user):
    for settings, init, alpha, targets in (
        ({"user_metadata": {"init": "PiSSA"}}, "pissa", 4, ATTENTION | MLP | {"lm_head"}),
        ({"user_metadata": {"init": "orthonormal"}, "train_mlp": False}, "orthonormal", 32, ATTENTION | {"lm_head"}),
        ({"train_mlp": False, "train_unembed": False}, "lora", 32, ATTENTION),
        ({"suffix": ":peft:pissa", "train_attn": False}, "pissa", 4, MLP | {"lm_head"}),
        ({"suffix": ":peft:pissa", "train_attn": False, "train_mlp": False}, "pissa", 4, {"lm_head"}),
    ):
        trainer = user.trainer(**settings)
        adapter = user.adapter(trainer)
        assert (adapter.init, adapter.settings.alpha, set(adapter.settings.targets)) == (init, alpha, targets)
        assert trainer.get_info().model_data.model_name == user.model + ":peft:pissa" * (init == "pissa")
        assert_same_model(trainer, base_model())
    with tinker.ServiceClient({"init": "pissa"}, base_url=user.server.url, api_key=user.key) as service:
        for metadata, init in ((None, "pissa"), ({"init": "lora"}, "lora")):
            trainer = service.create_lora_training_client(user.model, 2, user_metadata=metadata).result()
            assert user.adapter(trainer).init == init


def test_a_seed_repeats_a_run_and_none_does_not(user):
    norms = []
    for seed in (5, 5, None, None):
        trainer = user.trainer(seed=seed)
        trainer.forward_backward(batch(0), "cross_entropy")
        norms.append(trainer.optim_step(ADAM).result().metrics["grad_norm"])
    assert norms[0] == norms[1]
    assert len(set(norms)) == 3


def test_rl_losses_and_a_custom_loss_have_the_textbooks_gradients(user):
    trainer, oracle, data = user.pissa_trainer(), pissa_oracle(), batch(3, [20])
    tokens, targets = data[0].model_input.to_ints(), column(data, "target_tokens")
    sampled = logprobs_under(oracle.model, data).detach() + torch.linspace(-0.5, 0.5, 20)
    gain = torch.arange(20.0).cos()
    rollout = [datum(tokens, target_tokens=targets, logprobs=sampled, advantages=gain)]
    clip = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}
    for name, config, formula in (
        ("importance_sampling", None, lambda p, r: -r * gain),
        ("ppo", clip, lambda p, r: -torch.minimum(r * gain, r.clamp(0.9, 1.1) * gain)),
        ("cispo", clip, lambda p, r: -r.clamp(0.9, 1.1).detach() * p * gain),
        ("dro", {"beta": 0.3}, lambda p, r: 0.15 * (p - sampled) ** 2 - p * gain),
    ):
        passed, stepped = trainer.forward_backward(rollout, name, config), trainer.optim_step(ADAM)
        logprobs = logprobs_under(oracle.model, data)
        loss = formula(logprobs, (logprobs - sampled).exp()).sum()
        assert_close(passed.result().metrics["loss:sum"], loss)
        assert_close(stepped.result().metrics["grad_norm"], oracle.step(loss))
    mask = (torch.arange(20) >= 8).float()
    masked = [datum(tokens, target_tokens=targets, logprobs=sampled, advantages=gain * mask, sequence_ratio_mask=mask)]
    passed, stepped = trainer.forward_backward(masked, "gspo", clip), trainer.optim_step(ADAM)
    logprobs = logprobs_under(oracle.model, data)[8:]
    ratio = (logprobs - sampled[8:]).mean().exp().detach() * (logprobs - logprobs.detach()).exp()
    loss = -torch.minimum(ratio * gain[8:], ratio.clamp(0.9, 1.1) * gain[8:]).sum()
    assert_close(passed.result().metrics["loss:sum"], loss)
    assert_close(stepped.result().metrics["grad_norm"], oracle.step(loss))
    trainer.forward_backward_custom(data, lambda _, logprobs: (logprobs[0].var(), {})).result()
    trainer.optim_step(ADAM)
    oracle.step(logprobs_under(oracle.model, data).var())
    assert_same_model(trainer, oracle.model)


@pytest.mark.parametrize("first_chunk_last", [False, True])
def test_a_call_in_chunks_is_one_batch(user, first_chunk_last):
    holder = user.service.holder
    changes = {"fwdbwd_max_chunk_len": 2, "parallel_fwdbwd_chunks": first_chunk_last}
    holder._client_config = holder._client_config.model_copy(update=changes)
    trainer, oracle, data = user.pissa_trainer(), pissa_oracle(), batch(4, range(2, 9))
    passed, _ = trainer.forward_backward(data, "cross_entropy"), trainer.optim_step(ADAM)
    assert_close(logprobs_in(passed.result()), logprobs_under(oracle.model, data))
    oracle.step(oracle.cross_entropy(data))
    assert_same_model(trainer, oracle.model)


def test_requests_run_in_their_own_order_and_once(user):
    run, oracle, data = user.pissa_trainer().model_id, pissa_oracle(), batch(5)
    step = {"json": {"model_id": run, "seq_id": 2, "adam_params": ADAM.model_dump()}}
    passed = {"content": pass_body(data, model_id=run, seq_id=1)}
    sent = [("/optim_step", step), ("/forward_backward", passed)] * 2
    ids = [user.request("POST", route, **body).json()["request_id"] for route, body in sent]
    assert ids[:2] == ids[2:]
    result = user.request("POST", "/retrieve_future", json={"request_id": ids[0]}).json()
    assert_close(result["metrics"]["grad_norm"], oracle.step(oracle.cross_entropy(data)))
    other = user.request("POST", "/forward_backward", content=pass_body(batch(6), model_id=run, seq_id=1))
    assert (other.status_code, "another request" in other.text) == (422, True)


def test_adams_default_eps_is_tinkers(user):
    """With gradients near 1e-10, the native default of 1e-8 would shrink the step a hundredfold."""
    losses, (each,) = [], batch(0, [9])
    for scale in (1, 1e-9):
        trainer, inputs = user.pissa_trainer(), {name: column([each], name) for name in each.loss_fn_inputs}
        faint = datum(each.model_input.to_ints(), **inputs | {"weights": inputs["weights"] * scale})
        trainer.forward_backward([faint], "cross_entropy")
        trainer.optim_step(tinker.AdamParams(learning_rate=1e-3, eps=1e-3 if scale == 1 else 1e-12))
        losses.append(torch.tensor(trainer.forward([each], "cross_entropy").result().metrics["loss:sum"]))
    assert_close(*losses)


def test_refusals_name_their_cause_and_leave_no_gap(user):
    """The pool `chat` would wait 30 seconds at a gap."""
    trainer = user.service.create_lora_training_client("chat", 2).result()
    refused = {
        "stable_reinforce": trainer.forward_backward(batch(0, [1] * 1100), "stable_reinforce"),
        "vocabulary ends": trainer.forward([datum([1], target_tokens=[999])], "cross_entropy"),
        "learning_rate": trainer.optim_step(tinker.AdamParams(learning_rate=-1)),
        "only optimizer is AdamW": trainer.optim_step(tinker.types.DimuonParams(learning_rate=1)),
        "path": trainer.save_state("a/b"),
        "reserved": trainer.save_state("a", user_metadata={"tinker.run": "x"}),
        "age1": trainer.save_weights_external("a", age_encryption_recipients=["nonsense"]),
    }
    for words, future in refused.items():
        with pytest.raises(tinker.UnprocessableEntityError, match=words):
            future.result()
    assert trainer.forward(batch(0), "cross_entropy").result(20).metrics["loss:sum"] > 0
    assert user.adapter(trainer).next_seq == 10


def test_a_model_that_cannot_be_made_is_refused_by_name(user):
    for words, settings in {
        "No pool serves": {"suffix": ":peft:dora"},
        "'dora' in user_metadata": {"user_metadata": {"init": "dora"}},
        "contradicts": {"suffix": ":peft:pissa", "user_metadata": {"init": "lora"}},
        "contradicts the init orthonormal": {"suffix": ":peft:pissa", "user_metadata": {"init": "orthonormal"}},
        "expert_sharing 'all'": {"user_metadata": {"expert_sharing": "all"}},
        "no expert is targeted": {"user_metadata": {"expert_sharing": "outer"}},
        "dimuon": {"optimizer": tinker.types.DimuonOptimizerConfig()},
        "Rank 500 is too large": {"rank": 500},
    }.items():
        with pytest.raises(tinker.TinkerError, match=words):
            user.trainer(**settings)
    assert user.rest.list_training_runs().result().training_runs == []
