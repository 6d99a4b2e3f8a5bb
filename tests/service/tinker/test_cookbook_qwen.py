"""tinker-cookbook's recipes and weight tools on a tiny Qwen3.5, with only its tokenizer and the data replaced."""

import asyncio
import math
import shutil
from types import SimpleNamespace

import datasets
import pytest
import tinker
import torch
from peft import PeftModel
from tinker_cookbook import checkpoint_utils, renderers, tokenizer_utils, weights
from tinker_cookbook.distillation import datasets as prompts
from tinker_cookbook.distillation import train_off_policy as off_policy
from tinker_cookbook.exceptions import WeightsMergeError
from tinker_cookbook.recipes.chat_sl import train as chat_sl
from tinker_cookbook.recipes.distillation import on_policy_distillation as distillation
from tinker_cookbook.recipes.math_rl import train as math_rl
from tinker_cookbook.recipes.math_rl.arithmetic_env import ArithmeticDataset, ArithmeticEnv
from tinker_cookbook.recipes.preference.datasets import HHHComparisonBuilder
from tinker_cookbook.recipes.preference.dpo import train as dpo
from transformers import AutoModelForImageTextToText

from tests.actors.pissa.jobs import load_model
from tests.service.tinker.qwen import DENSE, MOE, TWOS, logged, logprobs_after, tokenizer, with_factors_added
from tests.service.tinker.user import ADAM, assert_close, assert_same_model, batch, logprobs_in
from tests.service.tinker.wire import datum
from tests.test_docs import ROOT, blocks
from tests.tiny_models import SHAPE, tiny_model_with_tower

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
ASKED = [{"role": "user", "content": "What is 1 + 1?"}]
RENDERER = "qwen3_5_disable_thinking"
ONE_TOKEN = {"groups_per_batch": 1, "group_size": 48, "max_tokens": 1, "lora_rank": 4, "learning_rate": 2e-3}
FOR_EXPERTS, FOR_A_TIED_HEAD = blocks(ROOT / "docs/tinker.md", "py")


@pytest.fixture(scope="module")
def folders(server, tmp_path_factory):
    """Of two running pools. As published, the dense model is tied, and the other's experts are fused."""
    made = {
        DENSE: shutil.copytree(tiny_model_with_tower("qwen3_5"), tmp_path_factory.mktemp("qwen") / "dense"),
        MOE: tiny_model_with_tower("qwen3_5_moe", fused=True, tied=False, moe_intermediate_size=24),
    }
    tokenizer().save_pretrained(made[DENSE])
    pools = [server.admin.start_pool(folder, name=name, wait=False) for name, folder in made.items()]
    for name, folder in made.items():
        server.admin.start_pool(folder, name=name)
    yield made
    for pool in pools:
        server.admin.stop_pool(pool.id)


@pytest.fixture
def recipe(folders, cookbook, tmp_path, monkeypatch):
    """The settings that all recipes have."""
    for name in (DENSE, f"{DENSE}:peft:pissa"):
        monkeypatch.setitem(tokenizer_utils._CUSTOM_TOKENIZER_REGISTRY, name, tokenizer)
    return {"model_name": DENSE, "renderer_name": RENDERER, "log_path": str(tmp_path / "log"), "max_steps": 2}


def prompt_for(messages):
    return renderers.get_renderer(RENDERER, tokenizer()).build_generation_prompt(messages).to_ints()


def final_trainer(user, recipe):
    path = checkpoint_utils.get_last_checkpoint(recipe["log_path"]).state_path
    return user.service.create_training_client_from_state(path).result()


def next_logprobs(trainer, prompt):
    every = torch.arange(SHAPE["vocab_size"]).repeat(len(prompt), 1)
    asked = datum(prompt, target_tokens=every, weights=torch.ones(every.shape))
    return logprobs_in(trainer.forward([asked], "cross_entropy").result())[-1]


@pytest.fixture
def chats(monkeypatch):
    rows = datasets.Dataset.from_list([{"messages": [*ASKED, {"role": "assistant", "content": "Two."}]}] * 2)
    monkeypatch.setattr(datasets, "load_dataset", lambda _: {"train": rows, "test": rows})


