"""Opens a file, unpacks it, and hands it to the reader of its format."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

from pissa_serve.clients.errors import InvalidRequestError, UnavailableError
from pissa_serve.service.commands.train.reading.json_rows import json_rows
from pissa_serve.service.commands.train.reading.rows import Row
from pissa_serve.service.commands.train.reading.text_rows import (
    find_header,
    first_line,
    lines_of,
    paragraph_rows,
    table_rows,
)

JSON, TABLES, TEXTS = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab"), (".txt", ".md")
PACKED, SHEETS = (".gz", ".bz2", ".xz", ".zst", ".zip"), (".xlsx", ".xls", ".ods", ".numbers")
SUFFIXES = (*JSON, *TABLES, *TEXTS, *PACKED, *SHEETS, ".parquet", ".arrow")
HEAD_CHARACTERS = 2**16
_JSON_START = re.compile(r"""\s*\[?\s*\{\s*["']""")  # prose may begin with a bracket too


def require(package: str, name: str) -> None:
    if find_spec(package) is None:
        raise UnavailableError(f"Reading {name} needs {package}: pip install 'pissa-serve[train]'")


def read_rows(name: str, path: Path, columns: Collection[str]) -> Iterator[Row]:
    """`name` is the file's in messages, and its suffix tells tables from text. `columns` help to find a header."""
    if PurePath(name).suffix.lower() in SHEETS:
        raise InvalidRequestError(f"{name} is a spreadsheet. Save it as CSV in UTF-8.")
    try:
        with ExitStack() as stack:
            stream, suffix = _unpacked(name, stack.enter_context(path.open("rb")), stack)
            start = stream.peek(4)[:4]
            if start == b"PAR1" or suffix in (".parquet", ".arrow"):
                require("pyarrow", name)
                from pissa_serve.service.commands.train.reading.arrow_rows import arrow_rows

                yield from arrow_rows(name, stream, is_parquet=suffix != ".arrow")
            else:
                wide = start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
                text = io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", "surrogateescape")
                yield from _text_rows(name, stack.enter_context(text), suffix, columns)
    except UnicodeError:
        raise InvalidRequestError(f"{name} begins as UTF-16 but is damaged. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InvalidRequestError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _unpacked(name: str, file: io.BufferedReader, stack: ExitStack) -> tuple[Any, str]:
    """The content and its suffix. The first bytes decide, since browsers unpack a download and keep its name."""
    start, inner = file.peek(6), PurePath(name.lower())
    suffix = (inner.with_suffix("") if inner.suffix in PACKED else inner).suffix
    if start.startswith(b"\x1f\x8b"):
        return stack.enter_context(gzip.open(file)), suffix
    if start.startswith(b"BZh") and start[3:4].isdigit():
        return stack.enter_context(bz2.open(file)), suffix
    if start.startswith(b"\xfd7zXZ"):
        return stack.enter_context(lzma.open(file)), suffix
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        require("pyarrow", name)
        import pyarrow  # zstandard's reader takes a file that was cut short for a whole one

        return stack.enter_context(io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))), suffix
    if start.startswith(b"PK\x03\x04"):
        archive = stack.enter_context(zipfile.ZipFile(file))
        members = [each for each in archive.namelist() if not each.endswith("/") and not each.startswith("__MACOSX/")]
        if len(members) != 1:
            raise InvalidRequestError(f"{name} holds {len(members):,} files. Unpack it, and name one or their folder.")
        try:
            return stack.enter_context(archive.open(members[0])), PurePath(members[0]).suffix.lower()
        except RuntimeError:  # a password, or a method that Python lacks
            raise InvalidRequestError(f"{name} is encrypted or packed in an unusual way. Unpack it first.") from None
    return file, suffix


def _text_rows(name: str, text: io.TextIOWrapper, suffix: str, columns: Collection[str]) -> Iterator[Row]:
    head = text.read(HEAD_CHARACTERS)
    if "\0" in head[:4] or head[257:262] == "ustar":
        raise InvalidRequestError(f"{name} is not UTF-8 text. Save it as UTF-8, or unpack it if it is an archive.")
    if suffix in TABLES:
        header = find_header(head, columns, "," if suffix == ".csv" else "\t", at_least=1)
        return table_rows(name, lines_of(name, head, text), header or first_line(head))
    if suffix not in JSON and not _JSON_START.match(head):
        header = None if suffix == ".md" else find_header(head, columns, "\t", at_least=2)
        if header:  # spreadsheets save TSV as .txt
            return table_rows(name, lines_of(name, head, text), header)
        if suffix in TEXTS:
            return paragraph_rows(name, lines_of(name, head, text))
    return json_rows(name, head, text)
