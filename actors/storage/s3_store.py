"""An object store under an S3 prefix. Endpoint, region and credentials come from the usual AWS configuration."""

import copy
import functools
import io
import os
import random
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from pissa_serve.actors.distributed.refusals import StorageRefusedError
from pissa_serve.actors.storage.s3_client import ATTEMPTS, shared_client
from pissa_serve.actors.storage.store import Bytes, ObjectInfo, ObjectStore, checked_key
from pissa_serve.clients.errors import InvalidRequestError, NotFoundError, PissaError, StorageError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

PART_BYTES = 16 * 2**20
"""Parts are equal, as some stores demand. With S3's 10,000 parts, an object can have 156 GiB."""
PARTS_IN_FLIGHT = 2
UPLOAD_BUFFER_BYTES = (PARTS_IN_FLIGHT + 1) * PART_BYTES
RACE_PAUSE_SECONDS = 0.5
_READ_BYTES = 2**18


class _Exists(StorageError):
    """The object that was to be created does."""


class _Race(StorageError):
    """Another conditional write was under way. It may have failed too, so S3 asks for a retry."""


class _Denied(StorageRefusedError):
    """The credentials lack the right."""


_KINDS: dict[object, type[StorageError]] = {
    "PreconditionFailed": _Exists,
    "ConditionalRequestConflict": _Race,
    "OperationAborted": _Race,
    "AccessDenied": _Denied,
    "403": _Denied,
    "400": StorageRefusedError,  # an answer to HEAD has no other code
    "NoSuchBucket": StorageRefusedError,
    "InvalidRange": StorageRefusedError,
    "InvalidObjectState": StorageRefusedError,
    "PermanentRedirect": StorageRefusedError,
    "InvalidBucketName": StorageRefusedError,
    "KeyTooLongError": StorageRefusedError,
}


