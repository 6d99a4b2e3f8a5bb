"""The peer for training: stock PEFT with one adapter and one AdamW for each tenant, served by turns.

PEFT adapts an expert's gate and up projections as one matrix. It gets twice the rank there, which our two adapters
have between them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import Tensor
from transformers import AutoModelForCausalLM

from pissa_serve.actors.formats.checkpoint import CheckpointReader
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.peft_format import write_adapter
from pissa_serve.actors.formats.peft_layout import peft_layout
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.models.families import read_architecture
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.schemas.training import AdamSettings, Datum


class PeftTenants:
    def __init__(self, model: Any, adam: AdamSettings) -> None:
        self.model = model
        self._optimizers = {
            name: torch.optim.AdamW(
                [p for key, p in model.named_parameters() if "lora_" in key and key.endswith(f".{name}.weight")],
                adam.learning_rate,
                (adam.beta1, adam.beta2),
                adam.eps,
                adam.weight_decay,
                fused=True,
            )
            for name in model.peft_config
        }

    def step(self, name: str, data: Sequence[Datum]) -> Tensor:
        """One tenant's pass and optimizer step, on sequences of one length. Gives the summed loss."""
        if self.model.active_adapter != name:
            self.model.set_adapter(name)
        tokens = torch.tensor([datum.tokens for datum in data], device=self.model.device)
        targets = torch.tensor([datum.targets for datum in data], device=self.model.device)
        logits = self.model(input_ids=tokens, use_cache=False).logits.flatten(0, 1).float()
        loss = torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum")
        loss.backward()
        self._optimizers[name].step()
        self._optimizers[name].zero_grad()
        return loss.detach()


def with_new_adapters(model: str, dtype: str, names: Sequence[str], rank: int) -> Any:
    """The model with plain LoRA on every projection, on the GPU if there is one."""
    base: Any = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    if any(name.endswith("experts.gate_up_proj") for name, _ in base.named_parameters()):
        config = LoraConfig(
            r=rank,
            lora_alpha=rank,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
            rank_pattern={"experts.gate_up_proj": 2 * rank},
            alpha_pattern={"experts.gate_up_proj": 2 * rank},
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base.to(device)
    with torch.device(device):  # drawing the experts' factors on the CPU would take longer than the measurement
        adapted = get_peft_model(base, config, names[0])
        for name in names[1:]:
            adapted.add_adapter(name, config)
    return adapted


def with_our_starts(model: str, checkpoints: dict[str, Path]) -> Any:
    """The model in fp32 with an adapter for each untrained checkpoint. PiSSA's must all be the same."""
    folders = {name: _as_peft_adapter(model, checkpoint) for name, checkpoint in checkpoints.items()}
    adapted = with_saved_adapters(model, folders)
    name, checkpoint = next(iter(checkpoints.items()))
    if read_index(open_store(str(checkpoint))).init == "pissa":
        _leave_residual(adapted, name)
    return adapted


def with_saved_adapters(model: str, folders: dict[str, Path]) -> Any:
    """The model in fp32 with adapters that we wrote, ready to be trained as we train them."""
    first, *others = folders
    base = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    adapted = PeftModel.from_pretrained(base, folders[first], first, is_trainable=True)
    for name in others:
        adapted.load_adapter(folders[name], name, is_trainable=True)
    for layer in adapted.modules():
        if isinstance(layer, ParamWrapper) and layer.parameter_name == "gate_up_proj":
            for b in layer.lora_B.parameters():
                b.requires_grad_().register_post_accumulate_grad_hook(_keep_gate_and_up_apart)
    adapted.set_adapter(first)
    return adapted


def _keep_gate_and_up_apart(b: Tensor) -> None:
    """Two adapters are one whose B is block-diagonal. Without gradients, the other two blocks stay zero."""
    assert b.grad is not None
    rows, columns = (size // 2 for size in b.shape)
    b.grad[:rows, columns:] = 0
    b.grad[rows:, :columns] = 0


def _as_peft_adapter(model: str, checkpoint: Path) -> Path:
    """The factors themselves. An export would hold their difference from the start."""
    source, store = resolve_source(model), open_store(str(checkpoint))
    index, folder = read_index(store), checkpoint.with_name(f"{checkpoint.name}-peft")
    projections = read_architecture(source.config, source.shapes).projections
    layout = peft_layout(source, projections, index.settings, base=model)
    write_adapter(open_store(str(folder)), layout, CheckpointReader(store, index).read)
    return folder


@torch.no_grad()
def _leave_residual(model: Any, name: str) -> None:
    """What PEFT's own PiSSA does after its SVD. It cannot do so for fused experts."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            weight = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
            weight -= layer.get_delta_weight(name)
