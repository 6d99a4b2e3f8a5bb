"""vLLM parses the README's command, builds its model and puts the adapter in a slot. No kernel runs."""

# ruff: noqa: E402
from tests.engines.without_a_gpu import stand_in_for

stand_in_for(
    *("cv2", "llguidance", "mistral_common", "openai_harmony", "oss_harmony", "partial_json_parser"),
    *("torchvision", "xgrammar"),
)

import torch
import vllm.model_executor.models.transformers  # noqa: F401  (slow, so it is imported before the forks)
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.layers import FusedMoEWithLoRA, LogitsProcessorWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import RoutedExperts, TritonExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.engines.loaded import largest_error, trained_changes

PROGRAM = "vllm"
_HERE = ["--skip-tokenizer-init", "--enforce-eager", "--dtype", "float32", "--language-model-only"]

registry._run_in_subprocess = lambda inspect: inspect()  # another process would lack the stand-ins
TritonExperts._supports_current_device = staticmethod(lambda: True)  # the only experts that take adapters
_parser = EngineArgs.add_cli_args(FlexibleArgumentParser())


@torch.no_grad()
def check(adapter, command, scratch):
    _, serve, model_path, *flags, lora_modules, named_folder = command
    assert (serve, lora_modules) == ("serve", "--lora-modules")
    arguments = _parser.parse_args(["--model", model_path, *flags, *_HERE])
    config = EngineArgs.from_cli_args(arguments).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{scratch}/group", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        trained = trained_changes(model, adapter)
        for module in model.modules():
            if isinstance(module, RoutedExperts):
                module.quant_method._init_moe_kernel(module)
        worker = WorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        worker.create_lora_manager(model, config)
        name, folder = named_folder.split("=", 1)
        assert worker.add_adapter(LoRARequest(name, 1, folder))
    applied, head = {}, None
    for module in worker._adapter_manager.modules.values():
        if isinstance(module, LogitsProcessorWithLoRA):
            head = module.lora_b_stacked[0, 0] @ module.lora_a_stacked[0, 0]
        elif isinstance(module, FusedMoEWithLoRA):
            experts = module.base_layer.routed_experts
            applied[experts.w13_weight] = _product(module.w13_lora_a_stacked, module.w13_lora_b_stacked)
            applied[experts.w2_weight] = _product(module.w2_lora_a_stacked, module.w2_lora_b_stacked)
        elif not isinstance(module, VocabParallelEmbeddingWithLoRA) and module.base_layer.weight.ndim == 2:
            applied[module.base_layer.weight] = _product(module.lora_a_stacked, module.lora_b_stacked)[0]
    return largest_error(adapter, trained, applied, head)


def _product(a_slices, b_slices):
    """Of the first slot. The scale is already in B."""
    return torch.cat([b[0] @ a[0] for a, b in zip(a_slices, b_slices, strict=True)], -2)
