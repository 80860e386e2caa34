"""Reads a file as one text, or as JSON values, a little at a time."""

from __future__ import annotations

import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from .report import Refusal, quoted

CHUNK_CHARACTERS = 1 << 18
MAX_RECORD_CHARACTERS = 100_000_000
PARQUET_BATCH_ROWS = 64
PARQUET_BUFFER_BYTES = 1 << 20
FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".parquet": "parquet"}
TABLE_SUFFIXES = {".arrow", ".csv", ".tsv", ".xlsx"}
BLANK = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.
OBJECT_START = re.compile(r"""[\s\ufeff\[]*\{\s*["'][^\n"']*["']\s*:""")


class Text(NamedTuple):
    """A file of prose. Its chunks must be read before the next item is asked for."""

    chunks: Iterator[str]


def object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value:
            raise Refusal(f"{quoted(key)} is given twice, with different values; keep one")
    return result


# pandas has NaN where a value is missing, and that is no text to learn.
DECODER = json.JSONDecoder(
    object_pairs_hook=object_of, parse_constant=lambda name: None if name == "NaN" else float(name)
)


class JsonReader:
    """Holds one record at a time, however the file is broken into lines."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks = chunks
        self.text = ""
        self.at = 0
        self.line = 1

    def read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        held = [self.text[self.at :]]
        missing = len(held[0])
        for chunk in self.chunks:
            held.append(chunk)
            if (missing := missing - len(chunk)) <= 0:
                break
        if len(held) > 1:
            self.text, self.at = "".join(held), 0
        return len(held) > 1

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.at, position)
        self.at = position

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            blank = BLANK.match(self.text, self.at)
            self.move_to(blank.end() if blank else self.at)
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def check_length(self, end: int) -> None:
        if end - self.at > MAX_RECORD_CHARACTERS:
            raise Refusal(f"the record has over {MAX_RECORD_CHARACTERS} characters; split it")

    def decode(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so only a fault in the last may be a lack of text.
                if self.text.find("\n", error.pos) < 0:
                    self.check_length(len(self.text))
                    if self.read_more():
                        continue
                near = self.text[max(error.pos - 20, self.at) : error.pos + 20]
                raise Refusal(
                    f"{error.msg.removesuffix(' at')} near {near!r}; "
                    "write one JSON object on each line, or one JSON list of them"
                ) from error
            except (ValueError, RecursionError) as error:
                raise Refusal("a number is too long, or nesting too deep; simplify it") from error
            self.check_length(end)
            self.move_to(end)
            return value

    def value(self, detail: str = "") -> tuple[str, Any]:
        self.peek()
        place = f"line {self.line}{detail}"
        try:
            return place, self.decode()
        except Refusal as error:
            raise Refusal(f"{place}: {error}") from error

    def records(self) -> Iterator[tuple[str, Any]]:
        while self.peek():
            if not self.take("["):
                yield self.value()
                continue
            for index in itertools.count(1):
                if self.take("]"):
                    break
                if index > 1 and not self.take(","):
                    raise Refusal(
                        f"line {self.line}: the list breaks off after record {index - 1}; "
                        "put a comma between records, and ] after the last"
                    )
                yield self.value(f", record {index}")


def without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [without_nulls(each) for each in value]
    return None if value != value else value  # NaN


def parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow  # type: ignore[import-not-found, import-untyped, unused-ignore]
        import pyarrow.parquet  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ImportError as error:
        raise Refusal(f"{error}; to read Parquet, run: pip install pyarrow") from error
    with path.open("rb") as stream:
        try:
            file = pyarrow.parquet.ParquetFile(
                stream, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False
            )
            batches = file.iter_batches(PARQUET_BATCH_ROWS, use_threads=False)
            for number, row in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                yield f"row {number}", {key: without_nulls(value) for key, value in row.items()}
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise Refusal(f"{error}; give a whole Parquet file, not gzipped or piped") from error


def open_text(path: Path, encoding: str) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding)
    return path.open(encoding=encoding)


def chunks_of(stream: IO[str]) -> Iterator[str]:
    try:
        while chunk := stream.read(CHUNK_CHARACTERS):
            if "\0" in chunk:
                raise Refusal("it has zero bytes; if it is UTF-16 text, pass --encoding utf-16-le")
            yield chunk
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise Refusal(
            f"it is not {error.encoding} text near {near!r}; save it as UTF-8, or name its "
            "encoding, as in --encoding utf-16 or --encoding cp1252; if it is gzipped, end its "
            "name in .gz; if it is Parquet, pass --format parquet"
        ) from error
    except UnicodeError as error:
        raise Refusal(f"{error}; name the byte order, as in utf-16-le") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise Refusal(f"{error}; a name that ends in .gz needs a whole gzip file") from error


def looks_like_json(head: str) -> bool:
    lines = [line for line in head.split("\n") if line.strip()]
    objects = sum(bool(OBJECT_START.match(line)) for line in lines)
    return bool(OBJECT_START.match(head)) or 2 * objects >= len(lines) > 0


class Input:
    def __init__(self, path: Path, form: str | None, encoding: str) -> None:
        self.path = path
        self.encoding = encoding
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        self.form = form or FORMATS.get(self.suffix)
        self.advice = ""  # To follow any refusal of this file.

    def items(self) -> Iterator[tuple[str, Any]]:
        """One Text, or JSON values. Each comes with its place."""
        if self.form == "parquet":
            yield from parquet_rows(self.path)
            return
        if not self.form and self.suffix in TABLE_SUFFIXES:
            raise Refusal("it is a table; convert it to JSON lines, or pass --format text")
        with open_text(self.path, self.encoding) as stream:
            rest = chunks_of(stream)
            head = next(rest, "")
            chunks = itertools.chain([head], rest)
            if not self.form and looks_like_json(head):
                self.advice = "; the file looks like JSON, so if it is prose, pass --format text"
            elif self.form != "json":
                yield "", Text(chunks)
                return
            yield from JsonReader(chunks).records()
