"""Which adapters from PEFT are taken: by their options, their patterns and their numbers."""

import dataclasses
import re
import shlex
import typing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file

from pissa_serve.actors.adapters import peft_patterns
from pissa_serve.actors.adapters.conversion import outline_of
from pissa_serve.actors.adapters.peft_checks import MOST_REPEATED, check_plain, repeated
from pissa_serve.actors.adapters.peft_config import HARMLESS_INITS, KNOWN_OPTIONS, PeftConfig
from pissa_serve.actors.adapters.peft_import import read_peft_adapter
from pissa_serve.actors.adapters.peft_patterns import Patterns
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ArtifactError
from tests.actors.adapters.elsewhere import artifact, by_peft, on_residual, reconfigured, trained
from tests.actors.pissa.jobs import load_model, logprobs, tensors_in
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
REFUSED_OPTIONS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "velora_config", "monteclora_config"),
    "megatron_config",
)
MODULE = "model.layers.1.self_attn.q_proj"


def describe(model):
    source = resolve_source(str(model))
    return source, outline_of(source)


def judge(adapter, model):
    source, architecture = describe(model)
    check_plain(read_peft_adapter(open_store(str(adapter)), architecture, source.record("0")), source, architecture)


def configured(**fields):
    return PeftConfig(LoraConfig().to_dict() | {"peft_type": "LORA"} | fields, "adapter_config.json")


def test_every_option_of_peft_is_decided_and_unknown_ones_pass_only_when_empty():
    assert {field.name for field in dataclasses.fields(LoraConfig)} == KNOWN_OPTIONS | set(REFUSED_OPTIONS)
    for option in (*REFUSED_OPTIONS, "use_next_years_method"):
        assert all(configured(**{option: empty}).scale(MODULE) == 1 for empty in (None, False, [], {}))
        with pytest.raises(ArtifactError, match=f"uses '{option}'.*merge_and_unload"):
            configured(**{option: {"on": True}})


def test_the_harmless_initializations_leave_the_base_as_it_is_and_the_others_are_refused():
    _, named = typing.get_args(typing.get_type_hints(LoraConfig)["init_lora_weights"])
    harmless = set(typing.get_args(named)) & set(HARMLESS_INITS)
    assert set(HARMLESS_INITS) - harmless == {"true", "false", "none"}
    for init in harmless:
        assert not configured(init_lora_weights=init).says_pissa
        base = by_peft(tiny_model("llama"), init_lora_weights=init).unload().eval()
        assert torch.equal(logprobs(base), logprobs(load_model(tiny_model("llama"))))
    for init in {*typing.get_args(named), "astra", "lora_ga", "next_years"} - harmless - {"pissa"}:
        with pytest.raises(ArtifactError, match="changed base"):
            configured(init_lora_weights=init)


