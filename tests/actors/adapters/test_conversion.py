"""Converted adapters, beside the model that PEFT trained and PEFT's own conversion."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from pissa_serve.actors.adapters.conversion import convert, difference
from pissa_serve.actors.adapters.conversion_request import ConvertRequest
from pissa_serve.clients.errors import ArtifactError, ConflictError, InvalidRequestError, ModelError
from pissa_serve.clients.schemas.problems import validated
from tests.actors.adapters.elsewhere import artifact, by_peft, on_residual, reconfigured, trained
from tests.actors.pissa.jobs import files_in, load_adapted, load_model, logprobs, tensors_in
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SHAPE = {"alpha": 8, "expert_rank": 3}


def converted(adapter, output, merged=False, **places):
    fields = {name: str(place) for name, place in (places | {"adapter": adapter, "output": output}).items()}
    convert(validated(ConvertRequest, fields | {"merged": merged}))
    return output


def assert_is(model, expected, tolerance=2e-5):
    torch.testing.assert_close(logprobs(model), logprobs(expected), rtol=0, atol=tolerance)


def products(adapter):
    config, tensors = json.loads((adapter / "adapter_config.json").read_text()), tensors_in(adapter)
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
    return {key: scale * tensors[key.replace("lora_A", "lora_B")] @ a for key, a in tensors.items() if "lora_A" in key}


@pytest.mark.parametrize(
    ("family", "job"),
    [
        ("llama", {"alpha": 10}),
        ("qwen3", {"rslora": True, "targets": ("q_proj", "down_proj"), "layers": (1,)}),
        ("qwen3_moe", SHAPE),
        ("qwen3_moe", {"expert_sharing": "outer"}),
        ("qwen3_moe", {"targets": ("up_proj",)}),
        ("granitemoe", {"expert_format": "fused"}),
        ("gpt2", {}),
    ],
    ids=str,
)
def test_the_original_plus_the_result_is_the_model_that_was_trained_on_the_residual(family, job, tmp_path):
    job, original = artifact(family, **job), tiny_model(family)
    expected = trained(on_residual(job), tmp_path / "trained")
    assert (logprobs(expected) - logprobs(load_model(original))).abs().mean() > 0.01
    assert_is(load_adapted(original, converted(tmp_path / "trained", tmp_path / "lora", artifact=job)), expected)
    assert_is(load_model(converted(tmp_path / "trained", tmp_path / "merged", True, artifact=job)), expected)


def test_experts_with_keys_of_their_own_convert_too(tmp_path):
    job = artifact("qwen3_moe", **SHAPE)
    adapter = shutil.copytree(job / "adapter", tmp_path / "trained")
    torch.manual_seed(0)
    tensors = {key: tensor + 0.03 * torch.randn_like(tensor) for key, tensor in tensors_in(adapter).items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    lora = converted(adapter, tmp_path / "lora", artifact=job, expert_format="fused")
    assert_is(load_adapted(tiny_model("qwen3_moe"), lora), load_adapted(job / "residual", adapter))


def run_by_peft(folder, family="qwen3", **config):
    """Saves the initial adapter, the residual and the trained adapter, as PEFT's example does."""
    model = by_peft(tiny_model(family), **config)
    model.save_pretrained(folder / "initial")
    by_peft(tiny_model(family), **config).unload().save_pretrained(folder / "residual")
    return trained(model, folder / "trained")


