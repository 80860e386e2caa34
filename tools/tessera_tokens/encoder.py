"""Turns text into the entries of a token file: ids, with MASK on those that are no targets."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path

from .answers import Locator
from .records import Chat, Pair
from .report import Refusal
from .template import Template
from .token_file import MASK

USUAL_PADDING = 1024  # What TokenFile::require_vocab allows.
PIECE_CHARACTERS = 1 << 18
CONTEXT_CHARACTERS = 64
# No tokenizer joins across the end of a word, and few do across the start of a line.
CUTS = (re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))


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


def tokens_within(text: str, starts: list[int], ends: list[int], span: tuple[int, int]) -> slice:
    """A token across an edge goes with the later side, unless it has only blanks there."""

    def edge(at: int) -> int:
        i = bisect_right(ends, at)
        earlier = i < len(ends) and text[starts[i] : at].strip() and text[at : ends[i]].isspace()
        return i + 1 if earlier else i

    return slice(edge(span[0]), edge(span[1]))


class Encoder:
    def __init__(self, source: str, template: str | None, *, mask_prompts: bool) -> None:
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
        if template is not None:
            self.tokenizer.chat_template = template
        self.template = Template(self.tokenizer) if self.tokenizer.chat_template else None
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

    def pair(self, pair: Pair) -> list[int]:
        """Gives no entries if there is nothing to learn."""
        if not (pair.completion or pair.prompt and not self.mask_prompts):
            return []
        ids = self.ids(pair.prompt + pair.completion)
        count = common_length(self.ids(pair.prompt), ids) if self.mask_prompts else 0
        start = [] if masked(ids[:1]) == self.start else self.start
        return (
            start + masked(ids[:count]) + ids[count:] + ([] if ids[-1:] == self.end else self.end)
        )

    def chat(self, chat: Chat) -> tuple[list[int], list[str]]:
        """The entries, or none if there is nothing to learn, and notes on what they leave out."""
        if not self.template:
            raise Refusal(
                "this tokenizer has no chat template; pass --chat-template, "
                'or use only "prompt" and "completion" texts'
            )
        if not (chat.answers if self.mask_prompts else chat.messages):
            return [], []
        chat, text, notes = self.template.whole(chat)
        exceptions = chat.answers if self.mask_prompts else chat.unwanted
        if not exceptions:
            return self.ids(text), notes
        if not self.tokenizer.is_fast:
            raise Refusal("this tokenizer cannot locate answers; give it a tokenizer.json")
        text.encode()  # As in ids().
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = list(encoded["input_ids"]), encoded["offset_mapping"]
        starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
        entries, inside = (masked(ids), ids) if self.mask_prompts else (ids, masked(ids))
        for span in Locator(self.template, chat, text, set(exceptions)).spans():
            tokens = tokens_within(text, starts, ends, span)
            entries[tokens] = inside[tokens]
        return entries, notes

    def runs(self, entries: list[int]) -> list[tuple[bool, str]]:
        """A record's text, in runs that are trained or not."""
        entries = masked(entries[:1]) + entries[1:]
        return [
            (trained, self.tokenizer.decode([entry & ~MASK for entry in run]))
            for trained, run in itertools.groupby(entries, lambda entry: entry < MASK)
        ]
