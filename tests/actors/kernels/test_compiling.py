"""The Triton kernels build for an H100."""

import json
import os
import subprocess
import sys
from pathlib import Path

H100_SHARED_BYTES = 227 * 1024


def test_every_kernel_compiles_for_sm_90_and_fits_its_shared_memory(tmp_path):
    command = [sys.executable, "-m", "tests.actors.kernels.compiling", "90", "bfloat16", "float32", "128"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    products, attention = {"_contract", "_expand", "_accumulate", "_multiply"}, {"_forward", "_attend", "_continue"}
    assert shared.keys() == products | attention | {"_backward_queries", "_backward_keys", "_scan"}
    assert max(shared.values()) <= H100_SHARED_BYTES
