"""What the user is told: refusals, notes on what was left out, and an example."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

MAX_NOTES = 50
EXAMPLE_RUNS = 12
EXAMPLE_RUN_CHARACTERS = 300


class Refusal(Exception):
    """Input that cannot be used. The message names the cause and the remedy."""


class Notes:
    """Counts the records to which each note applies, and keeps the place of the first."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, str] = {}

    def add(self, place: str, note: str) -> None:
        # Notes quote the names of fields, of which a file may have any number.
        if '"' in note and note not in self.counts and len(self.counts) >= MAX_NOTES:
            note = "further fields are not used"
        self.counts[note] += 1
        self.places.setdefault(note, place)

    def lines(self) -> Iterator[str]:
        for note, count in self.counts.items():
            records = "1 record, at" if count == 1 else f"{count} records, first at"
            yield f"{records} {self.places[note]}: {note}"


def quoted(value: Any) -> str:
    return json.dumps(value, default=repr)[:60]


def printable(text: str, encoding: str | None) -> str:
    """Spells out all that a terminal would obey or could not show, but for line breaks."""
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def example(runs: list[tuple[bool, str]]) -> Iterator[str]:
    """A line for each run of text, which is trained or not."""
    half = EXAMPLE_RUN_CHARACTERS // 2
    for index, (trained, text) in enumerate(runs):
        if EXAMPLE_RUNS // 2 <= index < len(runs) - EXAMPLE_RUNS // 2:
            if index == EXAMPLE_RUNS // 2:
                yield "  ..."
            continue
        shown = repr(text) if len(text) <= 2 * half else f"{text[:half]!r} ... {text[-half:]!r}"
        yield f"  {'TRAINED' if trained else 'masked '} {shown}"