class S3Store(ObjectStore):
    """A request is tried five times (or `AWS_MAX_ATTEMPTS`), and an attempt ends after `timeout` silent seconds."""

    remote = True

    def __init__(self, location: str, timeout: float = 30.0) -> None:
        self._bucket, _, prefix = location[len("s3://") :].partition("/")
        if not re.fullmatch(r"[\w.-]{1,255}", self._bucket, re.ASCII):
            raise InvalidRequestError(f"{location} does not name a bucket. Write s3://bucket/prefix.")
        prefix = prefix.rstrip("/")
        self._prefix = f"{checked_key(prefix)}/" if prefix else ""
        self._timeout = timeout
        self.location = f"s3://{self._bucket}/{prefix}".rstrip("/")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    @functools.cached_property
    def _client(self) -> "S3Client":
        return shared_client(self._timeout)

    def at(self, prefix: str) -> "S3Store":
        child = copy.copy(self)
        child._prefix, child.location = f"{self._key(prefix)}/", self.url(prefix)
        if "_client" in vars(self):
            child._client = self._client
        return child

    def size(self, key: str) -> int:
        with self._request("read", key) as client:
            return client.head_object(Bucket=self._bucket, Key=self._key(key))["ContentLength"]

    def read_into(self, key: str, offset: int, buffer: memoryview) -> None:
        from botocore.exceptions import BotoCoreError

        done, end = 0, offset + len(buffer)
        with self._request("read", key) as client:
            # boto3 retries a request, but not a body that breaks off or trickles.
            for _ in range(ATTEMPTS):
                if done == len(buffer):
                    break
                span = f"bytes={offset + done}-{end - 1}"
                answer = client.get_object(Bucket=self._bucket, Key=self._key(key), Range=span)
                with closing(answer["Body"]) as body, suppress(BotoCoreError):
                    if answer["ContentLength"] != len(buffer) - done:
                        raise StorageRefusedError(f"{self.url(key)} ends before byte {end:,}.")
                    deadline = time.monotonic() + self._timeout * (1 + len(buffer) / PART_BYTES)
                    while time.monotonic() < deadline and (data := body.read(_READ_BYTES)):
                        buffer[done : done + len(data)] = data
                        done += len(data)
        if done < len(buffer):
            raise StorageError(f"Cannot read {self.url(key)}: the download stalled or broke off {ATTEMPTS} times.")

    def _write(self, key: str, chunks: Iterable[Bytes]) -> None:
        """Making the chunks may take collectives and a GPU, so that stays on this thread. boto3 reads from a pipe."""
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(PART_BYTES, PARTS_IN_FLIGHT, PART_BYTES, preferred_transfer_client="classic")
        config.max_in_memory_upload_chunks = PARTS_IN_FLIGHT
        reading, writing = os.pipe()
        source = _PipeEnd(reading)
        with ThreadPoolExecutor(1) as thread:
            upload = thread.submit(self._upload, key, source, config)
            with suppress(BrokenPipeError), os.fdopen(writing, "wb") as pipe:  # broken: the upload has failed
                pipe.writelines(chunks)
                source.complete = True
        upload.result()

    def _upload(self, key: str, source: "_PipeEnd", config: Any) -> None:
        token = secrets.token_hex(8)
        try:
            with io.BufferedReader(source) as file, self._request("write", key) as client:
                client.upload_fileobj(file, self._bucket, self._key(key), {"Metadata": {"upload": token}}, None, config)
        except StorageError:
            # A retry is refused if only the answer to the first attempt to complete the upload was lost.
            with suppress(PissaError), self._request("read", key) as client:
                if token in client.head_object(Bucket=self._bucket, Key=self._key(key))["Metadata"].values():
                    return
            raise

    def _abort(self, key: str, upload: str) -> None:
        with self._request("write", key) as client, suppress(client.exceptions.NoSuchUpload):
            client.abort_multipart_upload(Bucket=self._bucket, Key=self._key(key), UploadId=upload)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        with suppress(NotFoundError):  # a second guard, for stores that ignore the condition
            self.size(key)
            return False
        try:
            self._create(key, data, ATTEMPTS)
        except _Exists:
            # It may be our own first attempt, whose answer was lost.
            with suppress(NotFoundError):
                return self.size(key) == len(data) and self.read_range(key, 0, len(data)) == data
            return False
        return True

    def _create(self, key: str, data: bytes, attempts: int) -> None:
        try:
            with self._request("write", key) as client:
                client.put_object(Bucket=self._bucket, Key=self._key(key), Body=data, IfNoneMatch="*")
        except _Race:
            if attempts == 1:
                raise
            time.sleep(random.uniform(0, RACE_PAUSE_SECONDS))
            self._create(key, data, attempts - 1)

    def list(self, *, recursive: bool = True) -> Iterator[ObjectInfo]:
        with self._request("list") as client:
            options: dict[str, Any] = {} if recursive else {"Delimiter": "/"}
            paginator = client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix, **options):
                for item in page.get("Contents", ()):
                    if not item["Key"].endswith("/"):  # consoles make such objects to stand for folders
                        yield ObjectInfo(item["Key"].removeprefix(self._prefix), item["Size"], item["ETag"])

    def delete(self, key: str) -> None:
        with suppress(NotFoundError), self._request("delete", key) as client:
            client.delete_object(Bucket=self._bucket, Key=self._key(key))

    def discard_unfinished(self, keys: Iterable[str]) -> None:
        for key in keys:  # one by one, because MinIO lists uploads only by their exact key
            try:
                with self._request("list the uploads of", key) as client:
                    answer = client.list_multipart_uploads(Bucket=self._bucket, Prefix=self._key(key))
            except _Denied:
                return  # that right covers the whole bucket, so many lack it; a lifecycle rule then does this job
            for upload in answer.get("Uploads", ()):
                if upload["Key"] == self._key(key):
                    self._abort(key, upload["UploadId"])

    def clear(self, keep: str | None = None) -> None:
        for info in list(self.list()):
            if info.key.partition("/")[0] != keep:
                self.delete(info.key)
        for prefix in (self._prefix, ""):  # MinIO lists uploads only by their exact key, or all at once
            with suppress(StorageError), self._request("list the uploads of") as client:
                for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket, Prefix=prefix):
                    for upload in page.get("Uploads", ()):
                        if upload["Key"].startswith(self._prefix):
                            self._abort(upload["Key"].removeprefix(self._prefix), upload["UploadId"])

    def check_writable(self) -> None:
        with self._request("write to") as client:
            upload = client.create_multipart_upload(Bucket=self._bucket, Key=self._key(".probe"))["UploadId"]
        self._abort(".probe", upload)

    def _key(self, key: str) -> str:
        return self._prefix + checked_key(key)

    @contextmanager
    def _request(self, verb: str, key: str | None = None) -> Iterator["S3Client"]:
        from botocore.exceptions import BotoCoreError, ClientError

        url = self.location if key is None else self.url(key)
        try:
            yield self._client
        except ClientError as error:
            code, message = (error.response.get("Error", {}).get(field) for field in ("Code", "Message"))
            if code in ("NoSuchKey", "404"):
                raise NotFoundError(f"{url} does not exist.") from None
            kind = _KINDS.get(code, StorageError)
            raise kind(f"Cannot {verb} {url}: {message or 'the store refused'} ({code}).") from None
        except (BotoCoreError, ValueError) as error:  # ValueError: a malformed endpoint or attempt count
            raise StorageError(f"Cannot {verb} {url}: {error}") from None


class _PipeEnd(io.FileIO):
    """If the writer gives up, this raises in place of ending, so that no part of an object is ever stored."""

    complete = False

    def readinto(self, buffer: Any) -> int:
        if not (size := super().readinto(buffer)) and not self.complete:
            raise EOFError
        return size or 0
