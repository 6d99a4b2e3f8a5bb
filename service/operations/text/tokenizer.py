"""A pool's tokenizer, as transformers builds it."""

import functools
import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pissa_serve.actors.formats.source import CONFIG, resolve_source
from pissa_serve.clients.errors import InvalidRequestError, ModelError

CHARACTERS_PER_TOKEN, MIN_CHARACTERS = 16, 2**16
"""Longer text cannot be expected to fit, and is refused before it is encoded."""
BROKEN = "\ufffd"
"""What a decoder gives for a part of a character."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class ModelText:
    def __init__(self, model: str, revision: str | None, max_tokens: int) -> None:
        from transformers import AutoTokenizer
        from transformers.cli.serving.utils import get_response_template

        source = resolve_source(model, revision)
        if "tokenizer.json" not in source.side_files:
            raise ModelError("The model has no tokenizer.json, so it cannot take or give text. Use /v1/samples.")
        with tempfile.TemporaryDirectory() as folder:
            for name in (CONFIG, *source.side_files):
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(source.files.read(name))
            try:
                self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                self._backend = tokenizer.backend_tokenizer
            except Exception as error:  # transformers raises many kinds
                raise ModelError(f"The model's tokenizer cannot be loaded: {first_line(error)}") from None
        self.max_tokens = max_tokens
        self._max_characters = max(MIN_CHARACTERS, CHARACTERS_PER_TOKEN * max_tokens)
        self.special: dict[int, str] = {
            number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        config = SimpleNamespace(model_type=source.model_type)
        config.config = config  # some versions of transformers take the model here, and others its configuration
        self.response_template: dict[str, Any] | None = get_response_template(tokenizer, config)
        """How reasoning and tool calls are marked in an answer: the tokenizer's own, or that of its family."""

    def check(self, text: str) -> None:
        if len(text) > self._max_characters:
            raise InvalidRequestError(
                f"The prompt has {len(text):,} characters. This pool takes {self._max_characters:,}."
            )
        if re.search("[\ud800-\udfff]", text):
            raise InvalidRequestError("The prompt holds half of a surrogate pair, which is no character.")

    def decode(self, tokens: Sequence[int]) -> str:
        """With the special tokens. A model may have more rows than its tokenizer has words: those give nothing."""
        text: str = self._backend.decode(tokens, skip_special_tokens=False)
        return text

    def spell(self, tokens: Collection[int]) -> dict[int, bytes]:
        """Each token's own bytes, which need not be whole characters."""
        lead = self.tokenizer.encode("a", add_special_tokens=False)  # a decoder may drop the first token's space
        start = len(self.decode(lead))
        texts = {token: self.decode([*lead, token])[start:] for token in tokens}
        return {token: self._raw(token, text) if BROKEN in text else text.encode() for token, text in texts.items()}

    def _raw(self, token: int, text: str) -> bytes:
        word = self._backend.id_to_token(token)
        if byte := _BYTE_TOKEN.fullmatch(word):
            return bytes.fromhex(byte[1])
        return bytes(map(_byte_of().__getitem__, word)) if set(word) <= _byte_of().keys() else text.encode()


@functools.cache
def _byte_of() -> dict[str, int]:
    """The alphabet of byte-level vocabularies."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
