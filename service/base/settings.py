"""The server's configuration: flags, over PISSA_* variables, over a TOML file."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.base import Location
from pissa_serve.clients.schemas.keys import KEY_PATTERN
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.toml_file import read_settings


def _as_list(value: Any) -> Any:
    """A variable holds a list as JSON, or with commas."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.lstrip().startswith("[") else [v.strip() for v in value.split(",") if v.strip()]


Place = Annotated[Location, AfterValidator(lambda location: open_store(location).location)]
"""An absolute folder or an `s3://` prefix."""
Places = Annotated[tuple[Place, ...], NoDecode, BeforeValidator(_as_list)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PISSA_", env_ignore_empty=True, frozen=True, extra="forbid")

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=1, le=65535)
    data_dir: Path = Path("pissa-data")
    api_key: SecretStr | None = None
    store: Place | None = None
    database_url: SecretStr | None = None
    api_replicas: int = Field(1, ge=1, le=64)

    allow_hub: Annotated[tuple[Location, ...], NoDecode, BeforeValidator(_as_list)] = ()
    allow_read: Places = ()
    allow_write: Places = ()

    max_body_bytes: int = Field(16 * 2**20, ge=1024)
    max_unfinished_jobs: int = Field(1000, ge=1)
    max_running_jobs: int = Field(4, ge=1)
    max_job_attempts: int = Field(3, ge=1)
    max_adapters: int = Field(1000, ge=1)
    max_stored_bytes: int = Field(2**40, ge=1)
    max_result_bytes: int = Field(64 * 2**30, ge=1)
    max_queued_tokens: int = Field(2**24, ge=1)
    max_queued_requests: int = Field(10_000, ge=1)

    result_seconds: float = Field(86_400, ge=1, le=1e9)
    sampler_seconds: float = Field(3600, ge=1, le=1e9)
    log_days: int = Field(7, ge=0, le=36_500)
    drain_seconds: float = Field(30, ge=0, le=1e6)

    pools: tuple[PoolRequest, ...] = ()

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111 (Path raises for an unknown user)

    @field_validator("api_key")
    @classmethod
    def _sendable(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        if not re.fullmatch(KEY_PATTERN, text := key.get_secret_value().strip()):
            raise ValueError("a key is 1 to 256 ASCII characters without spaces")
        return SecretStr(text)

    @property
    def store_location(self) -> str:
        return self.store or str(self.data_dir / "store")

    def home(self, tenant: str) -> str:
        """A tenant's own part of the store."""
        return f"{self.store_location}/tenants/{tenant}"

    def checkpoint(self, tenant: str, checkpoint_id: str) -> str:
        return f"{self.home(tenant)}/checkpoints/{checkpoint_id}"

    def snapshots(self, tenant: str, adapter_id: str) -> str:
        """Outside the tenant's home, where an init job could write."""
        return f"{self.store_location}/snapshots/{tenant}/{adapter_id}"


def load_settings(config: Path | None, **flags: Any) -> Settings:
    """A flag that was not given is None."""
    return merge_settings(read_settings(config) if config else {}, **flags)


def merge_settings(written: dict[str, Any], **flags: Any) -> Settings:
    values = written | EnvSettingsSource(Settings)()
    if unknown := values.keys() - Settings.model_fields.keys():  # BaseSettings would take `_env_file` as its own
        raise InvalidRequestError(f"{min(unknown)} is not a known setting.")
    return validated(Settings, values | {name: value for name, value in flags.items() if value is not None})
