"""Verified init jobs on real weights, by the `pissa init` command.

    python -m benchmarks.real_models

They write to a MinIO server that is started for them, so `minio` must be on the PATH.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.matrices import GRANITE, SMOLLM2
from benchmarks.timing import print_table
from pissa_serve.actors.storage.store import open_store
from tests.pissa_server import pissa
from tests.s3 import running_minio

JOBS = [(SMOLLM2, "--rank 32 --dtype float32 --tp 3 --pp 2"), (GRANITE, "--rank 16 --ep 2")]


def rows() -> Iterator[list[object]]:
    for model, flags in JOBS:
        output, start = f"s3://models/{model}", time.monotonic()
        done = pissa("init", model, *flags.split(), "--output", output)
        assert done.returncode == 0, done.stderr
        seconds, manifest = time.monotonic() - start, json.loads(open_store(output).read("manifest.json"))
        checked, size = manifest["verification"], sum(file["size"] for file in manifest["files"].values())
        yield [
            f"{model.partition('/')[2]}, `{flags}`",
            f"{len(manifest['matrices']):,}",
            f"{size / 1e9:.1f} GB",
            f"{checked['mean_error']:.2g}",
            f"{checked['noise']:.2g}" if checked["noise"] else "",
            f"{seconds:.0f} s",
            ", ".join(f"{stage} {time:.0f}" for stage, time in manifest["seconds"].items() if time >= 0.5),
        ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, running_minio(Path(folder)) as client:
        client.create_bucket(Bucket="models")
        header = ["Job", "Matrices", "Written", "Mean error", "bf16's noise", "Time", "Stages"]
        print_table("Verified jobs, to S3", header, rows())
