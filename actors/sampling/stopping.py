"""When a sample ends."""

import functools
from collections.abc import Sequence
from typing import Any

from pissa_serve.actors.formats.documents import parse_object
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.clients.errors import InvalidRequestError, ModelError
from pissa_serve.clients.schemas.sampling import SampleRequest

_GENERATION_CONFIG, _TOKENIZER = "generation_config.json", "tokenizer.json"


class StopRules:
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        parts = [source.config, source.config.get("text_config")]
        if _GENERATION_CONFIG in source.side_files:
            parts.insert(0, parse_object(source.files.read(_GENERATION_CONFIG), _GENERATION_CONFIG, ModelError))
        stated = (part.get("eos_token_id") for part in parts if isinstance(part, dict))
        eos = next((each for each in stated if each is not None), None)
        self._eos = eos if isinstance(eos, list) else [eos]
        self._tokenizer_json = source.files.read(_TOKENIZER) if _TOKENIZER in source.side_files else None

    def check(self, request: SampleRequest) -> None:
        if self._tokenizer_json is None and any(isinstance(stop, str) for stop in request.stop):
            raise InvalidRequestError(f"Stop strings need a {_TOKENIZER}, which the model lacks. Give token ids.")

    def ends(self, request: SampleRequest, tokens: Sequence[int]) -> bool:
        """Whether the newest of a sample's tokens ends it."""
        if tokens[-1] in request.stop or (tokens[-1] in self._eos and not request.ignore_eos):
            return True
        if not (strings := [stop for stop in request.stop if isinstance(stop, str)]):
            return False
        # A token is at least a byte. The few more let the decoder restore a leading space or a split character.
        tail = tokens[-max(len(string.encode(errors="replace")) for string in strings) - 4 :]
        text = self._tokenizer.decode(tail, skip_special_tokens=False)
        return any(string in text for string in strings)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_str((self._tokenizer_json or b"").decode("utf-8-sig"))
