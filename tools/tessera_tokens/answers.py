"""Finds the assistant's turns in a rendered chat, in time proportional to its length.

A turn starts where the template's prompt for it ends, and ends where the template would stop if
the turn were the last. The chat up to each turn cannot show these places: rendering all such
chats takes quadratic time, and many templates write a turn differently once others follow it.

So a mark near the end of each message gives the message a place in the whole text. A window of a
few messages, marked in the same way, shows what the template writes after that place. The turn's
edge is as far on as the whole text agrees.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from .marks import MARK, TAG, mark
from .records import Chat, Message, says_something, turn
from .report import Refusal
from .template import Template

UNIT = re.compile(TAG + r"|\[/?[A-Z_]+\]|.", re.DOTALL)
ANY_TAG = re.compile(TAG)
LAST_TAG = re.compile(r"</\w+>\Z")
CANNOT_LOCATE = (
    "the answers cannot be located in what the chat template writes; pass --chat-template with "
    'another, or pass --train-on-prompts and give no "weight"'
)


class Marked(NamedTuple):
    message: Message
    number: int | None  # Of its mark. A system message has none, since templates move it.


def with_mark(message: Message, numbers: dict[str, int]) -> Marked:
    if message["role"] == "system":
        return Marked(message, None)
    # Templates compare messages, so those that are equal must stay so.
    number = numbers.setdefault(repr((message["role"], message["content"])), len(numbers))
    if "tool_calls" in message:
        *calls, last = message["tool_calls"]
        function = {**last["function"], "name": last["function"]["name"] + mark(number)}
        return Marked({**message, "tool_calls": [*calls, {**last, "function": function}]}, number)
    text = message["content"]
    end = len(text.rstrip())
    if message["role"] == "assistant":
        end = len(text) if text.endswith("</think>", 0, end) else end
    elif tag := LAST_TAG.search(text, 0, end):
        end = tag.start()
    return Marked({**message, "content": text[:end] + mark(number) + text[end:]}, number)


def agreement(expected: str, text: str, start: int) -> int:
    """How many characters of `expected` are at `start` in `text`, in whole tags."""
    if text.startswith(expected, start):
        return len(expected)
    units = UNIT.finditer(expected)
    return next(u.start() for u in units if not text.startswith(u[0], start + u.start()))


class Locator:
    def __init__(self, template: Template, chat: Chat, whole: str, turns: set[int]) -> None:
        self.template = template
        self.tools = chat.tools
        self.whole = whole
        self.turns = turns
        numbers: dict[str, int] = {}
        self.marked = [with_mark(message, numbers) for message in chat.messages]
        # A mark would hide that a turn is empty. Before a question, nothing needs that mark.
        for i, message in enumerate(chat.messages):
            idle = message["role"] == "assistant" and not says_something(message)
            if (
                idle
                and i not in turns
                and all(m["role"] == "user" for m in chat.messages[i + 1 : i + 2])
            ):
                self.marked[i] = Marked(message, None)
        text, self.places = self.render(self.marked)
        if text != whole:
            raise Refusal(CANNOT_LOCATE)

    def render(self, marked: list[Marked], *, ask: bool = False) -> tuple[str, list[int]]:
        """The text without marks, and for each message the place of the last mark up to it."""
        text = self.template.render([each.message for each in marked], self.tools, ask=ask)
        found = ((int(m[1]), m.start() - i * len(m[0])) for i, m in enumerate(MARK.finditer(text)))
        places, place = [], 0
        for each in marked:
            if each.number is not None:
                place = next((at for number, at in found if number == each.number), -1)
                if place < 0:
                    raise Refusal(CANNOT_LOCATE)
            places.append(place)
        return MARK.sub("", text), places

    def windows(self) -> Iterator[tuple[int, list[Marked]]]:
        """Each of the assistant's turns, with enough before it to make a well-formed chat."""
        roles = [each.message["role"] for each in self.marked]
        system = self.marked[:1] if roles[0] == "system" else []
        context: list[Marked] = []
        question: list[Marked] = []
        start = 0
        for i, role in enumerate(roles):
            if role == "user":
                question = [self.marked[i]]
            elif role == "assistant":
                yield i, context + self.marked[start:i]
                context, start = system + question, i

    def start(self, i: int, window: list[Marked]) -> int:
        if all(each.number is None for each in window):  # The assistant speaks first.
            text, places = self.render([*window, with_mark(turn("assistant", ""), {})])
            return agreement(text[: places[-1]], self.whole, 0)
        asking, places = self.render(window, ask=True)
        origin = self.places[i - 1]
        start = origin + agreement(asking[places[-1] :], self.whole, origin)
        agreed = places[-1] + start - origin
        if agreed == len(asking):
            return start
        # It is usual that the prompt ends in more than a turn starts with, such as <think>.
        prompt = agreement(self.render(window)[0], asking, 0)
        if agreed >= prompt:
            return start
        # The previous turn ends in another way when it is not the last.
        for end in reversed([unit.end() for unit in UNIT.finditer(asking, prompt)]):
            opening = asking[prompt:end]
            if opening.strip() and (at := self.whole.find(opening, start, self.places[i])) >= 0:
                return at + len(opening)
        raise Refusal(CANNOT_LOCATE)

    def end(self, i: int, window: list[Marked]) -> int:
        text, places = self.render([*window, self.marked[i]])
        closing, origin = text[places[-1] :], self.places[i]
        eos = self.template.tokenizer.eos_token
        if eos and eos in closing:  # Some templates go on to prompt for another turn, unasked.
            closing = closing.removesuffix(closing.rpartition(eos)[2].lstrip())
        agreed = agreement(closing, self.whole, origin)
        if closing.strip() and not closing[:agreed].strip():
            # The turn ends in another tag when it is not the last, and must still learn to end.
            tag = ANY_TAG.match(self.whole, origin + agreed)
            return tag.end() if tag else origin + agreed
        return origin + agreed

    def spans(self) -> Iterator[tuple[int, int]]:
        """Where the chosen turns start and end, in characters."""
        for i, window in self.windows():
            if i in self.turns:
                yield min(self.start(i, window), self.places[i]), self.end(i, window)
