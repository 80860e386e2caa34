"""Finds the parts of a chat that a template leaves out, by marking each in a copy."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from .marks import MARK, TAG, mark
from .records import REASONING_FIELDS, Chat, Message
from .report import Refusal, quoted

Render = Callable[[list[Message], Any], str]

OTHER_TEMPLATE = "pass --chat-template with a template that keeps it"
SYSTEM = "a system message; pass --system-in-user to keep the first one"
REASONING = (
    "reasoning; if it keeps that of the last answer, make a record for each answer, "
    f"or else {OTHER_TEMPLATE}"
)
BESIDE_CALLS = f"the text beside a tool call; {OTHER_TEMPLATE}"
TOOLS = f"the list of tools, or a part of it; {OTHER_TEMPLATE}"
# These give a message's structure, and templates check their form.
STRUCTURE = {"role", "content", "tool_calls", "tool_call_id"}


def field_note(key: str) -> str:
    return REASONING if key in REASONING_FIELDS else f"the field {quoted(key)} of a message"


def extras(message: Message) -> list[str]:
    known = STRUCTURE | {"name"} if message["role"] == "tool" else STRUCTURE  # The call has it.
    return [key for key, value in message.items() if key not in known and value not in ("", [])]


class MarkedCopy:
    def __init__(self, chat: Chat) -> None:
        # For each mark, what its loss means: a note, or a refusal if the chat is then senseless.
        self.losses: list[str | Refusal] = []
        self.messages = [self.message(each, i) for i, each in enumerate(chat.messages, 1)]
        self.tools = chat.tools and [self.tool(each) for each in chat.tools]

    def mark(self, loss: str | Refusal) -> str:
        self.losses.append(loss)
        return mark(len(self.losses) - 1)

    def text(self, text: str, loss: str | Refusal) -> str:
        pieces = re.split(f"({TAG})", text)
        if not any(piece.strip() for piece in pieces[::2]):
            return text + self.mark(loss) if text.strip() else text
        for i in range(0, len(pieces), 2):
            if pieces[i].strip():
                pieces[i] = self.mark(loss) + pieces[i] + self.mark(loss)
        return "".join(pieces)

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = dict(tool["function"])
        for key in ("name", "description"):
            if function.get(key) and isinstance(function[key], str):
                function[key] += self.mark(TOOLS)
        schema = function.get("parameters")
        if isinstance(schema, dict) and isinstance(known := schema.get("properties"), dict):
            added = {self.mark(TOOLS): {"type": "string", "description": ""}} if known else {}
            function["parameters"] = {**schema, "properties": known | added}
        return {**tool, "function": function}

    def call(self, call: dict[str, Any], loss: Refusal) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if arguments and isinstance(arguments, dict):
            arguments = {**arguments, "mark": self.mark(loss)}
        elif arguments and isinstance(arguments, str):
            arguments += self.mark(loss)
        return {**call, "function": {"name": name + self.mark(loss), "arguments": arguments}}

    def message(self, message: Message, number: int) -> Message:
        def refusal(part: str) -> Refusal:
            return Refusal(
                f"the chat template leaves out {part} of message {number} ({message['role']}); "
                f"remove such records, or {OTHER_TEMPLATE}"
            )

        copy = dict(message)
        loss: str | Refusal = SYSTEM if message["role"] == "system" else refusal("the text")
        if calls := message.get("tool_calls"):
            copy["tool_calls"] = [self.call(call, refusal("a tool call")) for call in calls]
            loss = BESIDE_CALLS
        if text := message["content"]:
            thought, tag, said = text.rpartition("</think>")
            if message["role"] != "assistant":
                thought, tag, said = "", "", text
            if thought.replace("<think>", "").strip():
                thought = self.text(thought, REASONING)
            copy["content"] = thought + tag + self.text(said, loss)
        for key in extras(message):
            if isinstance(message[key], str):
                copy[key] = self.text(message[key], field_note(key))
        return copy


def omissions(chat: Chat, whole: str, render: Render) -> list[str]:
    """Notes on what `whole` lacks. The lack of a turn or a call is refused."""
    copy = MarkedCopy(chat)
    kept = set(map(int, MARK.findall(render(copy.messages, copy.tools))))
    notes = []
    for number, loss in enumerate(copy.losses):
        if number not in kept:
            if isinstance(loss, Refusal):
                raise loss
            notes.append(loss)
    # A field that is not text can hold no mark, so the chat is rendered without it.
    unmarked = {k for m in chat.messages for k in extras(m) if not isinstance(m[k], str)}
    for key in sorted(unmarked):
        without = [{k: value for k, value in m.items() if k != key} for m in chat.messages]
        if render(without, chat.tools) == whole:
            notes.append(field_note(key))
    return [f"the chat template leaves out {note}" for note in dict.fromkeys(notes)]
