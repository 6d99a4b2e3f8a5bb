"""PEFT's `rank_pattern` and `alpha_pattern`: regular expressions from a user's file, matched within limits."""

import math
import re
import time
from collections.abc import Mapping

import regex

from pissa_serve.clients.errors import ArtifactError

MAX_PATTERNS = 100_000
MAX_LENGTH = 2000
MAX_REPEATS = 1000
"""Compiling writes a repeat's least count out, and has no timeout."""
MAX_SECONDS = 5.0
"""Of CPU time, for all the patterns of one option and all modules together."""
_PLAIN_NAME = re.compile(r"(\w|\\\.)+", re.ASCII)


class Patterns:
    """The first pattern that matches the end of a module's path, from a dot on, gives its value."""

    def __init__(self, option: str, values: Mapping[str, float], default: float) -> None:
        if len(values) > MAX_PATTERNS:
            raise ArtifactError(f"The adapter's {option} has {len(values):,} entries. The limit is {MAX_PATTERNS:,}.")
        self._option, self._by_pattern, self._default = option, values, default
        self._values, self._seconds = list(values.values()), 0.0
        self._matched: dict[str, float] = {}
        # Exports list many plain names, which are looked up. Both are kept with their places in the order.
        self._names: dict[str, int] = {}
        self._expressions: list[tuple[int, str, regex.Pattern[str]]] = []
        for place, pattern in enumerate(values):
            if _PLAIN_NAME.fullmatch(pattern):
                self._names[pattern.replace("\\", "")] = place
            else:
                began = time.thread_time()
                self._expressions.append((place, pattern, self._compile(pattern)))
                self._spend(began, pattern)

    def value(self, module: str) -> float:
        if module not in self._matched:  # every expert asks for its fused parameter
            self._matched[module] = self._first_match(module)
        return self._matched[module]

    def _first_match(self, module: str) -> float:
        parts, none = module.split("."), len(self._values)
        first = min(self._names.get(".".join(parts[start:]), none) for start in range(len(parts)))
        for place, pattern, expression in self._expressions:
            if place < first and self._matches(pattern, expression, module):
                return self._values[place]
        return self._values[first] if first < none else self._by_pattern.get(module, self._default)

    def _compile(self, pattern: str) -> "regex.Pattern[str]":
        if len(pattern) > MAX_LENGTH:
            raise self._refusal(pattern, f"is longer than {MAX_LENGTH:,} characters")
        # Verbose mode could hide a count from this check.
        if _copies(pattern) > MAX_REPEATS or re.search(r"\(\?[a-zA-Z]*x", pattern):
            raise self._refusal(pattern, f"is verbose, or repeats more than {MAX_REPEATS:,} times")
        whole = rf"(.*\.)?({pattern})$"
        try:
            re.compile(whole)  # PEFT's syntax is that of re, which has no timeout
            return regex.compile(whole, cache_pattern=False)
        except (re.error, regex.error, RecursionError, OverflowError) as error:
            raise self._refusal(pattern, f"is no regular expression: {error}") from None

    def _matches(self, pattern: str, expression: "regex.Pattern[str]", module: str) -> bool:
        began = time.thread_time()
        try:
            found = expression.match(module, timeout=MAX_SECONDS - self._seconds)
        except (TimeoutError, MemoryError):
            raise self._too_slow(pattern) from None
        self._spend(began, pattern)
        return found is not None

    def _spend(self, began: float, pattern: str) -> None:
        self._seconds += time.thread_time() - began
        if self._seconds >= MAX_SECONDS:
            raise self._too_slow(pattern)

    def _too_slow(self, pattern: str) -> ArtifactError:
        return self._refusal(pattern, f"was still being matched after {MAX_SECONDS:g} seconds. Use plain module names")

    def _refusal(self, pattern: str, why: str) -> ArtifactError:
        return ArtifactError(f"The pattern {pattern[:100]!r} in the adapter's {self._option} {why}.")


def _copies(pattern: str) -> int:
    """At most so often is any part compiled: as if all repeated groups were nested, around the largest count."""
    groups = (int(least or 1) + 1 for least in re.findall(r"\)(?:\+|\{(\d+))", pattern))
    return math.prod(groups) * max([1, *map(int, re.findall(r"(?<!\))\{(\d+)", pattern))])
