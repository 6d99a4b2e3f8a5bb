"""Residuals in NF4, judged by bitsandbytes, transformers, PEFT and an fp64 SVD."""

import json
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from pissa_serve.actors.adapters.spec import FromCheckpoint
from pissa_serve.actors.formats import model_layout
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.pissa import steady_svd
from pissa_serve.actors.pissa.destination import existing_artifact
from pissa_serve.actors.pissa.distributed import run_distributed
from pissa_serve.actors.pissa.qpissa import split_quantized
from pissa_serve.actors.pissa.verify import _tokens
from pissa_serve.clients.cli.display import show_estimate, show_summary
from pissa_serve.clients.cli.recipe import build_request
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, ModelError, VerificationError
from pissa_serve.clients.schemas.init import InitRequest
from tests.actors.formats.test_source import fingerprint_of
from tests.actors.pissa.jobs import files_in, load_model, logprobs, plan_for, run_plan, run_plans, tensors_in
from tests.actors.pissa.test_destination import _spoil_before_verifying, flip_last_byte, kill_at, versions
from tests.actors.training.oracle import ModelOracle, joined, weight_of
from tests.actors.training.pool import ADAM, assert_identical, batch, read_state, run_pool, spec
from tests.quantized_models import Fp8, quantized_twins
from tests.ranks import run_ranks
from tests.second_device import run_on_second_device
from tests.tiny_models import tiny_model, tiny_model_with_tower


def bnb():
    """It takes seconds to import, which the ranks that load this module are spared."""
    import bitsandbytes

    return bitsandbytes


def nf4_plan(model, output, **settings):
    return plan_for(model, output, quantize="nf4", **settings)


def through_nf4(matrix):
    return bnb().functional.dequantize_4bit(*bnb().functional.quantize_4bit(matrix.float(), quant_type="nf4"))


def in_four_bits(folder, kind=AutoModelForCausalLM, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, device_map="cpu", **options)
    assert model.is_loaded_in_4bit and not report["missing_keys"] and not report["mismatched_keys"]
    assert not [key for key in report["unexpected_keys"] if "absmax" in key]
    linears = {name: module for name, module in model.named_modules() if isinstance(module, bnb().nn.Linear4bit)}
    for module in linears.values():
        assert module.weight.dtype == torch.uint8 and module.weight.quant_state.quant_type == "nf4"
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16, and takes only some shapes
    return model.eval(), linears


