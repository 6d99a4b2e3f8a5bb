"""What all schemas share."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    StringConstraints,
    model_serializer,
    model_validator,
)

MAX_KEYS = 1000


def _few_keys(value: Any) -> Any:
    """pydantic describes every bad key, and millions of them would stall the server."""
    if isinstance(value, dict) and len(value) > MAX_KEYS:
        raise ValueError(f"there are {len(value):,} keys, far more than any request has")
    return value


def at_most(limit: int) -> BeforeValidator:
    """For every list, after its `max_length`. pydantic would first describe each bad item, however many there are."""

    def check(items: Any) -> Any:
        if isinstance(items, list | tuple) and len(items) > limit:
            raise ValueError(f"there are {len(items):,} items, and at most {limit:,} are allowed")
        return items

    return BeforeValidator(check)


DType = Literal["float32", "bfloat16", "float16"]
Location = Annotated[str, StringConstraints(min_length=1, max_length=2048, pattern=r"^[^\x00-\x1f]+$")]
"""A Hub id, a folder or an `s3://` prefix."""
Name = Annotated[str, StringConstraints(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
"""A user's label for something. It never becomes part of a path."""
Metadata = Annotated[
    dict[Name, Annotated[str, StringConstraints(max_length=4096)]], Field(max_length=64), BeforeValidator(_few_keys)
]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Schema(BaseModel):
    """An input. Unknown keys are refused, so that no setting is ever ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    _check_keys = model_validator(mode="before")(_few_keys)


ADDED = "added since the first release"
"""Marks a field of a `GrownSchema`, as in `Annotated[int, ADDED]`."""


class GrownSchema(Schema):
    """An input that older releases read too. They refuse keys they do not know, so unused new ones are not written."""

    @property
    def uses_additions(self) -> bool:
        return any(self._additions().values())

    def _additions(self) -> dict[str, bool]:
        """Whether each added field differs from its default."""
        added = {name: field for name, field in type(self).model_fields.items() if ADDED in field.metadata}
        return {name: getattr(self, name) != field.default for name, field in added.items()}

    @model_serializer(mode="wrap")
    def _without_unused_additions(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """Without a return type, the schema stays that of the fields."""
        used = self._additions()
        return {name: value for name, value in serialize(self).items() if used.get(name, True)}


class Answer(BaseModel):
    """An output. Unknown keys are dropped, so that an older client can read a newer server's answers."""

    model_config = ConfigDict(frozen=True, extra="ignore")


Item = TypeVar("Item", bound=Answer)


class Page(Answer, Generic[Item]):
    items: tuple[Item, ...] = Field(description="Newest first.")
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")
