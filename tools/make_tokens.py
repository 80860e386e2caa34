#!/usr/bin/env python3
"""Turns text and chats into a token file with a model's own tokenizer.

A text file is one document. A record, in JSON or Parquet, has "text"; or "prompt" and
"completion"; or is a chat: "messages", ShareGPT's "conversations", or Alpaca's "instruction" and
"output". Chats go through the tokenizer's chat template. Prompts, and all that the assistant did
not say, are masked from the loss.

It needs: pip install transformers jinja2 (and pyarrow, for Parquet)
"""

from __future__ import annotations

import argparse
import codecs
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from tessera_tokens.encoder import Encoder
from tessera_tokens.inputs import Input, Text
from tessera_tokens.records import ROLES, Document, Pair, Reader
from tessera_tokens.report import Notes, Refusal, example, printable
from tessera_tokens.token_file import MAGIC, MASK, Part, write

SKIPPED = "skipped for lack of an answer to learn"
TEXT_EXAMPLE_TOKENS = 200


class Conversion:
    """Gives the parts of a token file, and keeps what the user should hear of them."""

    def __init__(self, encoder: Encoder, reader: Reader) -> None:
        self.encoder = encoder
        self.reader = reader
        self.notes = Notes()
        self.example: tuple[str, Part] | None = None  # The first chat or pair, or else text.

    def document(self, place: str, chunks: Iterable[str]) -> Iterator[Part]:
        for entries in self.encoder.document(chunks):
            if not self.example and len(entries) > 1:
                first = self.encoder.start + entries[:TEXT_EXAMPLE_TOKENS]
                self.example = place, Part(first, runs_on=True)
            yield Part(entries, runs_on=True)

    def record(self, place: str, value: Any) -> Iterator[Part]:
        record, notes = self.reader.read(value)
        if isinstance(record, Document):
            yield from self.document(place, [record.text])
        else:
            if isinstance(record, Pair):
                entries = self.encoder.pair(record)
            else:
                entries, omitted = self.encoder.chat(record)
                notes += omitted
            if all(entry & MASK for entry in entries[1:]):
                self.notes.add(place, SKIPPED)
                return
            part = Part(entries, runs_on=False)
            if not self.example or self.example[1].runs_on:
                self.example = place, part
            yield part
        for note in notes:
            self.notes.add(place, note)

    def file(self, source: Input) -> Iterator[Part]:
        for place, item in source.items():
            if isinstance(item, Text):
                yield from self.document(str(source.path), item.chunks)
                continue
            try:
                yield from self.record(f"{source.path}, {place}", item)
            except UnicodeEncodeError as error:
                raise Refusal(f"{place}: {error}; remove the broken character") from error
            except RecursionError as error:
                raise Refusal(f"{place}: the nesting is too deep; simplify it") from error
            except Refusal as error:
                raise Refusal(f"{place}: {error}") from error

    def parts(self, sources: Iterable[Input]) -> Iterator[Part]:
        for source in sources:
            try:
                yield from self.file(source)
            except Refusal as error:
                raise Refusal(f"{source.path}: {error}{source.advice}") from error


def check_paths(options: argparse.Namespace) -> None:
    for path in options.inputs:
        if not path.exists() or path.is_dir():
            raise Refusal(f"'{path}' is not a file; name the files to read")
    if options.output.exists():
        if not options.output.is_file():
            raise Refusal(f"'{options.output}' is not a regular file; name a file to write")
        with options.output.open("rb") as file:
            if file.read(len(MAGIC)) not in (MAGIC, b""):
                raise Refusal(
                    f"'{options.output}' is no token file to replace; choose another name"
                )
    options.output.parent.mkdir(parents=True, exist_ok=True)


def encoding_name(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def role_name(text: str) -> tuple[str, str]:
    name, equals, role = text.lower().rpartition("=")
    if not equals or role not in ROLES:
        raise argparse.ArgumentTypeError(f"write NAME=ROLE, with one of {', '.join(ROLES)}")
    return name.strip(), role


def template_text(name: str) -> str:
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"{error}; name a Jinja file in UTF-8") from error


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="text or JSON (or .gz), or Parquet")
    add("--model", required=True, help="the model's folder, or its name on the hub")
    add("--output", required=True, type=Path, help="the token file to write")
    add("--format", choices=("text", "json", "parquet"), help="by default, as the file suggests")
    add("--encoding", type=encoding_name, default="utf-8", help="of the inputs; by default UTF-8")
    add("--train-on-prompts", action="store_true", help="mask no prompt from the loss")
    add("--chat-template", type=template_text, metavar="FILE", help="instead of the tokenizer's")
    add("--system-in-user", action="store_true", help="put the system text in the first question")
    add(
        "--role",
        type=role_name,
        action="append",
        default=[],
        metavar="NAME=ROLE",
        help=f"read the role NAME as one of {', '.join(ROLES)}; may be repeated",
    )
    return parser.parse_args()


def say(text: str, stream: TextIO) -> None:
    print(printable(text, stream.encoding), file=stream)


def convert(options: argparse.Namespace) -> None:
    check_paths(options)
    mask_prompts = not options.train_on_prompts
    encoder = Encoder(options.model, options.chat_template, mask_prompts=mask_prompts)
    reader = Reader(
        dict(options.role),
        system_in_user=options.system_in_user,
        has_template=encoder.template is not None,
    )
    conversion = Conversion(encoder, reader)
    sources = (Input(path, options.format, options.encoding) for path in options.inputs)
    try:
        counts = write(options.output, encoder.vocab, conversion.parts(sources), options.inputs)
        if conversion.example:
            place, part = conversion.example
            lines = example(encoder.runs(part.entries))
            say("\n".join([f"An example, from {place}:", *lines]), sys.stdout)
            sys.stdout.flush()  # The notes must not be lost above it.
    finally:
        for line in conversion.notes.lines():
            say(f"make_tokens: {line}", sys.stderr)
    skipped = conversion.notes.counts[SKIPPED]
    say(
        f"{options.output}: {counts.tokens} tokens, of which {counts.targets} count in the loss, "
        f"in {counts.records} record{'s' * (counts.records != 1)}"
        + (f"; {skipped} more {SKIPPED}" if skipped else ""),
        sys.stdout,
    )


def main() -> int:
    try:
        convert(parse_options())
    except (Refusal, OSError) as error:
        say(f"make_tokens: {error}", sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