def factors_in(output, name):
    state = read_state(output / "checkpoint")
    return state[f"{name}.lora_A.weight"].double(), state[f"{name}.lora_B.weight"].double()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Rows of 88 values, so that blocks run from one into the next."""
    source, output = tiny_model("qwen2", intermediate_size=88), tmp_path_factory.mktemp("qpissa")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_layout, "MIN_FILE_BYTES", 20_000)
        plan = nf4_plan(source, output, rank=8, alpha=20, exclude_targets=["k_proj"])
    return source, output, plan, run_plan(plan)


def test_the_residual_is_bitsandbytes_own_and_the_manifest_has_its_errors(job):
    source, output, plan, manifest = job
    weights, written = tensors_in(source), tensors_in(output / "residual")
    records = {matrix.name: matrix for matrix in manifest.matrices}
    for name in (name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")):
        weight = weights[f"{name}.weight"].double()
        a, b = factors_in(output, name) if name in records else (weight[:0], weight[:, :0])
        packed, state = bnb().functional.quantize_4bit((weight - 2.5 * b @ a).float(), quant_type="nf4")
        theirs = {f"{name}.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        assert_identical({key: written[key] for key in theirs}, theirs)
        assert_identical(written[f"{name}.weight"], packed)
        if record := records.get(name):
            ours, plain = bnb().functional.dequantize_4bit(packed, state) + 2.5 * b @ a, through_nf4(weight)
            errors = [float((weight - each).norm() / weight.norm()) for each in (ours, plain)]
            assert [record.nf4_error, record.plain_nf4_error] == pytest.approx(errors, rel=1e-5)
            assert record.nf4_error < 0.85 * record.plain_nf4_error
            values = torch.linalg.svdvals(weight)
            assert record.singular_values == pytest.approx(values[:8].tolist(), rel=1e-6)
            assert record.energy == pytest.approx(float(values[:8].square().sum() / values.square().sum()), rel=1e-6)
    assert (len(records), manifest.version, manifest.settings.quantize_iterations) == (12, 2, 5)
    assert manifest.source.fingerprint == fingerprint_of(plan.source)
    assert files_in(output) == {*manifest.files, "manifest.json"} == {*plan.keys(), "manifest.json"}
    fetched = [name for file in plan.residual.files for name in plan.residual.sources(file)]  # from the Hub
    assert len(plan.residual.files) > 2 and sorted(fetched) == sorted(weights)
    estimate, sizes = plan.estimate(), [(name, tensor.numel()) for name, tensor in weights.items()]
    assert estimate.bytes_to_write == pytest.approx(sum(file.size for file in manifest.files.values()), rel=0.04)
    share = sum(size for name, size in sizes if name.endswith("_proj.weight")) / sum(size for _, size in sizes)
    assert estimate.quantized_share == manifest.quantized_share == pytest.approx(share)


def test_verification_reports_what_stock_libraries_give(job, capsys):
    source, output, plan, manifest = job
    ids = torch.tensor([_tokens(plan, 0)])

    @torch.no_grad()
    def score(model):
        return model(input_ids=ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])

    original, check = score(load_model(source)), manifest.verification
    ours = PeftModel.from_pretrained(in_four_bits(output / "residual")[0], output / "adapter")
    qlora, _ = in_four_bits(
        source, quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    )
    assert check.mean_error == pytest.approx((score(ours) - original).abs().mean().item(), rel=1e-4)
    assert check.nf4.plain_error == pytest.approx((score(qlora) - original).abs().mean().item(), rel=1e-4)
    assert check.nf4.unexplained_error < 1e-5 and check.nf4.unexplained_limit == 1e-4
    show_estimate(plan.estimate(), False)
    show_summary(manifest, str(output), False)
    printed = capsys.readouterr().out
    assert printed.count(f"{manifest.quantized_share:.0%} of the weights") == 2 and printed.count("plain NF4") == 2


@pytest.mark.parametrize("iterations", [1, 2, 5])
@pytest.mark.parametrize("shape", [(96, 50), (40, 128)], ids=str)
def test_the_iterations_are_those_of_the_paper(monkeypatch, shape, iterations):
    monkeypatch.setattr(steady_svd, "TOLERANCE", 1e-12)  # or a value on an edge could part the two
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    target = weight.double()
    for _ in range(iterations):
        u, s, vt = torch.linalg.svd(target, full_matrices=False)
        product = u[:, :6] * s[:6] @ vt[:6]
        target = weight.double() - through_nf4(weight - product)
    settings = InitRequest(model="any", rank=6, alpha=3, quantize="nf4", quantize_iterations=iterations)
    a, b = split_quantized(weight, "any", settings, steady_svd.Team(None)).factors
    torch.testing.assert_close(0.5 * b.double() @ a.double(), product, atol=1e-6, rtol=0)
    torch.testing.assert_close(a.norm(dim=1), b.norm(dim=0))


@pytest.mark.parametrize(
    "values",
    [[0.0] * 60, [3.0, 2.0] + [0.0] * 58, [1.0] * 60, [1e5] + [1 - k / 1000 for k in range(59)], [1e-25, 1e-26] * 30],
    ids=["zero", "rank 2", "all equal", "outlier", "tiny"],
)
def test_the_solver_bears_hard_spectra(values):
    generator, values = torch.Generator().manual_seed(0), torch.tensor(values).double().sort(descending=True).values
    u, v = (torch.linalg.qr(torch.randn(rows, 60, generator=generator).double()).Q for rows in (64, 60))
    matrix = u * values @ v.T
    found = steady_svd.top_subspace(matrix, steady_svd.random_start(60, 4, 0), 4, steady_svd.Team(None))
    torch.testing.assert_close(found.values, values[:4], rtol=1e-3, atol=1e-7 * values[0])
    split = split_quantized(matrix.float(), "any", InitRequest(model="any", rank=4), steady_svd.Team(None))
    assert split.measures["nf4_error"] <= split.measures["plain_nf4_error"] and split.measures["error"] < 1e-5


def _run_and_watch(plans):
    """Also gives the most values that a collective has carried."""
    sizes = []

    def watched(collective, tensor, *args, **kwargs):
        sizes.append(tensor.numel())
        return collective(tensor, *args, **kwargs)

    dist.all_reduce, dist.broadcast = partial(watched, dist.all_reduce), partial(watched, dist.broadcast)
    return [run_distributed(plan) for plan in plans], max(sizes)


@pytest.mark.layouts
def test_every_layout_writes_the_same_bytes(tmp_path):
    """Rows of 516 values begin a new block only every 16th time, so of four ranks one gets none of 48 rows."""
    source = tiny_model("qwen2", "bfloat16", hidden_size=48, intermediate_size=516)
    settings = {"layers": [1], "targets": ["up_proj", "down_proj"]}
    layouts = [{"tp": 4}, {"tp": 2, "pp": 2, "verify": False}, {"ranks": 4, "verify": False}]
    plans = [nf4_plan(source, tmp_path / str(number), **settings, **layout) for number, layout in enumerate(layouts)]
    manifests, largest = run_ranks(4, _run_and_watch, plans)[0]
    assert largest == 516 * (4 + 16)  # a thin block
    manifests.append(run_plan(nf4_plan(source, tmp_path / "one", verify=False, **settings)))
    names = ("residual/model.safetensors", "adapter/adapter_model.safetensors")
    assert len({tuple(manifest.files[name] for name in names) for manifest in manifests}) == 1


def test_a_gpu_writes_the_cpus_bytes(job, tmp_path):
    source, output, _, _ = job
    plan = nf4_plan(source, tmp_path, rank=8, alpha=20, exclude_targets=["k_proj"])
    run_plans([plan], run_on_second_device)
    assert_identical(tensors_in(tmp_path / "residual"), tensors_in(output / "residual"))


def assert_stock_libraries_load(source, output, plan):
    """In 4 bits the model must be the source with each projection's weight replaced by the intended one."""
    expected, scale, state = load_model(source), plan.settings.scale, read_state(output / "checkpoint")
    model, linears = in_four_bits(output / "residual", dtype=torch.float32)
    assert linears.keys() == {p.name for p in plan.residual.nf4.matrices.values()}
    for p in plan.residual.nf4.matrices.values():
        weight = weight_of(expected.state_dict(), p.name)
        weight = weight.T if p.stored.transposed else weight
        a, b = (state.get(f"{p.name}.lora_{factor}.weight") for factor in "AB")
        product = 0 if a is None else scale * b.double() @ a.double()
        weight.copy_(through_nf4(weight - product) + product)
    adapted = PeftModel.from_pretrained(model, output / "adapter", is_trainable=True).eval()
    assert (logprobs(adapted) - logprobs(expected)).abs().mean() < 1e-5
    adapted(input_ids=torch.tensor([[3, 4, 5]]), labels=torch.tensor([[3, 4, 5]])).loss.backward()
    assert all(factor.grad is not None for name, factor in adapted.named_parameters() if "lora_" in name)


