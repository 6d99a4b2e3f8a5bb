"""A model as far as its config.json tells."""

from dataclasses import dataclass
from typing import Any, get_args

from pissa_serve.actors.formats.documents import parse_object
from pissa_serve.actors.formats.quantization import read_scheme, without_scheme
from pissa_serve.actors.formats.source import CONFIG, MAX_CONFIG_BYTES, is_hub_id
from pissa_serve.actors.models.families import describe
from pissa_serve.actors.storage.hub import HubRepository, cached_repository, open_repository
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import InvalidRequestError, ModelError, NotFoundError, StorageError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.service.base.memory.costs import Base


@dataclass(frozen=True)
class Model:
    base: Base
    model_type: str
    quantization: str | None
    context: int | None


def read_model(name: str, revision: str | None, dtype: DType | None) -> Model:
    stored = _read_config(name, revision)
    scheme, config = read_scheme(stored, name), without_scheme(stored)
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    stated = [part.get(key) for part in (config, text) for key in ("dtype", "torch_dtype")]
    known = [each for value in stated for each in get_args(DType) if each == value]
    held: DType = dtype or (known[0] if known else "bfloat16" if scheme else "float32")
    if architecture := describe(config):
        base, context = Base(architecture, held), text.get("max_position_embeddings")
    else:
        base, context = _whole(config, held)
    positions = context if isinstance(context, int) and context > 0 else None
    return Model(base, config["model_type"], scheme.format if scheme else None, positions)


def _whole(config: dict[str, Any], dtype: DType) -> tuple[Base, int | None]:
    """An empty model's own tensors stand for the checkpoint's."""
    from pissa_serve.actors.models.transformers.discovery import empty_model
    from pissa_serve.actors.models.transformers.outline import read_whole_model

    model = empty_model(config)
    outline = read_whole_model(config, {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()})
    visited = getattr(model.config.get_text_config(decoder=True), "num_experts_per_tok", None)
    elements = sum(parameter.numel() for parameter in model.parameters())
    return Base(outline, dtype, elements, visited if isinstance(visited, int) else 2), outline.context


def _read_config(name: str, revision: str | None) -> dict[str, Any]:
    files = _open(name, revision)
    try:
        config = parse_object(files.read(CONFIG, MAX_CONFIG_BYTES), files.url(CONFIG), ModelError)
    except NotFoundError:
        raise ModelError(
            f"There is no {files.url(CONFIG)}. Name a Hub id, or a folder or s3:// prefix that holds one."
        ) from None
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f"{files.url(CONFIG)} does not name a model_type.")
    return config


def _open(name: str, revision: str | None) -> ObjectStore | HubRepository:
    if not is_hub_id(name):
        if revision is not None:
            raise InvalidRequestError(f"A revision was given, but {name} is not a Hub model.")
        return open_store(name)
    try:
        return open_repository(name, revision)
    except StorageError:
        if cached := cached_repository(name, revision):
            return cached
        raise
