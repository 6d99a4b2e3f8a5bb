"""Reads CSV and TSV, and the paragraphs of a text file."""

import csv
import io
import sys
from collections.abc import Collection, Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple, TextIO

from pissa_serve.service.commands.train.reading.rows import (
    MAX_ROW_CHARACTERS,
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


def lines_of(file: str, head: str, stream: TextIO) -> Iterator[str]:
    """`head` has been read from the stream already."""
    first = io.StringIO(head + stream.readline(MAX_ROW_CHARACTERS + 2))
    size = 0
    for number, line in enumerate(chain(first, iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), "")), 1):
        check_text(file, f"line {number}", line.removesuffix("\n"))
        check_size(file, size := size + len(line))
        yield line.lstrip("\ufeff")


def find_header(head: str, names: Collection[str], at_least: int = 1) -> Header | None:
    """The first line that names so many of the columns that are read. A sheet may have a title above it."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    for number, line in enumerate(head.lstrip("\ufeff").split("\n")[:MAX_TITLE_LINES], 1):
        cells = {separator: next(csv.reader([line], delimiter=separator), []) for separator in SEPARATORS}
        known = {separator: sum(column_key(cell) in names for cell in cells[separator]) for separator in SEPARATORS}
        # Further down, one known word is more likely a cell of data.
        needed = at_least if not "".join(head.split("\n", number)[: number - 1]).strip() else 2
        if max(known.values()) >= needed:
            return Header(number, max(SEPARATORS, key=known.__getitem__))
    return None


def first_line(head: str) -> Header:
    """As the header of a table whose columns are all unknown, so that the refusal can list them."""
    number, line = next(((n, line) for n, line in enumerate(head.split("\n"), 1) if line.strip()), (1, ""))
    return Header(number, max(SEPARATORS, key=line.count))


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
            yield Row(file, place, dict(zip(names, cells, strict=False)))


def _records(file: str, lines: Iterator[str], header: Header) -> Iterator[tuple[str, list[str]]]:
    """Those that are not blank, each with the line on which it begins."""
    reader, line = csv.reader(lines, delimiter=header.separator, strict=True), header.line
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
