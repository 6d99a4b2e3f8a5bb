"""The README of an export: what it is, and the command that serves this very export."""

from pissa_serve.actors.formats.engines import cookbook
from pissa_serve.actors.formats.engines.lora import Lora
from pissa_serve.actors.formats.engines.sglang import SglangAdapter
from pissa_serve.actors.formats.engines.vllm import vllm_command, vllm_layout
from pissa_serve.actors.formats.peft_layout import PeftLayout
from pissa_serve.actors.formats.peft_names import tower_warning
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.checkpoints import Engine

_NOTES: dict[Engine, str] = {
    "vllm": "Then ask for the model `adapter`.",
    "sglang": "Then ask for the model `MODEL:adapter`.",
    "llama.cpp": "`MODEL.gguf` is the original model, as llama.cpp's `convert_hf_to_gguf.py` writes it.",
}
_LOAD_WITH_PEFT = """\
```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("THIS_FOLDER")
```"""
_MERGE_A_TIED_HEAD = """\
**This adapter changes an output head that is tied to the embeddings.** PEFT's merge would change those too, and give
another model. Export a merged model, or untie the head first:

```python
import torch

head = model.get_output_embeddings().get_base_layer()
head.weight = torch.nn.Parameter(head.weight.detach().clone())
model = model.merge_and_unload()
```"""
_BUILD_WITH_THE_COOKBOOK = """\
Give this folder as `adapter_path` to `weights.build_hf_model` or `weights.build_lora_adapter`, and the original model
as `base_model`."""
_BUILD_A_TIED_HEAD = """\
**`build_hf_model` cannot untie the output head, which this adapter changes.** Give it a copy of the model whose head
is untied. Given the original, it fails, or writes a model that is not the trained one."""
_EXPERTS_ONE_BY_ONE = """\
**PEFT would drop the experts from what `build_lora_adapter` writes for this model.** To serve an adapter, export it for
the engine that is to load it."""
_EXPERTS_FOR_THE_COOKBOOK = """\
Its weight tools refuse the experts in these files. Export the adapter with `engine="tinker-cookbook"`, which in the
Tinker SDK is `save_weights_external("NAME,engine=tinker-cookbook")`."""


def adapter_readme(rank: int, step: int | None, fingerprint: str, usage: str) -> bytes:
    return f"""\
# LoRA adapter

An ordinary LoRA of rank {rank}{_after(step)}. **Load it onto the original model,** never onto a PiSSA
residual. `base_model.json` names that model; its weights have the fingerprint `{fingerprint}`.

{usage}
""".encode()


def merged_readme(step: int | None, fingerprint: str) -> bytes:
    return f"""\
# Merged model

A whole model with its adapter merged in{_after(step)}. Load or serve it like the original, whose licence applies
and whose weights have the fingerprint `{fingerprint}`. It needs no adapter flags.
""".encode()


def engine_usage(engine: Engine, command: str) -> str:
    return f"```sh\n{command}\n```\n\n{_NOTES[engine]}"


def peft_usage(lora: Lora, layout: PeftLayout) -> str:
    parts = [_LOAD_WITH_PEFT, tower_warning(lora.projections)]
    if lora.adapts_tied_head:
        parts.append(_MERGE_A_TIED_HEAD)
    if lora.adapts_experts and lora.settings.expert_sharing == "outer":
        parts.append("A layer's experts have one factor in common. PEFT gives each a copy, and would train them apart.")
    parts += ["## vLLM", _as_it_is("vllm", lora, layout), "## SGLang", _as_it_is("sglang", lora, layout)]
    if lora.family in cookbook.FAMILIES:
        parts += ["## tinker-cookbook", _EXPERTS_FOR_THE_COOKBOOK if lora.adapts_experts else cookbook_usage(lora)]
    return "\n\n".join(part for part in parts if part)


def cookbook_usage(lora: Lora) -> str:
    parts = [_BUILD_WITH_THE_COOKBOOK]
    if lora.adapts_tied_head:
        parts.append(_BUILD_A_TIED_HEAD)
    if lora.adapts_experts and lora.family in cookbook.EXPERTS_LOST_IN_PEFT:
        parts.append(_EXPERTS_ONE_BY_ONE)
    return "\n\n".join(parts)


def _as_it_is(engine: Engine, lora: Lora, layout: PeftLayout) -> str:
    """A command only if the export for that engine would hold the same tensors."""
    try:
        if engine == "vllm":
            same, command = vllm_layout(lora).specs == layout.specs, vllm_command(lora, layout)
        else:
            adapter = SglangAdapter(lora)
            same, command = adapter.reads(layout), adapter.command
    except InvalidRequestError as refusal:
        return str(refusal)
    if same:
        return engine_usage(engine, command)
    return f'Do not give it these files: it needs another layout. Export the adapter with `engine="{engine}"`.'


def _after(step: int | None) -> str:
    return "" if step is None else f", after {step} optimizer step{'' if step == 1 else 's'}"
