"""SGLang parses the README's command, builds its model and puts the adapter in a slot. No kernel runs."""

# ruff: noqa: E402
from tests.engines.without_a_gpu import stand_in_for

stand_in_for(
    *("IPython", "cv2", "flashinfer", "openai_harmony", "oss_harmony", "partial_json_parser", "sgl_kernel"),
    *("torchvision", "tvm_ffi", "xgrammar"),
)

import itertools

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_loader.loader import _initialize_model
from sglang.srt.models.registry import ModelRegistry  # noqa: F401  (slow, so it is imported before the forks)
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import prepare_server_args

from tests.engines.loaded import largest_error, trained_changes

PROGRAM = "sglang"
_HERE = ["--device", "cpu", "--dtype", "float32", "--disable-radix-cache", "--log-level", "error"]


class _Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "pin_memory"})


@torch.no_grad()
def check(adapter, command, scratch):
    assert command[1] == "serve"
    arguments = prepare_server_args([*command[2:], *_HERE])
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    init_distributed_environment(1, 0, f"file://{scratch}/group", 0, "gloo")
    initialize_model_parallel()
    config, (name, folder) = ModelConfig.from_server_args(arguments), command[-1].split("=", 1)
    reference = LoRARef(lora_name=name, lora_path=folder, pinned=False)
    with _Unpinned():
        model = _initialize_model(config, LoadConfig())
        trained = trained_changes(model, adapter)
        manager = LoRAManager(
            *(model, config.hf_config, 2, LoadConfig(), torch.float32, arguments),
            max_lora_rank=arguments.max_lora_rank,
            lora_paths=[reference],
        )
        manager.fetch_new_loras({reference.lora_id})
    slot, scale = manager.memory_pool.get_buffer_id(reference.lora_id), manager.loras[reference.lora_id].scaling
    applied, head = {}, None
    for module in (module for layer in manager.lora_modules for module in layer.values()):
        base = module.base_layer
        if isinstance(module, FusedMoEWithLoRA):  # their scale is already in B
            a, b = module.gate_up_lora_a_weights[slot], module.gate_up_lora_b_weights[slot]
            applied[base.w13_weight] = _product(a, b, [0, b.shape[1] // 2, b.shape[1]])
            applied[base.w2_weight] = module.down_lora_b_weights[slot] @ module.down_lora_a_weights[slot]
        else:
            a, b = module.lora_a[slot], module.lora_b[slot]
            applied[base.weight] = scale * _product(a, b, module.lora_offsets)
    if module := manager.lm_head_module:
        head = scale * module.lm_head_B_buffer[slot] @ module.lm_head_A_buffer[slot]
    return largest_error(adapter, trained, applied, head)


def _product(a, b, offsets):
    """Projections that are computed as one have their As one after another, and their Bs between these offsets."""
    rows = [b[..., start:stop, :] for start, stop in itertools.pairwise(offsets)]
    return torch.cat([part @ a_part for part, a_part in zip(rows, a.split(b.shape[-1], -2), strict=True)], -2)
