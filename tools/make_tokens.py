#!/usr/bin/env python3
"""Turns text, or JSON records, into a token file with a model's own tokenizer.

A text file is one document. A record has "text"; or "prompt" and "completion"; or "messages",
which go through the tokenizer's chat template. Prompts, and all that the assistant did not say,
are masked from the loss.

It needs: pip install transformers jinja2
"""

from __future__ import annotations

import argparse
import codecs
import contextlib
import gzip
import json
import os
import re
import stat
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

MAGIC = b"\x89TOKENS\n"
HEADER = struct.Struct("<8sIIQ")  # The magic, the version, the vocabulary and the count.
MASK = 1 << 31
USUAL_PADDING = 1024  # What TokenFile::require_vocab allows.

PIECE_CHARACTERS = 1 << 18
CONTEXT_CHARACTERS = 64
MAX_LINE_CHARACTERS = 100_000_000
MAX_MESSAGES = 10_000  # Locating each answer takes a pass over all before it.
# No tokenizer joins across the end of a word, and few do across the start of a line.
CUTS = (re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))
RECORD_SUFFIXES = {".json", ".jsonl", ".ndjson"}
TABLE_SUFFIXES = {".arrow", ".csv", ".parquet", ".tsv", ".xlsx"}


class Refusal(Exception):
    """Input that cannot be used. The message names the cause and the remedy."""


def masked(ids: list[int]) -> list[int]:
    return [token | MASK for token in ids]


def common_length(left: list[int], right: list[int]) -> int:
    pairs = enumerate(zip(left, right))  # noqa: B905
    return next((i for i, (a, b) in pairs if a != b), min(len(left), len(right)))


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut where the tokens do not change."""
    rest = ""
    for chunk in chunks:
        rest += chunk
        if len(rest) >= PIECE_CHARACTERS:
            cut = next((found.end() for cut in CUTS if (found := cut.match(rest))), len(rest))
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest


def text_of(record: dict[str, Any], key: str) -> str:
    value = record.get(key)
    if isinstance(value, (int, float)):
        return json.dumps(value)
    if not isinstance(value, str):
        raise Refusal(f'"{key}" must be text, not {json.dumps(value)[:60]}')
    return value


def with_plain_content(message: dict[str, Any]) -> dict[str, Any]:
    """Joins a content that is a list of text parts."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    for part in parts:
        if not isinstance(part, dict) or part.get("type") != "text":
            raise Refusal(
                f'"content" has the part {json.dumps(part)[:60]}; keep only those of "type": "text"'
            )
    return {**message, "content": "".join(text_of(part, "text") for part in parts)}


