"""Encodes all rows of a file or data set, and accounts for each that is not trained."""

import sys
from collections import Counter
from dataclasses import dataclass, field

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.examples import Chat, Example, LeftOut, Preference, RawText
from pissa_serve.service.commands.train.reading.forms import Forms
from pissa_serve.service.commands.train.reading.rows import Row, fault_at
from pissa_serve.service.commands.train.reading.sources import Source
from pissa_serve.service.commands.train.settings import DataSettings
from pissa_serve.service.commands.train.tokens.encoding import Encoder, Passage
from pissa_serve.service.commands.train.tokens.reasoning import apart

PLACES_SHOWN, SAMPLES, MAX_SAMPLES = 10, 3, 6
Encoded = list[Passage]
"""What one row becomes."""


@dataclass
class Tally:
    """How many rows, and where the first are."""

    count: int = 0
    places: list[str] = field(default_factory=list)

    def add(self, place: str) -> None:
        self.count += 1
        if len(self.places) < PLACES_SHOWN:
            self.places.append(place)

    def __str__(self) -> str:
        more = self.count - len(self.places)
        return ", ".join(self.places) + (f" and {more:,} more" if more else "")


@dataclass
class Intake:
    examples: list[Encoded] = field(default_factory=list)
    kinds: Counter[str] = field(default_factory=Counter)
    samples: dict[str, Encoded] = field(default_factory=dict)
    """By place: the first few, and the first of each other kind."""
    left_out: dict[str, Tally] = field(default_factory=dict)
    """By the reason."""
    unread: list[str] = field(default_factory=list)
    preferences: bool = False

    def add(self, place: str, example: Example, encoded: Encoded) -> None:
        kind = _kind(example)
        if len(self.samples) < (SAMPLES if kind in self.kinds else MAX_SAMPLES):
            self.samples[place] = encoded
        self.kinds[kind] += 1
        self.examples.append(encoded)
        self.preferences = isinstance(example, Preference)

    def leave_out(self, place: str, reason: str) -> None:
        known = reason in self.left_out or len(self.left_out) < PLACES_SHOWN
        self.left_out.setdefault(reason if known else "it has some other fault", Tally()).add(place)


def take_in(source: Source, settings: DataSettings, encoder: Encoder, max_tokens: int) -> Intake:
    """Prints what it has not read, and what it has left out."""
    forms, intake, overlong = Forms(settings), Intake(), Tally()
    for row in source.rows(forms.names):
        place = row.place if row.file == source.location else f"{row.file.rpartition('/')[2]} {row.place}"
        try:
            example = forms.read(row.values)
            encoded = [] if isinstance(example, LeftOut) else encoder.encode(example)
        except InvalidRequestError as error:
            if not settings.skip_invalid:
                advice = " --skip-invalid leaves out such rows." * bool(intake.examples)
                raise fault_at(row.file, row.place, f"{error}{advice}") from None
            example = LeftOut(str(error).removesuffix("."))
        if isinstance(example, LeftOut):
            intake.leave_out(place, example.reason)
        elif (length := max(len(passage.tokens) for passage in encoded)) > max_tokens:
            overlong.add(f"{place} ({length:,})")
        else:
            _check_same_loss(row, example, intake)
            intake.add(place, example, encoded)
    intake.unread = sorted(forms.unread)
    if intake.unread:
        print(f"{source}: not read: {', '.join(map(repr, intake.unread))}.", file=sys.stderr)
    for reason, rows in intake.left_out.items():
        print(f"{source}: left out {rows}: {reason}.", file=sys.stderr)
    if overlong.count:
        _report_overlong(source, overlong, len(intake.examples), max_tokens, settings.skip_long)
        intake.left_out[f"it has over {max_tokens:,} tokens"] = overlong
    if not intake.examples:
        reason, rows = next(iter(intake.left_out.items()))
        raise InvalidRequestError(f"{source} has no row left to train on. In {rows.places[0]}, {reason}.")
    return intake


def _check_same_loss(row: Row, example: Example, intake: Intake) -> None:
    if intake.examples and isinstance(example, Preference) != intake.preferences:
        this, others = ("not ", "") if intake.preferences else ("", " not")
        cause = f"it is {this}a preference pair, and the rows before it are{others}. A run trains one kind."
        raise fault_at(row.file, row.place, cause)


def _report_overlong(source: Source, overlong: Tally, kept: int, max_tokens: int, skip_long: bool) -> None:
    share = f"{overlong.count:,} of {overlong.count + kept:,} examples"
    report = f"{source}: over {max_tokens:,} tokens in {share}: {overlong}."
    if not (skip_long and kept):
        skip = ", or leave them out with --skip-long" if kept else ""
        raise InvalidRequestError(f"{report} Nothing is ever cut. Shorten them or raise --max-tokens{skip}.")
    print(f"{report} They are left out.", file=sys.stderr)


def _kind(example: Example) -> str:
    if not isinstance(example, Chat):
        return "raw text" if isinstance(example, RawText) else "preference pair"
    if any(message.calls for message in example.messages):
        return "chat with tool calls"
    if any(apart(message).reasoning for message in example.messages):
        return "chat with reasoning"
    return "prompt and answer" if example.pair else "chat"