@pytest.mark.parametrize(
    "config",
    [
        {"init_lora_weights": "pissa", "lora_alpha": 6, "use_rslora": True},
        {"init_lora_weights": "pissa_niter_2", "lora_alpha": 16},
        {"init_lora_weights": "pissa", "rank_pattern": {"[kv]_proj": 3}, "alpha_pattern": {r"1\.mlp\..*": 1}},
    ],
    ids=["rslora", "approximate", "patterns"],
)
def test_pefts_own_runs_convert_as_peft_converts_them(config, tmp_path):
    expected, original = run_by_peft(tmp_path, **config), tiny_model("qwen3")
    starts = {name: {name: tmp_path / name} for name in ("initial", "residual")}
    if config["init_lora_weights"] == "pissa":
        starts["svd"] = {}
    results = [converted(tmp_path / "trained", tmp_path / f"by-{how}", model=original, **starts[how]) for how in starts]
    for how, lora in zip(starts, results, strict=True):
        # PEFT's fp32 SVD is up to 1.5e-5 from the exact one, which a second SVD cannot know.
        assert_is(load_adapted(original, lora), expected, 2e-4 if how == "svd" else 2e-5)
    assert_is(
        load_model(converted(tmp_path / "trained", tmp_path / "m", True, model=original, **starts["initial"])), expected
    )
    if "rank_pattern" not in config:
        expected.save_pretrained(tmp_path / "peft", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
        for lora in results:
            torch.testing.assert_close(products(lora), products(tmp_path / "peft"), rtol=0, atol=1e-5)
        with pytest.raises(ArtifactError, match="converted already"):
            converted(tmp_path / "peft", tmp_path / "twice", model=original, **starts["initial"])


def test_a_start_that_cannot_be_known_or_is_anothers_is_refused(tmp_path):
    run_by_peft(tmp_path, init_lora_weights="pissa_niter_2")
    adapter, original, other = tmp_path / "trained", tiny_model("qwen3"), tiny_model("qwen3", seed=1)
    silent = reconfigured(adapter, tmp_path / "silent", init_lora_weights=True)
    run_by_peft(tmp_path / "wide", init_lora_weights="pissa", r=6)
    run_by_peft(tmp_path / "few", init_lora_weights="pissa", target_modules=["q_proj"])
    for given_adapter, places, message in [
        (adapter, {}, "only a start by an exact SVD"),
        (silent, {}, "only a start by an exact SVD"),
        (adapter, {"artifact": artifact("qwen3")}, "PEFT's own"),
        (adapter, {"initial": adapter}, "not an untrained PiSSA adapter"),
        (adapter, {"initial": tmp_path / "initial", "model": other}, "not an untrained PiSSA adapter"),
        (adapter, {"initial": tmp_path / "few/initial"}, "PiSSA factors for more projections"),
        (adapter, {"residual": original}, "less 4 components"),
        (adapter, {"residual": tmp_path / "wide/residual"}, "less 4 components"),
        (adapter, {"residual": tiny_model("llama")}, "another shape"),
        (tmp_path / "wide/trained", {"residual": tmp_path / "residual"}, "less 6 components"),
        (tmp_path / "few/trained", {"residual": tmp_path / "residual"}, "has nothing for"),
        (tmp_path / "few/trained", {"model": other}, "holds \\d% of that start"),
    ]:
        with pytest.raises((ArtifactError, InvalidRequestError), match=message):
            converted(given_adapter, tmp_path / "out", **{"model": original} | places)
    assert not (tmp_path / "out").exists()


def test_an_adapter_and_an_artifact_that_do_not_belong_together_are_refused(tmp_path):
    job, adapter = artifact("qwen3"), tmp_path / "trained"
    trained(on_residual(job), adapter)
    moved = reconfigured(adapter, tmp_path / "moved", base_model_name_or_path="elsewhere/residual")
    trained(by_peft(tiny_model("qwen3")), tmp_path / "ordinary")
    few = artifact("qwen3", rslora=True, targets=("q_proj", "down_proj"), layers=(1,))
    for given_adapter, given_job, message in [
        (adapter, artifact("qwen3", seed=1), f"the residual of {job}"),
        (moved, artifact("qwen3", seed=1), "holds \\d% of that start"),
        (moved, few, "PiSSA factors for more projections"),
        (reconfigured(few / "adapter", tmp_path / "few", base_model_name_or_path=None), job, "has nothing for"),
        (tmp_path / "ordinary", job, "is an ordinary LoRA already"),
        (converted(moved, tmp_path / "lora", artifact=job), job, "is already an ordinary LoRA"),
        (moved, artifact("qwen3", init="orthonormal"), "leaves the model as it is"),
        (moved, job / "adapter", "has no manifest.json"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            converted(given_adapter, tmp_path / "out", artifact=given_job)
    with pytest.raises(ModelError, match="has other weights"):
        converted(adapter, tmp_path / "out", artifact=job, model=tiny_model("qwen3", seed=1))
    assert not (tmp_path / "out").exists()
    copy = shutil.copytree(tiny_model("qwen3"), tmp_path / "copy")
    assert_is(
        load_adapted(copy, converted(adapter, tmp_path / "out", artifact=job, model=copy)),
        load_adapted(job / "residual", adapter),
    )


def test_shared_and_separate_experts_are_told_apart(tmp_path):
    jobs = artifact("qwen3_moe", expert_sharing="outer"), artifact("qwen3_moe")
    for number, (job, other) in enumerate((jobs, jobs[::-1])):
        trained(on_residual(job), adapter := tmp_path / str(number))
        with pytest.raises(ArtifactError, match="was not trained from the init job"):
            converted(reconfigured(adapter, base_model_name_or_path=None), tmp_path / "out", artifact=other)


def test_a_start_that_has_decayed_away_converts_only_on_the_users_word(tmp_path):
    job = artifact("qwen3")
    adapter = shutil.copytree(job / "adapter", tmp_path / "trained")
    save_file({key: 0.3 * tensor for key, tensor in tensors_in(adapter).items()}, adapter / "adapter_model.safetensors")
    with pytest.raises(ArtifactError, match=r"holds 9% of that start.*--no-verify"):
        converted(adapter, tmp_path / "out", artifact=job)
    lora = converted(adapter, tmp_path / "out", artifact=job, verify=False)
    assert_is(load_adapted(tiny_model("qwen3"), lora), load_adapted(job / "residual", adapter))


def test_an_adapter_of_a_4_bit_residual_gives_the_original_its_update(tmp_path):
    job = artifact("qwen3", quantize="nf4", quantize_iterations=2)
    adapter = shutil.copytree(job / "adapter", tmp_path / "trained")
    torch.manual_seed(0)
    tensors = {key: tensor + 0.03 * torch.randn_like(tensor) for key, tensor in tensors_in(adapter).items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    after, before = products(adapter), products(job / "adapter")
    assert convert(ConvertRequest(adapter=str(adapter), artifact=str(job), output=str(tmp_path / "lora"))).quantized
    expected = {key: after[key] - before[key] for key in after}
    torch.testing.assert_close(products(tmp_path / "lora"), expected, rtol=0, atol=1e-6)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path):
    job = artifact("qwen3")
    adapter = shutil.copytree(job / "adapter", tmp_path / "trained")
    before = files_in(adapter)
    with pytest.raises(ConflictError, match="Nothing is overwritten"):
        converted(adapter, adapter, artifact=job)
    assert files_in(adapter) == before
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors[max(tensors)] = tensors[max(tensors)].index_fill(0, torch.tensor(0), 1e6)
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(InvalidRequestError, match="overflows float16"):
        converted(adapter, tmp_path / "out", artifact=job, dtype="float16")
    assert not files_in(tmp_path / "out")
    assert files_in(converted(adapter, tmp_path / "out", artifact=job)) >= before


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(0, 6))
def test_a_small_update_survives_bfloat16_however_the_start_is_turned(seed, rank, added):
    torch.manual_seed(seed)
    a0, b0, turn = torch.randn(rank, 30), torch.randn(20, rank), torch.linalg.qr(torch.randn(rank, rank)).Q
    a, b = torch.cat((a0, torch.randn(added, 30))), torch.cat((b0, torch.zeros(20, added)), 1)
    a, b, a0, b0 = a + 1e-4 * torch.randn_like(a), b + 1e-4 * torch.randn_like(b), turn @ a0, b0 @ turn.T
    exact = b.double() @ a.double() - b0.double() @ a0.double()
    for dtype, tolerance in ((torch.float32, 1e-6), (torch.bfloat16, 1e-2)):
        right, left = (factor.to(dtype).double() for factor in difference((a, b), (a0, b0)))
        assert (left @ right - exact).norm() < tolerance * exact.norm()