def messages_of(record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    value = record.get(key)
    if not isinstance(value, list) or not all(
        isinstance(each, dict) and "role" in each and ("content" in each or "tool_calls" in each)
        for each in value
    ):
        raise Refusal(f'"{key}" must be a list of objects with "role" and "content"')
    return [with_plain_content(each) for each in value]


def is_switched_off(message: dict[str, Any]) -> bool:
    weight = message.get("weight")
    if weight not in (None, 0, 1, "0", "1"):
        raise Refusal(f'"weight" must be 0 or 1, not {json.dumps(weight)[:60]}')
    return weight in (0, "0")


class Encoder:
    """Gives the entries of a token file: ids, with MASK on those that are no targets."""

    def __init__(self, source: str, mask_prompts: bool) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        try:
            import transformers  # type: ignore[import-not-found, unused-ignore]
        except ImportError as error:
            raise Refusal(f"{error}; run: pip install transformers jinja2") from error
        remedy = "give the model's folder, with its tokenizer files"
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False
            )
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise Refusal(f"cannot load a tokenizer from '{source}': {error}\n{remedy}") from error
        if set(self.ids("a")) <= set(self.tokenizer.all_special_ids):
            raise Refusal(f"'{source}' has no vocabulary; {remedy}")
        self.vocab: int = max(self.tokenizer.get_vocab().values()) + 1
        # tessera tells another tokenizer by its size, and allows only for the usual padding.
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            padded = int(json.loads(Path(source, "config.json").read_bytes())["vocab_size"])
            if self.vocab + USUAL_PADDING < padded < MASK:
                self.vocab = padded
        self.mask_prompts = mask_prompts
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        self.start = masked([bos]) if self.tokenizer.encode("a")[0] == bos else []
        self.end = [] if eos is None else [eos]

    def ids(self, text: str) -> list[int]:
        text.encode()  # The tokenizer's own error does not say that half a surrogate pair is wrong.
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def document(self, chunks: Iterable[str]) -> Iterator[list[int]]:
        # Some tokenizers mark the start of a text, so each piece is given the end of the last.
        context = ""
        last: list[int] = []
        for piece in pieces(chunks):
            if not context:
                yield self.start
            before, both = self.ids(context), self.ids(context + piece)
            last = both[len(before) :] if both[: len(before)] == before else self.ids(piece)
            yield last
            context = piece[-CONTEXT_CHARACTERS:]
        if last and last[-1:] != self.end:
            yield self.end

    def completion(self, prompt: str, completion: str) -> list[int]:
        ids = self.ids(prompt + completion)
        count = common_length(self.ids(prompt), ids) if self.mask_prompts else 0
        start = [] if masked(ids[:1]) == self.start else self.start
        return (
            start + masked(ids[:count]) + ids[count:] + ([] if ids[-1:] == self.end else self.end)
        )

    def render(self, messages: list[dict[str, Any]], tools: Any, *, ask: bool = False) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=ask
            )
        except Exception as error:  # A template may raise anything.
            raise Refusal(f"the chat template failed: {error}") from error
        return str(text)

    def opening(self, whole: str, tools: Any) -> str:
        """What the template puts before the words of an assistant who speaks first."""
        other = self.render([{"role": "assistant", "content": "\ue000"}], tools)
        return os.path.commonprefix([whole, other])

    def chat(self, messages: list[dict[str, Any]], first: int, tools: Any) -> list[int]:
        """Trains on what the assistant says from message `first` on."""
        if not self.tokenizer.chat_template:
            raise Refusal(
                'this tokenizer has no chat template; use "prompt" and "completion" texts'
            )
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        unwanted = [i for i in turns if is_switched_off(messages[i])]
        answers = [i for i in turns if i >= first]
        if not answers and self.mask_prompts:
            raise Refusal('no message has the role "assistant", so nothing would be learnt')
        whole = self.render(messages, tools)
        ids = self.ids(whole)
        if self.mask_prompts:
            entries, inside = masked(ids), ids
            exceptions = [i for i in answers if i not in unwanted]
        else:
            entries, inside, exceptions = list(ids), masked(ids), unwanted
        if exceptions and len(messages) > MAX_MESSAGES:
            raise Refusal(f"a chat may have at most {MAX_MESSAGES} messages; split it")
        for i in exceptions:
            before = self.render(messages[:i], tools, ask=True) if i else self.opening(whole, tools)
            after = self.render(messages[: i + 1], tools)
            if not (whole.startswith(before.rstrip()) and whole.startswith(after.rstrip())):
                raise Refusal(
                    "the chat template rewrites earlier turns, so the answers cannot be located; "
                    'pass --train-on-prompts and give no "weight", '
                    'or use "prompt" and "completion" texts'
                )
            begin, end = (common_length(self.ids(text), ids) for text in (before, after))
            entries[begin:end] = inside[begin:end]
        return entries

    def record(self, record: Any) -> Iterable[list[int]]:
        if not isinstance(record, dict):
            raise Refusal(f"expected an object, but found {json.dumps(record)[:60]}")
        # Tables with several kinds of row are exported with nulls.
        keys = {key for key, value in record.items() if value is not None}
        if "messages" in keys:
            return [self.chat(messages_of(record, "messages"), 0, record.get("tools"))]
        if {"prompt", "completion"} <= keys and isinstance(record["prompt"], list):
            prompt = messages_of(record, "prompt")
            messages = prompt + messages_of(record, "completion")
            return [self.chat(messages, len(prompt), record.get("tools"))]
        if {"prompt", "completion"} <= keys:
            return [self.completion(text_of(record, "prompt"), text_of(record, "completion"))]
        if "text" in keys:
            return self.document([text_of(record, "text")])
        raise Refusal(
            f"the record has {sorted(keys)}; "
            'give it "text", or "prompt" and "completion", or "messages"'
        )


def open_text(path: Path, encoding: str) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding)
    return path.open(encoding=encoding)


def chunks_of(read: Callable[[int], str], size: int) -> Iterator[str]:
    while chunk := read(size):
        if "\0" in chunk:
            raise Refusal("it has zero bytes; if it is UTF-16 text, pass --encoding utf-16-le")
        yield chunk


def parse(text: str, first_line: int) -> Any:
    try:
        # pandas has NaN where a value is missing, and that is no text to learn.
        return json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise Refusal(f"line {line}: {error.msg}; write one JSON object on each line") from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"line {first_line}: a number is too long, or nesting too deep") from error


def records(stream: IO[str]) -> Iterator[tuple[str, Any]]:
    """Each with its place. A file that is one JSON list is read whole."""
    for number, line in enumerate(chunks_of(stream.readline, MAX_LINE_CHARACTERS + 1), 1):
        too_long = len(line) > MAX_LINE_CHARACTERS
        line = line.lstrip("\ufeff")  # Files that were joined keep their marks.
        if line.lstrip().startswith("["):
            whole = line + "".join(chunks_of(stream.read, PIECE_CHARACTERS))
            for index, record in enumerate(parse(whole, number), 1):
                yield f"record {index}", record
        elif too_long:
            raise Refusal(f"line {number} has over {MAX_LINE_CHARACTERS} characters; split it")
        elif line.strip():
            yield f"line {number}", parse(line.rstrip(), number)


