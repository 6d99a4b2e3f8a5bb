"""One sample's way from tokens to what its reader sees. It travels as bytes, so a worker keeps nothing of it."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pissa_serve.service.operations.text.decoding import Decoder, StopStrings
from pissa_serve.service.operations.text.parts import Parts, Splitter
from pissa_serve.service.operations.text.tokenizer import ModelText

Finish = Literal["stop", "length", "tool_calls"]


@dataclass
class Reader:
    decoder: Decoder
    stops: StopStrings
    splitter: Splitter | None = None
    characters: int = 0

    def packed(self) -> bytes:
        return pickle.dumps(self)


class Read(NamedTuple):
    reader: bytes
    """For the sample's next tokens."""
    parts: Parts
    offsets: list[int]
    """Where each token begins in the text. Tokens after a stop string have none."""
    finish: Finish | None


def read(model: ModelText, packed: bytes, tokens: Sequence[int], finish: Finish | None) -> Read:
    """`finish` is why the sample ended with these tokens, if it did."""
    reader: Reader = pickle.loads(packed)
    stops, splitter, offsets = reader.stops, reader.splitter, []
    for token in tokens:
        text = reader.decoder.take(model, token)
        if token in model.special and not splitter:
            text = text.removesuffix(model.special[token])
        offsets.append(reader.characters)
        reader.characters += len(text)
        stops.add(text)
        if stops.met:
            break
    if finish:
        stops.add(reader.decoder.flush(model))
    finish = "stop" if stops.met else finish
    text = stops.release(ended=finish is not None)
    if splitter is None:
        return Read(reader.packed(), Parts(text), offsets, finish)
    parts = splitter.split(text, ended=finish is not None, cut_short=finish == "length" or stops.met)
    if splitter.satisfied or (splitter.calls and finish == "stop"):
        finish = "tool_calls"
    return Read(reader.packed(), parts, offsets, finish)