def test_stock_libraries_load_and_train_every_kind_of_model(tmp_path):
    jobs = [
        (tiny_model("gpt2"), {"layers": [1]}),  # [in, out] weights, and a tied head
        (tiny_model("phi3"), {"adapter_dtype": "bfloat16"}),  # fused qkv, and gate with up
        (tiny_model("qwen2_moe", num_hidden_layers=1), {}),  # a linear gate for its shared expert
        (tiny_model("granitemoe", num_hidden_layers=1), {"expert_sharing": "outer"}),  # 3-D tensors
        (tiny_model("llama", hidden_size=42, num_attention_heads=7, num_key_value_heads=7, intermediate_size=51), {}),
        (tiny_model_with_tower("qwen3_5"), {}),
    ]
    plans = [nf4_plan(model, tmp_path / str(number), **options) for number, (model, options) in enumerate(jobs)]
    for number, (plan, manifest) in enumerate(zip(plans, run_plans(plans), strict=True)):
        assert_stock_libraries_load(jobs[number][0], tmp_path / str(number), plan)
        assert all((matrix.nf4_error is None) == (matrix.expert is not None) for matrix in manifest.matrices)
        assert manifest.source.fingerprint == fingerprint_of(plan.source)
    _, linears = in_four_bits(tmp_path / "5/residual", AutoModelForImageTextToText)
    assert linears and all("language_model" in name for name in linears)


