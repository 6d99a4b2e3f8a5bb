"""Reads CSV and TSV, and the paragraphs of a text file."""

import csv
import io
import sys
from collections.abc import Collection, Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple, TextIO

from pissa_serve.service.commands.train.reading.rows import (
    MAX_ROW_CHARACTERS,
    Cell,
    Row,
    check_size,
    check_text,
    column_key,
    fault_at,
)

SEPARATORS = ",\t;|"
MAX_TITLE_LINES = 20


class Header(NamedTuple):
    line: int
    separator: str
    spaced: bool
    """Whether a space follows each separator, as people type them. It is then no part of a cell."""


def lines_of(file: str, head: str, stream: TextIO) -> Iterator[str]:
    """`head` has been read from the stream already."""
    first = io.StringIO(head + stream.readline(MAX_ROW_CHARACTERS + 2))
    size = 0
    for number, line in enumerate(chain(first, iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), "")), 1):
        check_text(file, f"line {number}", line.removesuffix("\n"))
        check_size(file, size := size + len(line))
        yield line.lstrip("\ufeff")


def find_header(head: str, names: Collection[str], usual: str, at_least: int) -> Header | None:
    """The first line that names so many of the columns that are read. A sheet may have a title above it."""
    needed = at_least
    for number, line in enumerate(head.split("\n")[:MAX_TITLE_LINES], 1):
        known = {each: sum(column_key(cell) in names for cell in _cells(line, each)) for each in usual + SEPARATORS}
        if max(known.values()) >= needed:
            return _header(number, line, max(known, key=known.__getitem__))
        if line.strip():
            needed = 2  # further down, one known word is more likely a cell of data
    return None


def first_line(head: str) -> Header:
    """As the header of a table whose columns are all unknown, so that the refusal can list them."""
    number, line = next(((n, line) for n, line in enumerate(head.split("\n"), 1) if line.strip()), (1, ""))
    return _header(number, line, max(SEPARATORS, key=line.count))


def _header(number: int, line: str, separator: str) -> Header:
    return Header(number, separator, 0 < line.count(separator) == line.count(f"{separator} "))


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip(' "') for cell in line.split(separator)]


def table_rows(file: str, lines: Iterator[str], header: Header) -> Iterator[Row]:
    if any(line.strip() for line in list(islice(lines, header.line - 1))):
        print(f"{file}: the header is line {header.line}. What stands above it is not read.", file=sys.stderr)
    records = _records(file, lines, header)
    place, titles = next(records, ("", []))
    names = [title.strip() or f"column {number}" for number, title in enumerate(titles, 1)]
    if len(set(names)) < len(names):
        raise fault_at(file, place, f"the header has {max(names, key=names.count)[:50]!r} twice.")
    for place, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            cause = f"it has {len(cells)} cells, and the header on line {header.line} has {len(names)}."
            raise fault_at(file, place, f"{cause} Put a cell that holds {header.separator!r} in double quotes.")
        if cells != titles:  # files that were joined repeat their header
            yield Row(file, place, dict(zip(names, map(Cell, cells), strict=False)))


def _records(file: str, lines: Iterator[str], header: Header) -> Iterator[tuple[str, list[str]]]:
    """Those that are not blank, each with the line on which it begins."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    line = header.line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"line {line}", cells
            line = header.line + reader.line_num
    except csv.Error as error:
        rule = "A cell that begins with a quote must end with one, and have those inside it doubled."
        raise fault_at(file, f"line {line}", f"not a row of a table ({error}). {rule}") from None


def paragraph_rows(file: str, lines: Iterator[str]) -> Iterator[Row]:
    for blank, group in groupby(enumerate(lines, 1), key=lambda numbered: not numbered[1].strip()):
        if not blank:
            numbers, texts = zip(*group, strict=True)
            check_text(file, place := f"line {numbers[0]}", text := "".join(texts).removesuffix("\n"))
            yield Row(file, place, {"text": text})