def logprobs_of_the_answer(folder):
    """Of all tokens at each of its positions, and the answer itself."""
    prompt, answer = prompt_for(ASKED), tokenizer().encode("Two.<|im_end|>")
    return logprobs_after(load_model(folder), prompt + answer)[len(prompt) - 1 : -1], answer


def test_supervised_learning_starts_at_the_models_own_loss(recipe, folders, chats, tmp_path):
    recipe["model_name"] += ":peft:pissa"
    chat_sl.cli_main(chat_sl.CLIConfig(**recipe, batch_size=1, lora_rank=4, learning_rate=1e-2))

    scores, answer = logprobs_of_the_answer(folders[DENSE])
    expected = -scores[range(len(answer)), answer].mean()
    first, second = logged(tmp_path / "log", "train_mean_nll")
    assert_close(first, expected)
    assert_close(logged(tmp_path / "log", "test/nll")[0], expected)
    assert second < first - 0.5


@pytest.fixture
def one_sum(monkeypatch):
    group_of, ones = ArithmeticDataset._make_env_group_builder, SimpleNamespace(randint=lambda *_: 1)
    monkeypatch.setattr(ArithmeticDataset, "_make_env_group_builder", lambda self, _: group_of(self, ones))


def test_reinforcement_learning_makes_right_answers_likelier(user, recipe, folders, one_sum, tmp_path):
    asyncio.run(math_rl.cli_main(math_rl.CLIConfig(**recipe, **ONE_TOKEN, loss_fn="importance_sampling")))

    assert logged(tmp_path / "log", "optim/kl_sample_train_v1") == pytest.approx([0, 0], abs=1e-4)
    prompt = prompt_for(ArithmeticEnv.standard_fewshot_prefix() + ASKED)
    before = logprobs_after(load_model(folders[DENSE]), prompt)[-1, TWOS].exp().sum()
    after = next_logprobs(final_trainer(user, recipe), prompt)[TWOS].exp().sum()
    assert after > before


def test_the_default_loss_is_refused_with_the_setting_to_change(recipe):
    with pytest.raises(Exception, match=r"stable_reinforce\. Set loss_fn to importance_sampling"):
        asyncio.run(math_rl.cli_main(math_rl.CLIConfig(**recipe, groups_per_batch=1, group_size=1, lora_rank=4)))


def test_dpo_starts_level_with_its_reference_and_then_prefers_the_chosen(recipe, tmp_path, monkeypatch):
    pair = {"chosen": "Human: 1 + 1? Assistant: Two.", "rejected": "Human: 1 + 1? Assistant: Nine."}
    rows = datasets.Dataset.from_list([pair] * 2)
    monkeypatch.setattr(HHHComparisonBuilder, "get_train_and_test_datasets", lambda _: (rows, None))
    dpo.cli_main(dpo.CLIConfig(**recipe, batch_size=1, learning_rate=1e-3))

    first, second = logged(tmp_path / "log", "dpo_loss")
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert second < first - 0.05 and logged(tmp_path / "log", "accuracy")[1] == 1


def test_on_policy_distillation_brings_the_student_nearer_to_its_teacher(user, recipe, folders, monkeypatch):
    prompt, teacher = prompt_for(ASKED), user.service.create_lora_training_client(MOE, rank=4, seed=0).result()
    answers, at_the_end = torch.tensor(TWOS).repeat(len(prompt), 1), torch.zeros(len(prompt), len(TWOS))
    at_the_end[-1] = 1
    for _ in range(4):  # two random models differ too little for so few samples
        teacher.forward_backward([datum(prompt, target_tokens=answers, weights=at_the_end)], "cross_entropy")
        teacher.optim_step(tinker.AdamParams(learning_rate=1e-2))
    taught_by = {"teacher_model": MOE, "teacher_checkpoint": teacher.save_weights_for_sampler("twos").result().path}
    monkeypatch.setattr(prompts, "load_dataset", lambda *_, **__: [{"question": ASKED[0]["content"]}] * 2)
    asyncio.run(distillation.cli_main(distillation.CLIConfig(**recipe, **ONE_TOKEN, **taught_by)))

    untrained, taught = logprobs_after(load_model(folders[DENSE]), prompt)[-1], next_logprobs(teacher, prompt)
    trained = next_logprobs(final_trainer(user, recipe), prompt)
    before, after = (student.exp() @ (student - taught) for student in (untrained, trained))
    assert after < before


