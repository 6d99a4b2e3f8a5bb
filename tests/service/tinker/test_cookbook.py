"""tinker-cookbook's two loops at once, with only the model, its tokenizer and the data replaced."""

from concurrent.futures import ThreadPoolExecutor

import datasets
from peft import PeftModel
from tinker_cookbook import checkpoint_utils, model_info, weights
from tinker_cookbook.recipes import rl_loop, sl_loop
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.service.tinker.qwen import logged
from tests.service.tinker.user import assert_same_model
from tests.tiny_models import tiny_chat_model

CHAT = {"messages": [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "It."}]}
DATA = {"HuggingFaceH4/no_robots": [CHAT] * 48, "openai/gsm8k": [{"question": "0+1?", "answer": "#### 1"}] * 16}


def answering_tokenizer():
    """Most of its tokens are boxed answers, so that a random model is sometimes right and RL has a signal."""
    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "\n", *map(chr, range(32, 127))]
    words += [f"\\boxed{{{number % 2}}} {number}" for number in range(259 - len(words))]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(words[:3])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=words[2])


def test_both_loops_learn_side_by_side(user, cookbook, tmp_path, monkeypatch):
    def load_dataset(name, *_):
        return datasets.DatasetDict(train=datasets.Dataset.from_list(DATA[name]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(model_info, "get_recommended_renderer_name", lambda _: "qwen3_instruct")
    for loop in (sl_loop, rl_loop):
        monkeypatch.setattr(loop, "get_tokenizer", lambda _: answering_tokenizer())

    common = {"base_url": user.server.url, "lora_rank": 4, "save_every": 4, "learning_rate": 1e-2}
    supervised = sl_loop.Config(**common, log_path=str(tmp_path / "sl"), model_name="chat:peft:pissa", batch_size=4)
    reinforced = rl_loop.Config(
        **common,
        log_path=str(tmp_path / "rl"),
        model_name="chat",
        loss_fn="importance_sampling",
        batch_size=2,
        group_size=16,
        max_tokens=1,
    )
    with ThreadPoolExecutor() as pool:
        for running in [pool.submit(sl_loop.main, supervised), pool.submit(rl_loop.main, reinforced)]:
            running.result()

    losses, rewards = logged(tmp_path / "sl", "train_mean_nll"), logged(tmp_path / "rl", "reward/total")
    assert losses[-1] < losses[0] / 2
    assert sum(rewards[-2:]) > sum(rewards[:2])
    final = checkpoint_utils.get_last_checkpoint(supervised.log_path)
    folder = weights.download(tinker_path=final.state_path, output_dir=str(tmp_path / "out"), base_url=user.server.url)
    exported = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_chat_model()), folder)
    assert_same_model(user.service.create_training_client_from_state(final.state_path).result(), exported)
