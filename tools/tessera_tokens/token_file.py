"""Writes a token file. docs/token-files.md gives the format."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
import sys
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

from .report import Refusal

MAGIC = b"\x89TOKENS\n"
VERSION = 2
HEADER = struct.Struct("<8sIIQQ")  # The magic, version, vocabulary, tokens and records.
MASK = 1 << 31
RUNS_ON = 1 << 63


class Part(NamedTuple):
    """A whole record, or some plain text, which joins any plain text just before it."""

    entries: list[int]  # Ids, with MASK on those that are no targets.
    runs_on: bool


class Counts(NamedTuple):
    tokens: int
    targets: int
    records: int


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


def write(output: Path, vocab: int, parts: Iterable[Part], sources: list[Path]) -> Counts:
    """A failure leaves an older file as it was."""
    partial = output.with_name(f"{output.name}.{os.getpid()}.partial")
    tokens = targets = 0
    ends = array("Q")
    try:
        with create(partial, output, sources) as file:
            file.seek(HEADER.size)
            for entries, runs_on in parts:
                if not entries:
                    continue
                file.write(struct.pack(f"<{len(entries)}I", *entries))
                tokens += len(entries)
                if runs_on and ends and ends[-1] & RUNS_ON:
                    ends.pop()
                else:
                    entries = entries[1:]  # Nothing comes before a record's first token.
                targets += sum(entry < MASK for entry in entries)
                ends.append(tokens + runs_on * RUNS_ON)
            if not targets:
                raise Refusal("the input has nothing to learn from; give it some text or answers")
            if sys.byteorder == "big":
                ends.byteswap()
            ends.tofile(file)
            file.seek(0)
            file.write(HEADER.pack(MAGIC, VERSION, vocab, tokens, len(ends)))
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
    return Counts(tokens, targets, len(ends))
