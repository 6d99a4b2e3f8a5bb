"""What a GPU rank settles before CUDA starts."""

import os

import ray

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def prepare_gpu() -> int | None:
    """Set this actor's environment, and give the number by which torch knows its GPU. None if Ray gave it no GPU."""
    if not (assigned := ray.get_gpu_ids()):
        return None
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Transformer Engine's fp32 products would keep only 10 bits
    if not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        os.environ[ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"  # passes of many sizes fragment fixed ones
    # Ray shows an actor only its own GPU, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES leaves it the node's.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(str(assigned[0])) if visible else int(assigned[0])
