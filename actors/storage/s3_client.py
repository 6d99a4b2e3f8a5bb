"""The boto3 client that a process's S3 stores share.

A new client takes a tenth of a second, asks for credentials and opens its own connections, and a server opens a store
for each snapshot, checkpoint and download.
"""

import functools
import os
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

ATTEMPTS = 5
CONNECTIONS = 64
RENEWAL_SECONDS = 60
"""boto3 reads the AWS configuration files only once for a client, and operators replace the keys in them."""


def shared_client(timeout: float) -> "S3Client":
    variables = frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    return _client(timeout, renewed_with=(variables, os.getpid(), time.monotonic() // RENEWAL_SECONDS))


@functools.lru_cache(maxsize=2)
def _client(timeout: float, renewed_with: object) -> "S3Client":
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=min(timeout, 5.0),
        read_timeout=timeout,
        max_pool_connections=CONNECTIONS,
        retries={"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", ATTEMPTS))},
        # Several compatible stores reject boto3's default checksums, or store them as data.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config)
