"""Renders a chat, with its tool calls in the form that the chat template understands."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .omissions import omissions
from .records import Chat, Message
from .report import Refusal


class Rendered(NamedTuple):
    chat: Chat  # As the template was given it.
    text: str
    notes: list[str]


def as_object(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            return json.loads(arguments or "{}")
    return arguments


def as_text(arguments: Any) -> Any:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=str)


def with_calls_as(message: Message, spell: Callable[[Any], Any], no_text: str | None) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        {**call, "function": {**function, "arguments": spell(function["arguments"])}}
        for call in message["tool_calls"]
        for function in [call["function"]]
    ]
    return {**message, "content": message["content"] or no_text, "tool_calls": calls}


def other_forms(chat: Chat) -> Iterator[Chat]:
    """Templates want arguments as an object or as JSON text, and no text as "" or as null."""
    if any("tool_calls" in message for message in chat.messages):
        for spell in (as_object, as_text):
            for no_text in ("", None):
                messages = [with_calls_as(each, spell, no_text) for each in chat.messages]
                yield dataclasses.replace(chat, messages=messages)


def check_calls(chat: Chat, text: str) -> None:
    """A template that wants another form may print this one wrongly, and raise nothing."""
    calls = (call for message in chat.messages for call in message.get("tool_calls", []))
    texts = (a for call in calls if isinstance(a := call["function"]["arguments"], str))
    first = next((each for each in texts if each.lstrip().startswith("{")), None)
    if first and (json.dumps(first, ensure_ascii=False) in text or "{" + first + "}" in text):
        raise Refusal('the chat template garbles "arguments" that are text; make them valid JSON')
    if any(message["content"] is None for message in chat.messages):
        said = json.dumps([chat.messages, chat.tools], default=str)
        if "None" in text and "None" not in said:
            raise Refusal('the chat template prints a null "content" as None; make it ""')


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, messages: list[Message], tools: Any, *, ask: bool = False) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=ask
            )
        except Exception as error:  # A template may raise anything.
            remedy = "change the record, or pass --chat-template"
            if messages[0]["role"] == "system":
                remedy += ", or --system-in-user if it takes no system message"
            raise Refusal(f"the chat template failed: {error}; {remedy}") from error
        return str(text)

    def as_given(self, chat: Chat) -> Rendered:
        text = self.render(chat.messages, chat.tools)
        notes = omissions(chat, text, self.render)
        check_calls(chat, text)
        return Rendered(chat, text, notes)

    def whole(self, chat: Chat) -> Rendered:
        try:
            return self.as_given(chat)
        except Refusal as error:
            refusals = [error]
        for form in other_forms(chat):
            try:
                return self.as_given(form)
            except Refusal as error:
                refusals.append(error)
        # A form that the template could render at all shows best what is wrong.
        raise next((each for each in refusals if not each.__cause__), refusals[0])