def entries_of(path: Path, encoder: Encoder, options: argparse.Namespace) -> Iterator[list[int]]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in TABLE_SUFFIXES and not options.format:
        raise Refusal("it is a table; convert it to JSON lines, or pass --format text")
    with open_text(path, options.encoding) as stream:
        if (options.format or ("json" if suffix in RECORD_SUFFIXES else "text")) == "text":
            yield from encoder.document(chunks_of(stream.read, PIECE_CHARACTERS))
            return
        for place, record in records(stream):
            try:
                yield from encoder.record(record)
            except (Refusal, UnicodeEncodeError) as error:
                raise Refusal(f"{place}: {error}") from error


def all_entries(encoder: Encoder, options: argparse.Namespace) -> Iterator[list[int]]:
    for path in options.inputs:
        try:
            yield from entries_of(path, encoder, options)
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise Refusal(
                f"{path} is not {error.encoding} text near {near!r}; save it as UTF-8, or name its "
                "encoding, as in --encoding utf-16 or --encoding cp1252; if it is gzipped, end its "
                "name in .gz"
            ) from error
        except UnicodeError as error:
            raise Refusal(f"{path}: {error}; name the byte order, as in utf-16-le") from error
        except (Refusal, EOFError, gzip.BadGzipFile, zlib.error, RecursionError) as error:
            raise Refusal(f"{path}: {error}") from error


def mode_like(sources: Iterable[Path], group: int) -> int:
    """The most that a file of that group may allow, if it is to show no more than its sources."""
    mode = 0o777
    for source in sources:
        status = source.stat()
        if not stat.S_ISREG(status.st_mode):  # A pipe's mode says nothing of its contents.
            continue
        mode &= status.st_mode | stat.S_IRWXU
        if status.st_gid != group:  # Either group may then have members who are not in the other.
            both = status.st_mode & (status.st_mode >> 3) & stat.S_IRWXO
            mode &= stat.S_IRWXU | both << 3 | both
    return mode


def create(partial: Path, output: Path, sources: list[Path]) -> IO[bytes]:
    """With the mode of the file that it replaces, or the usual one, less what `sources` deny."""
    if output.exists():
        mode, sources = output.stat().st_mode, [output, *sources]
    else:
        umask = os.umask(0o077)
        os.umask(umask)
        mode = 0o666 & ~umask
    # Whoever opens a file before its mode narrows can read all that comes later.
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with contextlib.suppress(PermissionError):  # Some file systems have no groups or modes.
        if output.exists():
            os.fchown(descriptor, -1, output.stat().st_gid)
    with contextlib.suppress(PermissionError):
        os.fchmod(descriptor, mode & mode_like(sources, os.fstat(descriptor).st_gid))
    return os.fdopen(descriptor, "wb")


def write(
    output: Path, vocab: int, entries: Iterable[list[int]], sources: list[Path]
) -> tuple[int, int]:
    """Returns the numbers of tokens and of targets. A failure leaves an older file as it was."""
    partial = output.with_name(f"{output.name}.{os.getpid()}.partial")
    tokens = targets = 0
    try:
        with create(partial, output, sources) as file:
            file.seek(HEADER.size)
            for ids in entries:
                file.write(struct.pack(f"<{len(ids)}I", *ids))
                targets += sum(entry < MASK for entry in ids[0 if tokens else 1 :])
                tokens += len(ids)
            if not targets:
                raise Refusal("the input has nothing to learn from; give it some text")
            file.seek(0)
            file.write(HEADER.pack(MAGIC, 1, vocab, tokens))
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
    return tokens, targets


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


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="text or JSON lines, plain or .gz")
    add("--model", required=True, help="the model's folder, or its name on the hub")
    add("--output", required=True, type=Path, help="the token file to write")
    add("--format", choices=("text", "json"), help="by default json for .json, .jsonl and .ndjson")
    add("--encoding", type=encoding_name, default="utf-8", help="of the inputs; by default UTF-8")
    add("--train-on-prompts", action="store_true", help="mask no prompt from the loss")
    options = parser.parse_args()
    try:
        check_paths(options)
        encoder = Encoder(options.model, mask_prompts=not options.train_on_prompts)
        entries = all_entries(encoder, options)
        tokens, targets = write(options.output, encoder.vocab, entries, options.inputs)
    except (Refusal, OSError) as error:
        print(f"make_tokens: {error}", file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    print(f"{options.output}: {tokens} tokens, of which {targets} count in the loss")
    return 0


if __name__ == "__main__":
    sys.exit(main())
