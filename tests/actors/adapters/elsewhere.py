"""Adapters that stock PEFT trains, as a user would without us."""

import functools
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.actors.pissa.jobs import TOKENS, init, load_model
from tests.tiny_models import tiny_model

_FOLDER = TemporaryDirectory(prefix="elsewhere-")


@functools.cache
def artifact(family, seed=0, **settings):
    """Shared by all tests."""
    output = Path(_FOLDER.name, str(len(list(Path(_FOLDER.name).iterdir()))))
    init(tiny_model(family, seed=seed), output, verify=False, **settings)
    return output


def on_residual(job):
    return PeftModel.from_pretrained(load_model(job / "residual"), job / "adapter", is_trainable=True)


def by_peft(model, **config):
    torch.manual_seed(0)
    return get_peft_model(load_model(model), LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))


def trained(model, output, steps=3, rate=0.01):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, weight_decay=0)
    for _ in range(steps):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(output)
    return model.eval()


def reconfigured(adapter, output=None, **changes):
    """The adapter, or a copy of it, with other fields in its configuration."""
    config = (shutil.copytree(adapter, output) if output else adapter) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return config.parent
