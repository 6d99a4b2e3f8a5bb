"""What a run would train: its counts, and some examples as the model sees them."""

import re
from itertools import groupby
from typing import Any

from pydantic import BaseModel
from rich.console import Console
from rich.text import Text

from pissa_serve.clients.cli.display import show_table
from pissa_serve.service.commands.train.corpus import Corpus, trained_tokens
from pissa_serve.service.commands.train.settings import Recipe
from pissa_serve.service.commands.train.tokens.encoding import Encoder, Passage
from pissa_serve.service.commands.train.tokens.intake import Intake

_TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Stretch(BaseModel):
    text: str
    trained: bool


class Sample(BaseModel):
    place: str
    sequences: list[list[Stretch]]


class Preview(BaseModel):
    loss: str
    templated: bool
    kinds: dict[str, int]
    examples: int
    held_out: int
    left_out: dict[str, int]
    unread: list[str]
    sequences: int
    tokens: int
    trained_tokens: int
    longest: int
    steps: int
    stops_at: list[str]
    samples: list[Sample]

    @property
    def form(self) -> str:
        return "the model's chat template" if self.templated and set(self.kinds) != {"raw text"} else "plain text"

    @property
    def summary(self) -> str:
        return (
            f"{self.examples:,} {'preference pairs' if self.loss == 'dpo' else 'examples'} in {self.form}, with "
            f"{self.trained_tokens:,} trained tokens; {self.held_out:,} held out; {self.steps:,} steps."
        )


def preview(encoder: Encoder, corpus: Corpus, intake: Intake, recipe: Recipe) -> Preview:
    lengths = [len(passage.tokens) for example in corpus.training for passage in example]
    return Preview(
        loss="dpo" if corpus.preferences else "cross_entropy",
        templated=encoder.templated,
        kinds=dict(intake.kinds),
        examples=len(corpus.training),
        held_out=len(corpus.held_out),
        left_out={reason: rows.count for reason, rows in intake.left_out.items()},
        unread=intake.unread,
        sequences=len(lengths),
        tokens=sum(lengths),
        trained_tokens=trained_tokens(corpus.training),
        longest=max(lengths),
        steps=corpus.steps_per_epoch(recipe) * recipe.epochs,
        stops_at=encoder.tokenizer.convert_ids_to_tokens(sorted(encoder.ends)),
        samples=[
            Sample(place=place, sequences=[stretches(encoder.tokenizer, passage) for passage in example])
            for place, example in intake.samples.items()
        ],
    )


def stretches(tokenizer: Any, passage: Passage) -> list[Stretch]:
    """Decoded from the tokens themselves, and each from the start, since a decoder may drop a leading space."""
    found: list[Stretch] = []
    end, before = 0, ""
    for flag, group in groupby(passage.trained):
        end += len(list(group))
        text = tokenizer.backend_tokenizer.decode(passage.tokens[:end].tolist(), skip_special_tokens=False)
        shown = before.rstrip("\ufffd")  # a character of several tokens goes with its last
        if found:
            found[-1].text = found[-1].text[: len(found[-1].text) - len(before) + len(shown)]
        found.append(Stretch(text=text[len(shown) :], trained=bool(flag)))
        before = text
    return found


def show_preview(shown: Preview, as_json: bool) -> None:
    if as_json:
        print(shown.model_dump_json(indent=2))
        return
    console = Console(soft_wrap=True, highlight=False)
    for sample in shown.samples:
        for number, sequence in enumerate(sample.sequences):
            part = f", sequence {number + 1}" * (len(sample.sequences) > 1)
            part = (", chosen", ", rejected")[number] if shown.loss == "dpo" else part
            console.print(Text(f"--- {sample.place}{part}", "bold"))
            console.print(Text.assemble(*map(_marked, sequence)), end="\n\n")
    kinds = ", ".join(f"{kind}: {count:,}" for kind, count in shown.kinds.items())
    print("What stands between ⟦ and ⟧ is trained.\n")
    show_table(
        [
            ("Read", f"{kinds}; in {shown.form}"),
            ("Examples", f"{shown.examples:,}, and {shown.held_out:,} held out"),
            ("Left out", f"{sum(shown.left_out.values()):,}"),
            ("Not read", ", ".join(map(repr, shown.unread)) or None),
            ("Tokens", f"{shown.tokens:,}, of which {shown.trained_tokens:,} are trained"),
            ("Sequences", f"{shown.sequences:,}, the longest of {shown.longest:,} tokens"),
            ("Stops at", " ".join(shown.stops_at)),
            ("Steps", f"{shown.steps:,}, with the loss {shown.loss}"),
        ]
    )


def _marked(stretch: Stretch) -> Text:
    text = _TERMINAL_CODES.sub(lambda found: repr(found[0])[1:-1], stretch.text)
    return Text(f"⟦{text}⟧", "green") if stretch.trained else Text(text)
