"""The JSON bodies of OpenAI's clients. A setting that cannot be honoured is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, StrictInt, model_validator

from pissa_serve.clients.schemas.base import Location, Name, Schema, at_most
from pissa_serve.clients.schemas.sampling import MAX_TOP_LOGPROBS, StopString
from pissa_serve.clients.schemas.training import MAX_SEQUENCE_TOKENS, Item, Listed

MAX_CHOICES = 1024
"""Of all a request's prompts together."""
MAX_ITEMS = 4096
MAX_STOPS = 64


def _only(*honoured: object, advice: str = "") -> AfterValidator:
    """For a setting of which only the values that ask for nothing can be served."""

    def check(value: Any) -> Any:
        if value not in honoured:
            raise ValueError(f"this value is not supported. {advice}".rstrip(". "))
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Many = Annotated[Listed[Item], Field(max_length=MAX_ITEMS), at_most(MAX_ITEMS)]
Stops = Annotated[Listed[StopString], Field(max_length=MAX_STOPS), at_most(MAX_STOPS), BeforeValidator(_as_list)]
NewTokens = Annotated[int, Field(ge=0, le=MAX_SEQUENCE_TOKENS)]
Alternatives = Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Label = Annotated[str, Field(max_length=512, description="Changes no answer, and is not kept.")]


class Body(Schema):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """In this protocol, null asks for the default."""
        if not isinstance(given, dict) or len(given) > MAX_ITEMS:
            return given
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Annotated[bool, _only(False)] = False


class SamplingBody(Body):
    model: Location = Field(description="A pool's model, an adapter or a checkpoint, as /v1/models names them.")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1.0, ge=0, le=1000)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31, description="Not OpenAI's. 0 and -1 turn it off.")
    ignore_eos: bool = Field(False, description="Not OpenAI's. Go on past the model's end-of-sequence tokens.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: Label | None = None

    frequency_penalty: Annotated[float, _only(0)] = 0
    presence_penalty: Annotated[float, _only(0)] = 0
    logit_bias: Annotated[Any, _only({})] = None

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream")
        return self


def _as_prompts(value: Any) -> list[str | list[int]]:
    """Checked by hand: pydantic would describe the failure of each of the four forms."""
    one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    prompts = [value] if one else value
    if not isinstance(prompts, list) or not 0 < len(prompts) <= MAX_CHOICES:
        raise ValueError(f"give a string, a list of token ids, or 1 to {MAX_CHOICES:,} of either")
    for prompt in (each for each in prompts if not isinstance(each, str)):
        if not isinstance(prompt, list) or not 0 < len(prompt) <= MAX_SEQUENCE_TOKENS:
            raise ValueError(f"each prompt is a string, or 1 to {MAX_SEQUENCE_TOKENS:,} token ids")
        if set(map(type, prompt)) != {int} or min(prompt) < 0 or max(prompt) >= 2**31:
            raise ValueError("a token id is a whole number from 0")
    return prompts


class CompletionBody(SamplingBody):
    prompt: Annotated[Any, AfterValidator(_as_prompts)] = Field(description="Text, token ids, or a list of either.")
    max_tokens: NewTokens = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = Field(None, description="Only the same as n.")
    suffix: Annotated[str, _only("")] = ""

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported. Ask for n choices with logprobs, and take the best")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"n times the number of prompts is at most {MAX_CHOICES:,}")
        return self


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text":
            raise ValueError(f"parts of the type {str(kind)[:50]!r} are not supported, only text")
        if part.keys() != {"type", "text"} or not isinstance(part["text"], str):
            raise ValueError("a part has a type and a text, and nothing else")
    return "\n".join(part["text"] for part in content)


class CalledFunction(Body):
    name: Name
    arguments: str
    parsed_arguments: Any = Field(None, exclude=True, description="What the client has made of the arguments.")


class Call(Body):
    id: Name | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True, description="Left over from a stream.")


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_as_text), at_most(MAX_ITEMS)] = ""
    name: Name | None = None
    reasoning_content: str | None = None
    tool_calls: Many[Call] | None = None
    tool_call_id: Name | None = None
    annotations: Annotated[Any, _only([])] = Field(None, exclude=True)


class Function(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None
    strict: Annotated[bool, _only(False, advice="Nothing holds the model to a schema.")] = Field(False, exclude=True)


class Tool(Body):
    type: Literal["function"]
    function: Function


class ChatBody(SamplingBody):
    messages: Annotated[Many[Message], Field(min_length=1)]
    max_tokens: NewTokens | None = Field(None, description="Default: as many as fit.")
    max_completion_tokens: NewTokens | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: Annotated[Any, _only("auto", "none", advice="Nothing can force a call: use auto or none.")] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Name | None = None
    chat_template_kwargs: Annotated[dict[Name, JsonValue], Field(max_length=64)] = Field(
        default_factory=dict, description="Not OpenAI's. Variables for the model's template."
    )
    safety_identifier: Label | None = None
    prompt_cache_key: Label | None = None

    response_format: Annotated[Any, _only({"type": "text"}, advice="Nothing holds the model to a format.")] = None
    modalities: Annotated[Any, _only(["text"])] = None
    service_tier: Annotated[Any, _only("auto", "default")] = None
    store: Annotated[bool, _only(False)] = False

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Give one")
        return self
