"""Speed, memory and accuracy beside the peers. Run one with `python -m benchmarks.NAME`."""

import os

# PEFT imports bitsandbytes, which on some CPUs would fetch this kernel from the Hub and run it.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
