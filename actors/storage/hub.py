"""A model repository on the Hugging Face Hub, pinned to one commit."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pissa_serve.actors.storage.folder_store import FolderStore
from pissa_serve.actors.storage.store import MAX_DOCUMENT_BYTES
from pissa_serve.clients.errors import ModelError, PissaError, StorageError

TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class HubRepository:
    """Reads like an object store, from the Hugging Face cache where it can."""

    location: str
    commit: str
    sizes: dict[str, int | None]
    """Every file. Mirrors may leave out the sizes."""
    snapshot: Path | None = None
    """The commit's folder in the cache of the machine that opened the repository."""

    def url(self, key: str) -> str:
        return f"{self.location}/{key}"

    def size(self, key: str) -> int:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if cached := self._cached(key):
            return cached.stat().st_size
        with _explained(self.location, self.commit):
            url = hf_hub_url(self.location, key, revision=self.commit)
            size = self.sizes[key] or get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).size
        return self.download([key]).size(key) if size is None else size

    def read(self, key: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        return self.download([key]).read(key, limit)

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        """Meant for headers: the file is fetched up to the range's end, and not kept."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        if cached := self._cached(key):
            return FolderStore(cached.parent).read_range(cached.name, offset, size)
        url, end = hf_hub_url(self.location, key, revision=self.commit), offset + size
        headers = build_hf_headers() | {"Range": f"bytes=0-{end - 1}"}
        data = bytearray()
        with (
            _explained(self.location, self.commit),
            get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as answer,
        ):
            hf_raise_for_status(answer)
            for chunk in answer.iter_bytes():  # a mirror may ignore the range and send everything
                data += chunk
                if len(data) >= end:
                    break
        return bytes(data[offset:end])

    def download(self, keys: Collection[str]) -> FolderStore:
        """Bring files into this machine's cache, and return the folder that has them."""
        if self.snapshot and all(os.path.isfile(self.snapshot / key) for key in keys):  # noqa: PTH113 (Path's can raise)
            return FolderStore(self.snapshot)  # spares a rank the import below
        from huggingface_hub import hf_hub_download

        with _explained(self.location, self.commit):
            paths = {key: hf_hub_download(self.location, key, revision=self.commit) for key in keys}
        key, path = paths.popitem()
        return FolderStore(Path(path).parents[key.count("/")])

    def _cached(self, key: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.location, key, revision=self.commit)
        return Path(path) if isinstance(path, str) else None


def open_repository(name: str, revision: str | None) -> HubRepository:
    """Pin a branch or tag to its commit. When the Hub cannot be reached, a cached copy serves."""
    from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache

    try:
        with _explained(name, revision):
            info = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
            sizes = {file.rfilename: file.size for file in info.siblings or ()}
            if "config.json" not in sizes:
                return HubRepository(name, str(info.sha), sizes)
            # Only a download by branch or tag tells the cache which commit that is.
            snapshot = Path(hf_hub_download(name, "config.json", revision=revision)).parent
            return HubRepository(name, str(info.sha), sizes, snapshot.with_name(str(info.sha)))
    except StorageError:
        if not isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            raise
        snapshot = Path(cached).parent
        sizes = {file.key: file.size for file in FolderStore(snapshot).list()}
        return HubRepository(name, snapshot.name, sizes, snapshot)


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except PissaError:
        raise
    except errors.GatedRepoError:
        raise ModelError(f"{name} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{name} has no revision {revision!r} on the Hub.") from None
    except Exception as error:  # the HTTP library beneath huggingface_hub, and so its errors, vary by release
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            raise ModelError(
                f"{name} is neither a folder nor a model that the Hub lets you read. A private one needs HF_TOKEN."
            ) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StorageError(f"Cannot fetch {name} from the Hub: {cause}") from None
