"""Pieces of choices, in the two forms that OpenAI gives them."""

import itertools
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from pissa_serve.clients.schemas.sampling import Likeliest
from pissa_serve.service.operations.completions import Piece

Json = dict[str, Any]


class Form(Protocol):
    prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, pieces: Sequence[Piece]) -> Json:
        """A choice, from all its pieces."""

    def chunk(self, piece: Piece) -> Json: ...


class TextForm:
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole(self, pieces: Sequence[Piece]) -> Json:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for spelling, token, logprob, likeliest, offset in _scored(pieces):
            top: dict[str, float | None] = {}
            for other, score in [*likeliest, (token, logprob)]:
                top.setdefault(_name(spelling[other]), score)  # of two tokens that read the same, the likelier
            row = _name(spelling[token]), logprob, None if logprob is None else top, offset
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
        text = "".join(piece.parts.content for piece in pieces)
        return _choice(pieces[-1], columns) | {"text": text}

    def chunk(self, piece: Piece) -> Json:
        return self.whole([piece])


class ChatForm:
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self) -> None:
        self._calls: Counter[int] = Counter()
        """How many each choice that has begun has streamed."""

    def whole(self, pieces: Sequence[Piece]) -> Json:
        message = _message(pieces)
        message = {"role": "assistant", "content": None if "tool_calls" in message else ""} | message
        return _choice(pieces[-1], _chat_logprobs(pieces)) | {"message": message}

    def chunk(self, piece: Piece) -> Json:
        delta = ({} if piece.choice in self._calls else {"role": "assistant"}) | _message([piece])
        calls: Any = delta.get("tool_calls", ())
        for index, call in enumerate(calls, self._calls[piece.choice]):
            call["index"] = index
        self._calls[piece.choice] += len(calls)
        return _choice(piece, _chat_logprobs([piece])) | {"delta": delta}


def _choice(last: Piece, logprobs: Json) -> Json:
    return {"index": last.choice, "finish_reason": last.finish, "logprobs": logprobs if last.scores else None}


def _message(pieces: Sequence[Piece]) -> Json:
    """Only the parts that there are."""
    calls = [call for piece in pieces for call in piece.parts.tool_calls]
    parts = {
        "content": "".join(piece.parts.content for piece in pieces),
        "reasoning_content": "".join(piece.parts.reasoning for piece in pieces),
        # Mistral's templates take back only an id of nine letters and digits.
        "tool_calls": [{"id": secrets.token_hex(5)[:9], "type": "function", "function": c._asdict()} for c in calls],
    }
    return {name: part for name, part in parts.items() if part}


def _chat_logprobs(pieces: Sequence[Piece]) -> Json:
    def entry(spelled: bytes, logprob: float | None) -> Json:
        return {"token": _name(spelled), "logprob": logprob, "bytes": list(spelled)}

    content = [
        entry(spelling[token], logprob) | {"top_logprobs": [entry(spelling[other], score) for other, score in top]}
        for spelling, token, logprob, top, _ in _scored(pieces)
    ]
    return {"content": content}


def _scored(pieces: Sequence[Piece]) -> Iterator[tuple[dict[int, bytes], int, float | None, Likeliest, int]]:
    for scores in (piece.scores for piece in pieces if piece.scores):
        likeliest = scores.likeliest or [[]] * len(scores.tokens)
        yield from zip(itertools.repeat(scores.spelling), scores.tokens, scores.logprobs, likeliest, scores.offsets)


def _name(spelled: bytes) -> str:
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