def test_off_policy_distillation_trains_on_the_teachers_likeliest_tokens(recipe, folders, chats, tmp_path):
    data = chat_sl.get_dataset_builder("no_robots", DENSE, RENDERER, max_length=None, batch_size=1)
    taught = off_policy.DatasetWithTeacher(dataset_builder=data, teacher_config=prompts.TeacherConfig(base_model=MOE))
    sizes = {"batch_size": 1, "n_teacher_targets": 5, "lora_rank": 4, "learning_rate": 1e-3}
    asyncio.run(off_policy.main(off_policy.Config(**recipe, **sizes, recipe_name="test", dataset_configs=[taught])))

    student, teacher = (logprobs_of_the_answer(folders[name])[0] for name in (DENSE, MOE))
    likeliest = teacher.topk(5)
    first, second = logged(tmp_path / "log", "train/loss:sum")
    assert_close(first, -(likeliest.values.softmax(-1) * student.gather(1, likeliest.indices)).sum())
    assert second < first


def trained(user, model):
    trainer = user.service.create_lora_training_client(model, rank=4, seed=0).result()
    for _ in range(2):  # the first step of a LoRA leaves A alone
        trainer.forward_backward(batch(0), "cross_entropy")
        trainer.optim_step(ADAM)
    return trainer, trainer.save_weights_for_sampler("final").result().path


def test_the_weight_tools_give_a_model_whose_tied_head_was_trained(user, cookbook, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, path = trained(user, f"{DENSE}:peft:pissa")
    base, adapter = str(folders[DENSE]), weights.download(tinker_path=path, output_dir="adapter")
    assert_same_model(trainer, PeftModel.from_pretrained(load_model(base), adapter))
    assert "cannot untie the output head" in (tmp_path / "adapter/README.md").read_text()
    assert "after 2 optimizer steps" in (tmp_path / "adapter/README.md").read_text()

    weights.build_lora_adapter(base_model=base, adapter_path=adapter, output_path="lora")
    assert_same_model(trainer, PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), "lora"))

    with pytest.raises(WeightsMergeError, match=r"'lm_head\.weight' which does not exist"):
        weights.build_hf_model(base_model=base, adapter_path=adapter, output_path="merged")
    exec(FOR_A_TIED_HEAD, {"base_model": base, "adapter": adapter})
    assert_same_model(trainer, load_model("merged"))


def test_the_weight_tools_give_a_mixture_of_experts(user, cookbook, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (trainer, path), base = trained(user, MOE), str(folders[MOE])
    plain = weights.download(tinker_path=path, output_dir="plain")
    assert_same_model(trainer, PeftModel.from_pretrained(load_model(base), plain))
    assert ",engine=tinker-cookbook" in (tmp_path / "plain/README.md").read_text()
    with pytest.raises(WeightsMergeError, match="Expert LoRA weights must be 3D"):
        weights.build_hf_model(base_model=base, adapter_path=plain, output_path="merged")

    exec(FOR_EXPERTS, {"service": user.service, "checkpoint_path": path, "base_model": base})
    assert_same_model(trainer, load_model("merged"))
    weights.build_lora_adapter(base_model=base, adapter_path="adapter", output_path="lora")
    assert_same_model(trainer, with_factors_added(AutoModelForImageTextToText.from_pretrained(base), tmp_path / "lora"))

    with pytest.raises(tinker.TinkerError, match=r"engine.*'sglang'"):
        trainer.save_weights_external("final,engine=other").result()