PIECES = ["model", "layers", "1", "q_proj", "self_attn", "_proj", ".", r"\.", ".*", "^", "$", "|", r"\d+", "[qk]"]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from([*PIECES, "(?!k)", r"\w{2,9}"]), max_size=4).map("".join), max_size=4))
def test_patterns_match_as_in_peft(patterns):
    values = {pattern: number for number, pattern in enumerate(patterns, 1)}
    ours = Patterns("rank_pattern", values, 99)
    for module in (MODULE, "model.layers.11.self_attn.k_proj", "q_proj", "model.layers"):
        assert ours.value(module) == values.get(get_pattern_key(values, module), 99)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(\w|\w|.)*(?=!)", "still being matched"),
        ("((a{999}){999}){999}", "repeats more than"),
        ("(" * 40 + "a" + ")+" * 40, "repeats more than"),
        ("(?x: a{ 999999999 })", "verbose"),
        ("*_proj", "no regular expression"),
        ("(" * 900 + ")" * 900, "no regular expression"),
        ("q|" * 2000, "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_no_pattern_runs_for_ever(pattern, message, monkeypatch):
    monkeypatch.setattr(peft_patterns, "MAX_SECONDS", 0.5)
    with pytest.raises(ArtifactError, match=f"alpha_pattern.*{message}"):
        configured(alpha_pattern={pattern: 2}).scale(MODULE)


@pytest.mark.parametrize(
    ("family", "job"),
    [("qwen3", {}), ("gpt2", {}), ("qwen3_moe", {"targets": ("up_proj",)}), ("qwen3_moe", {"expert_sharing": "outer"})],
    ids=str,
)
def test_an_unconverted_adapter_is_refused_whatever_its_names_say(family, job, tmp_path):
    trained(on_residual(artifact(family, **job)), adapter := tmp_path / "it's mine", steps=10, rate=0.02)
    reconfigured(adapter, base_model_name_or_path=str(tiny_model(family)))
    with pytest.raises(ArtifactError, match="belongs on a PiSSA residual") as refusal:
        judge(adapter, tiny_model(family))
    command = shlex.split(re.search("`(.*?)`", str(refusal.value))[1])
    assert command[:4] == ["pissa", "convert", str(adapter), "--artifact"]


def test_ordinary_converted_and_orthonormal_adapters_pass_whatever_their_names_say(tmp_path):
    model = tiny_model("qwen3")
    by_peft(model).save_pretrained(tmp_path / "zero")
    trained(by_peft(model), tmp_path / "lora", steps=10, rate=0.02)
    orthonormal = by_peft(model)
    for module in (each for each in orthonormal.modules() if hasattr(each, "lora_A")):
        module.lora_A.default.weight.data = torch.linalg.svd(module.weight).Vh[:4].contiguous()
    trained(orthonormal, tmp_path / "orthonormal", steps=10, rate=0.02)
    (pissa := by_peft(model, init_lora_weights="pissa")).save_pretrained(tmp_path / "initial")
    trained(pissa, tmp_path / "unconverted", steps=10, rate=0.02)
    pissa.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    for name in ("zero", "lora", "orthonormal", "converted"):
        judge(reconfigured(tmp_path / name, base_model_name_or_path="/data/job/residual"), model)
    with pytest.raises(ArtifactError, match=f"with pissa.*pissa convert .* --model {model} --output"):
        judge(tmp_path / "unconverted", model)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
        ("qwen2", {"target_modules": ["q_proj", "lm_head"], "bias": "lora_only"}),
        ("gpt2", {}),
    ],
    ids=str,
)
def test_whole_tensors_beside_the_factors_pass_only_if_they_are_the_bases(family, config, tmp_path):
    by_peft(model := tiny_model(family), **config).save_pretrained(tmp_path, save_embedding_layers=True)
    tensors = {key: tensor.clone() for key, tensor in tensors_in(tmp_path).items()}
    copies, file = [key for key in tensors if "lora_" not in key], tmp_path / "adapter_model.safetensors"
    assert any("lm_head" in key for key in copies) and len(copies) > 1
    judge(tmp_path, model)
    save_file({key: tensor.bfloat16().float() for key, tensor in tensors.items()}, file)
    judge(tmp_path, model)
    for key in copies:
        changed = tensors[key].clone()
        changed.view(-1)[-1] += 1e-4
        for other in (changed, torch.cat((tensors[key], tensors[key][:1]))):
            save_file(tensors | {key: other}, file)
            with pytest.raises(ArtifactError, match=f"has its own {key}, which differs.*merge_and_unload"):
                judge(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("qwen3_moe", {}, "changes a router.*merge_and_unload.*leave the router out"),
        ("qwen3", {"target_modules": ["q_proj", "embed_tokens"]}, "changes the embeddings.*merge_and_unload"),
    ],
    ids=["router", "embeddings"],
)
def test_factors_on_what_stays_frozen_are_refused_with_the_way_out(family, config, message, tmp_path):
    model = trained(by_peft(tiny_model(family), **config), tmp_path / "adapter", steps=1)
    with pytest.raises(ArtifactError, match=message):
        judge(tmp_path / "adapter", tiny_model(family))
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert describe(tmp_path / "merged")[1].projections == describe(tiny_model(family))[1].projections


def test_pissa_factors_on_a_few_targets_among_plain_ones_are_found(tmp_path):
    model = on_residual(artifact("qwen3"))
    for name, factor in model.named_parameters():
        if "lora_B" in name and "v_proj" not in name:
            factor.data.zero_()
    model.save_pretrained(tmp_path)
    reconfigured(tmp_path, base_model_name_or_path=str(tiny_model("qwen3")))
    with pytest.raises(ArtifactError, match="belongs on a PiSSA residual"):
        judge(tmp_path, tiny_model("qwen3"))


def test_a_large_random_update_to_a_small_matrix_does_not_pass_for_pissa():
    generator = torch.Generator().manual_seed(0)
    for _ in range(50):
        weight, a, b = (torch.randn(shape, generator=generator) for shape in ((32, 32), (2, 32), (32, 2)))
        assert repeated(a, b, weight) < MOST_REPEATED
        u, s, v = torch.linalg.svd(weight)
        assert repeated(v[:2], u[:, :2] * s[:2], weight) == pytest.approx(1, abs=1e-5)


def test_a_rank_that_the_configuration_contradicts_is_refused(tmp_path):
    by_peft(tiny_model("llama")).save_pretrained(tmp_path)
    with pytest.raises(ArtifactError, match=r"has rank 4, but adapter_config\.json gives it 8"):
        judge(reconfigured(tmp_path, r=8), tiny_model("llama"))
