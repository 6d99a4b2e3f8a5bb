"""What is to be exported, as the engines' layouts need to know it. No torch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pissa_serve.actors.formats.peft_names import OwnHead
from pissa_serve.actors.formats.projection import HEAD, Projection, select_projections
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.lora import LoraSettings


@dataclass(frozen=True)
class Lora:
    source: ModelSource
    projections: Sequence[Projection]
    """All of the model's, adapted or not."""
    settings: LoraSettings
    rank_multiple: int = 1
    dtype: DType = "float32"

    @cached_property
    def adapted(self) -> list[Projection]:
        return select_projections(self.projections, self.settings)

    @property
    def family(self) -> str:
        return self.source.model_type

    @property
    def decoder_config(self) -> dict[str, Any]:
        config: dict[str, Any] = self.source.config.get("text_config") or self.source.config
        return config

    @property
    def adapts_experts(self) -> bool:
        return any(p.expert is not None for p in self.adapted)

    @property
    def adapts_head(self) -> bool:
        return any(p.name == HEAD for p in self.adapted)

    @property
    def adapts_tied_head(self) -> bool:
        borrows = any(isinstance(p, OwnHead) and p.borrowed for p in self.adapted)
        return borrows or (self.adapts_head and bool(self.decoder_config.get("tie_word_embeddings")))

    def rank_of(self, projection: Projection) -> int:
        return projection.rank_under(self.settings) * self.rank_multiple

    def check_family(self, engine: str, known: Collection[str]) -> None:
        """An engine may skip keys that it does not know, so no layout is guessed."""
        if self.family not in known:
            raise InvalidRequestError(
                f"No adapter layout is known to work in {engine} for a {self.family} model. Export a merged model."
            )

    def refuse_targets(self, engine: str, targets: Collection[str]) -> None:
        if found := list(dict.fromkeys(p.target for p in self.adapted if p.target in targets)):
            raise InvalidRequestError(
                f"{engine} cannot apply an adapter to {', '.join(found)} of a {self.family} model. Export a merged "
                f"model, or train an adapter that leaves {'it' if len(found) == 1 else 'them'} out."
            )
