"""Sees to it that a base model can learn to end its answers as a chat template does.

A base model has never produced the template's end token. The output head's row for it is then all but equal to those
of the other unused tokens, and no change to the layers below can make it likelier than they are.
"""

import sys
from typing import Any

from pissa_serve.service.commands.train.run_folder import Record
from pissa_serve.service.commands.train.settings import Recipe
from pissa_serve.service.commands.train.starts import stored_start
from pissa_serve.service.commands.train.tokens.encoding import Encoder


def stop_tokens(generation: dict[str, Any]) -> list[int]:
    stated = generation.get("eos_token_id")
    return [token for token in (stated if isinstance(stated, list) else [stated]) if token is not None]


def with_head_if_needed(recipe: Recipe, encoder: Encoder, known: set[int], record: Record) -> Recipe:
    """`known` are the tokens at which the original model stops. The user's choice stands, and a begun run's."""
    if "train_head" in recipe.model_fields_set or stored_start(recipe.init):
        return recipe
    if record.adapter:
        return recipe.model_copy(update={"train_head": record.settings.get("train_head", False)})
    if not (new := sorted(encoder.ends - known)) or not known:
        return recipe
    tokens = ", ".join(encoder.tokenizer.convert_ids_to_tokens(new))
    cause = f"Answers end with {tokens}, at which the original model does not stop."
    if recipe.targets:
        print(f"{cause} It may not learn to without --train-head.", file=sys.stderr)
        return recipe
    print(f"{cause} So the output head is adapted too; --no-train-head prevents that.", file=sys.stderr)
    return recipe.model_copy(update={"train_head": True})