def test_a_quantized_source_gives_the_residual_of_its_twin(tmp_path):
    twins = quantized_twins(tiny_model("llama"), Fp8((32, 16)), tmp_path)
    first, second = run_plans([nf4_plan(twin, twin.with_suffix(".out"), verify=False) for twin in twins])
    assert first.files["residual/model.safetensors"] == second.files["residual/model.safetensors"]
    assert first.source.fingerprint == fingerprint_of(resolve_source(str(twins[0])))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("residual/model.safetensors", "1.mlp.down_proj.weight.absmax"),
        ("adapter/adapter_model.safetensors", "0.self_attn.v_proj.lora_B.weight"),
    ],
)
def test_verification_catches_a_fault_far_below_quantizations_error(tmp_path, file, name):
    with pytest.raises(VerificationError, match="from what quantizing should have made"):
        run_ranks(1, _spoil_before_verifying, nf4_plan(tiny_model("llama"), tmp_path), tmp_path / file, name)
    assert not files_in(tmp_path)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda weight: weight.sign() / 10, VerificationError, "plain NF4 by only 0"),  # which holds ±x exactly
        (lambda weight: weight / 0, ModelError, "holds NaN or infinite"),
    ],
)
def test_weights_that_qpissa_cannot_serve_publish_nothing(tmp_path, change, error, message):
    source = shutil.copytree(tiny_model("llama"), tmp_path / "source")
    tensors = {name: change(t) if "_proj" in name else t for name, t in tensors_in(source).items()}
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(error, match=message):
        run_plan(nf4_plan(source, tmp_path / "output"))
    assert not files_in(tmp_path / "output")


def test_a_rerun_resumes_and_a_repeat_is_answered(job, tmp_path):
    source, output, _, manifest = job
    settings = {"rank": 8, "alpha": 20, "exclude_targets": ["k_proj"], "verify": False}
    plan = nf4_plan(source, tmp_path, **settings)
    kill_at(plan, "publishing")
    flip_last_byte(tmp_path / "residual/model.safetensors")
    before = versions(plan)
    run_plan(plan)
    assert {key for key, version in versions(plan).items() if before[key] != version} == {"residual/model.safetensors"}
    assert_identical(tensors_in(tmp_path / "residual"), tensors_in(output / "residual"))

    assert existing_artifact(nf4_plan(source, output, quantize_iterations=5, **settings)) == manifest
    with pytest.raises(ConflictError, match="quantize_iterations 5, not 2"):
        existing_artifact(nf4_plan(source, output, quantize_iterations=2, **settings))
    with pytest.raises(ConflictError, match="quantize nf4, not None"):
        existing_artifact(plan_for(source, output, **settings))


def _train_from(pool, checkpoint, targets):
    pool.create("a", spec("pissa", 8, alpha=20, targets=targets), FromCheckpoint(checkpoint))
    first = pool.state("a")
    return first, joined(pool.train("a", batch(0))), joined(pool.forward("a", batch(0)))


def test_a_tenant_starts_at_the_original_model(job, tmp_path):
    source, output, plan, _ = job
    assert json.loads((output / "checkpoint/checkpoint.json").read_text())["version"] == 1
    state, before, after = run_pool(source, tmp_path, _train_from, str(output / "checkpoint"), plan.settings.targets)
    oracle = ModelOracle(source, state, 2.5)
    assert_identical(
        oracle.merged()["model.layers.0.mlp.up_proj.weight"], oracle.model.model.layers[0].mlp.up_proj.weight
    )
    torch.testing.assert_close(before, oracle.backward(batch(0))[1], atol=1e-5, rtol=0)
    oracle.step(ADAM)
    torch.testing.assert_close(after, oracle.logprobs(batch(0)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", {"quantize": None, "quantize_iterations": 3}, "no effect without quantize"),
        ("llama", {"quantize_iterations": 0}, "quantize_iterations"),
        ("llama", {"quantize": "int8"}, "nf4"),
        ("llama", {"init": "orthonormal"}, "no residual to quantize"),
        ("qwen3_moe", {"targets": ["up_proj"]}, "Only routed experts are targeted"),
        ("falcon", {}, "no plain Linear"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused(family, flags, message):
    with pytest.raises(InvalidRequestError, match=message):
        request = build_request(None, {"model": str(tiny_model(family)), "rank": 4, "quantize": "NF4"} | flags)
        plan_for(output=None, **request.model_dump(exclude_unset=True))
