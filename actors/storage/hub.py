"""A model repository on the Hugging Face Hub, pinned to one commit."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pissa_serve.actors.distributed.pulse import excused
from pissa_serve.actors.storage.folder_store import FolderStore
from pissa_serve.actors.storage.store import MAX_DOCUMENT_BYTES
from pissa_serve.clients.errors import ModelError, PissaError, StorageError

TIMEOUT_SECONDS = 30
ATTEMPTS = 5
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 1, 20
PASSING = {429: "too many requests", 500: "failing", 502: "unavailable", 503: "unavailable", 504: "timed out"}
Result = TypeVar("Result")


@dataclass(frozen=True)
class HubRepository:
    """Reads like an object store. A file is downloaded to this machine's Hugging Face cache when it is first read."""

    location: str
    commit: str
    sizes: dict[str, int | None]
    """Every file. Mirrors may leave out the sizes."""
    snapshot: Path | None = None
    """The commit's folder in the cache of the machine that opened the repository."""
    remote = False

    def url(self, key: str) -> str:
        return f"{self.location}/{key}"

    def size(self, key: str) -> int:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if cached := self._cached(key):
            return cached.stat().st_size
        url = hf_hub_url(self.location, key, revision=self.commit)
        size = self.sizes[key] or self._ask(lambda: get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).size)
        return self.download(key).size(key) if size is None else size

    def read(self, key: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        return self.download(key).read(key, limit)

    def read_into(self, key: str, offset: int, buffer: memoryview) -> None:
        self.download(key).read_into(key, offset, buffer)

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        """Meant for headers: the file is fetched up to the range's end, and not kept."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        if cached := self._cached(key):
            return FolderStore(cached.parent).read_range(cached.name, offset, size)
        url, end = hf_hub_url(self.location, key, revision=self.commit), offset + size
        headers = build_hf_headers() | {"Range": f"bytes=0-{end - 1}"}

        def read() -> bytes:
            data = bytearray()
            with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as answer:
                hf_raise_for_status(answer)
                for chunk in answer.iter_bytes():  # a mirror may ignore the range and send everything
                    data += chunk
                    if len(data) >= end:
                        break
            return bytes(data[offset:end])

        return self._ask(read)

    def download(self, key: str) -> FolderStore:
        """Bring a file into this machine's cache, and return the commit's folder there."""
        if self.snapshot and os.path.isfile(self.snapshot / key):  # noqa: PTH113 (Path's can raise)
            return FolderStore(self.snapshot)  # spares a rank the import below
        from huggingface_hub import hf_hub_download

        with excused():
            path = self._cached(key) or self._ask(lambda: hf_hub_download(self.location, key, revision=self.commit))
        return FolderStore(Path(path).parents[key.count("/")])

    def _ask(self, request: Callable[[], Result]) -> Result:
        return _ask_hub(self.location, self.commit, request)

    def _cached(self, key: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.location, key, revision=self.commit)
        return Path(path) if isinstance(path, str) else None


def open_repository(name: str, revision: str | None) -> HubRepository:
    """Pin a branch or tag to its commit."""
    from huggingface_hub import HfApi, hf_hub_download

    def pin() -> HubRepository:
        info = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        if "config.json" not in sizes:
            return HubRepository(name, str(info.sha), sizes)
        # Only a download by branch or tag tells the cache which commit that is.
        snapshot = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        return HubRepository(name, str(info.sha), sizes, snapshot.with_name(str(info.sha)))

    return _ask_hub(name, revision, pin)


def cached_repository(name: str, revision: str | None) -> HubRepository | None:
    """As much of it as this machine has."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
        return None
    snapshot = Path(cached).parent
    return HubRepository(name, snapshot.name, {file.key: file.size for file in FolderStore(snapshot).list()}, snapshot)


def _ask_hub(name: str, revision: str | None, request: Callable[[], Result]) -> Result:
    attempt = 1
    while True:
        try:
            return request()
        except PissaError:
            raise
        except Exception as error:  # the HTTP library beneath huggingface_hub, and so its errors, vary by release
            answer = _answer_in(error)
            if answer is None or answer.status_code not in PASSING or attempt == ATTEMPTS:
                raise _explained(name, revision, error) from None
        asked = answer.headers.get("Retry-After", "")
        pause = int(asked) if asked.isdecimal() else FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)
        time.sleep(min(pause, MAX_PAUSE_SECONDS))
        attempt += 1


def _answer_in(error: Exception) -> Any:
    """A download wraps the Hub's answer in an error about its cache."""
    answers = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((answer for answer in answers if answer is not None), None)


def _explained(name: str, revision: str | None, error: Exception) -> PissaError:
    from huggingface_hub import errors

    status = getattr(_answer_in(error), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{name} is gated. Accept its terms on the Hub, and set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{name} has no revision {revision!r} on the Hub.")
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return ModelError(
            f"{name} is neither a folder nor a model that the Hub lets you read. A private one needs HF_TOKEN."
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    if status in PASSING:
        advice = " With HF_TOKEN set, it allows more." if status == 429 else ""
        cause = f"it answered {status} ({PASSING[status]}) {ATTEMPTS} times. Try again later.{advice}"
    return StorageError(f"Cannot fetch {name} from the Hub: {cause}")
