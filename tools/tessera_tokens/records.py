"""Brings every published form of a record to a document, a pair or a chat."""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from .inputs import DECODER
from .report import Refusal, quoted

Message = dict[str, Any]

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
CALLER_ROLES = ("function_call", "tool_call")  # In ShareGPT, these have a call for their text.
CHAT_FIELDS = ("messages", "conversations", "conversation")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass
class Document:
    text: str


@dataclass
class Pair:
    prompt: str
    completion: str


@dataclass
class Chat:
    messages: list[Message]  # With a role of ROLES. Only a turn of calls may lack a text.
    tools: list[Any] | None
    answers: list[int]  # The assistant's turns that are to be learnt.
    unwanted: list[int]  # Those of weight 0.


class Fields:
    """An object whose fields are taken out as they are used, so that the rest can be named."""

    def __init__(self, value: Any) -> None:
        if not isinstance(value, dict):
            raise Refusal(f"expected an object, but found {quoted(value)}; write it as {{...}}")
        # Tables with several kinds of row are exported with nulls.
        self.rest = {key: each for key, each in value.items() if each is not None}
        self.names = {self.plain(key) for key in value}

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def plain(key: str) -> str:
        return re.sub(r"[\s_-]", "", key.lower())

    def keys(self, *names: str) -> list[str]:
        wanted = [self.plain(name) for name in names]
        return [key for key in self.rest if self.plain(key) in wanted]

    def take(self, *names: str) -> Any:
        """The field that has one of these names, or None."""
        keys = self.keys(*names)
        values = [self.rest.pop(key) for key in keys]
        filled = [value for value in values if value not in ("", [])] or values or [None]
        if any(value != filled[0] for value in filled):
            raise Refusal(f"{' and '.join(map(quoted, keys))} disagree; keep one of them")
        return filled[0]

    def text(self, *names: str) -> str:
        value = self.take(*names)
        return "" if value is None else text_of(value, names[0])


def text_of(value: Any, name: str) -> str:
    if isinstance(value, (int, float)):
        return json.dumps(value)
    if not isinstance(value, str):
        raise Refusal(f'"{name}" must be text, not {quoted(value)}')
    return value


def list_of(value: Any, name: str) -> list[Any]:
    """Tables often hold a list as JSON text, and a list of one as its element."""
    if isinstance(value, str):
        try:
            value = DECODER.decode(value) if value.strip() else None
        except ValueError as error:
            raise Refusal(f'"{name}" must be a JSON list, not {quoted(value)}') from error
    if value is not None and not isinstance(value, (list, dict)):
        raise Refusal(f'"{name}" must be a list, not {quoted(value)}')
    return [value] if isinstance(value, dict) else value or []


def content_of(value: Any, name: str) -> str:
    """Joins a content that is a list of text parts."""
    if not isinstance(value, list):
        return text_of(value, name)
    for part in value:
        if not isinstance(part, dict) or part.get("type") != "text":
            raise Refusal(f'"{name}" has the part {quoted(part)}; keep only "type": "text" parts')
    return "".join(text_of(part.get("text"), "text") for part in value)


def result_of(value: Any) -> Any:
    """A tool may return data instead of text."""
    parts = isinstance(value, list) and any(isinstance(p, dict) and "type" in p for p in value)
    if isinstance(value, (dict, list)) and not parts:
        return json.dumps(value, ensure_ascii=False, default=str)
    return value


def as_function(value: Any, name: str) -> dict[str, Any]:
    """A call or a tool, as {"type": "function", "function": {"name": ...}}."""
    if isinstance(value, dict) and "function" not in value:
        outer = {key: value[key] for key in ("id", "type") if key in value}
        value = {**outer, "function": {k: each for k, each in value.items() if k not in outer}}
    function = value["function"] if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal(f'"{name}" has {quoted(value)}; give each function a "name"')
    return dict(value) if "type" in value else {"type": "function", **value}


def call_of(value: Any) -> dict[str, Any]:
    call = as_function(value, "tool_calls")
    function = dict(call["function"])
    if function.get("arguments") is None:
        function["arguments"] = function.pop("parameters", {})
    if unknown := sorted(k for k in function.keys() - {"name", "arguments"} if function[k]):
        raise Refusal(f'a call has {quoted(unknown)}; give it only "name" and "arguments"')
    return {**call, "function": function}


def is_switched_off(weight: Any) -> bool:
    if weight not in (None, 0, 1, "0", "1"):
        raise Refusal(f'"weight" must be 0 or 1, not {quoted(weight)}')
    return weight in (0, "0")


def says_something(message: Message) -> bool:
    others = ("tool_calls", *REASONING_FIELDS)
    return bool((message["content"] or "").strip()) or any(map(message.get, others))


def turn(role: str, text: str) -> Message:
    return {"role": role, "content": text}


class Reader:
    def __init__(self, roles: dict[str, str], *, system_in_user: bool, has_template: bool) -> None:
        self.roles = {name: role for role, names in ROLES.items() for name in names} | roles
        self.system_in_user = system_in_user
        self.has_template = has_template

    def message(self, value: Any) -> Message:
        fields = Fields(value)
        name, content = fields.take("role", "from"), fields.take("content", "value")
        calls = list_of(fields.take("tool_calls", "function_call"), "tool_calls")
        has_text = fields.names & {"content", "value"}
        if not isinstance(name, str) or not (has_text or calls or not fields.rest):
            raise Refusal(
                f'it has {sorted(value)}; give it "role" and "content", or "from" and "value"'
            )
        role = self.roles.get(name.strip().lower())
        if role is None and name.strip().lower() in CALLER_ROLES:
            role, calls, content = "assistant", calls + list_of(content, name), ""
        if role is None:
            raise Refusal(
                f"the role {quoted(name)} is unknown; say which of {', '.join(ROLES)} it is, "
                f"as in --role {quoted(name + '=assistant')}"
            )
        if calls and role != "assistant":
            raise Refusal(f'the role {quoted(name)} has "tool_calls"; give them to the assistant')
        if content is not None:
            content = content_of(result_of(content) if role == "tool" else content, "content")
        message = {"role": role, "content": content if calls else content or ""}
        if calls:
            message["tool_calls"] = [call_of(call) for call in calls]
        if is_switched_off(fields.take("weight")):
            message["weight"] = 0
        return message | fields.rest

    def messages(self, value: Any, name: str) -> list[Message]:
        messages = []
        for number, each in enumerate(list_of(value, name), 1):
            try:
                messages.append(self.message(each))
            except Refusal as error:
                raise Refusal(f'message {number} of "{name}": {error}') from error
        return messages

    def chat(self, fields: Fields, prompt: list[Message], rest: list[Message]) -> Chat:
        """Only what the assistant says in `rest` is to be learnt."""
        messages = prompt + rest
        system = content_of(fields.take("system", "system_prompt") or "", "system")
        if system.strip():
            own = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
            if own is not None and own.strip() not in ("", system.strip()):
                raise Refusal('"system" and the first message disagree; keep one of them')
            messages[: 0 if own is None else 1] = [turn("system", system)]
        if self.system_in_user and messages and messages[0]["role"] == "system":
            system = messages.pop(0)["content"]
            if user := next((each for each in messages if each["role"] == "user"), None):
                user["content"] = "\n\n".join(filter(None, (system, user["content"])))
            else:
                messages.insert(0, turn("user", system))
        tools = list_of(fields.take("tools", "functions"), "tools")
        chat = Chat(messages, [as_function(tool, "tools") for tool in tools] or None, [], [])
        for i, message in enumerate(messages):
            wanted = message.pop("weight", 1)
            if message["role"] != "assistant":
                continue
            if not wanted:
                chat.unwanted.append(i)
            elif i >= len(messages) - len(rest) and says_something(message):
                chat.answers.append(i)
        return chat

    def pair(self, fields: Fields, completion: Any) -> Pair | Chat:
        prompt = fields.take("prompt")
        extras = fields.keys("system", "system_prompt", "tools", "functions")
        lists = isinstance(prompt, list) or isinstance(completion, list)
        if not lists and not any(fields.rest[key] for key in extras):
            return Pair(text_of(prompt, "prompt"), text_of(completion, "completion"))

        def side(value: Any, name: str, role: str) -> list[Message]:
            if isinstance(value, (list, dict)):
                return self.messages(value, name)
            return [turn(role, text_of(value, name))]

        return self.chat(
            fields, side(prompt, "prompt", "user"), side(completion, "completion", "assistant")
        )

    def alpaca(self, fields: Fields) -> Chat:
        messages = []
        for pair in list_of(fields.take("history"), "history"):
            if not isinstance(pair, list) or len(pair) != 2:
                raise Refusal(f'"history" has {quoted(pair)}; give it [question, answer] pairs')
            question, answer = (text_of(text, "history") for text in pair)
            messages += [turn("user", question), turn("assistant", answer)]
        asked = (fields.text("instruction"), fields.text("input", "context"))
        messages.append(turn("user", "\n\n".join(text for text in asked if text.strip())))
        messages.append(turn("assistant", fields.text("output", "response")))
        return self.chat(fields, [], messages)

    def of_any_kind(self, fields: Fields) -> Document | Pair | Chat:
        if keys := fields.keys(*CHAT_FIELDS):
            return self.chat(fields, [], self.messages(fields.take(*CHAT_FIELDS), keys[0]))
        if fields.keys("prompt") and fields.keys("completion"):
            return self.pair(fields, fields.take("completion"))
        # Alpaca's own "text" holds the other fields, laid out for a model without a template.
        instructs = fields.keys("instruction") and fields.names & {"output", "response"}
        if instructs and (self.has_template or not fields.keys("text")):
            return self.alpaca(fields)
        if fields.keys("text"):
            return Document(fields.text("text"))
        if fields.keys("prompt") and "completion" in fields.names:  # It is null.
            return self.pair(fields, "")
        if fields.names.intersection(CHAT_FIELDS):
            return self.chat(fields, [], [])
        raise Refusal(
            f'the record has {sorted(fields.rest)}; give it "text", "messages" or "conversations", '
            'or "prompt" and "completion", or "instruction" and "output"'
        )

    def read(self, value: Any) -> tuple[Document | Pair | Chat, list[str]]:
        """The record, and notes on fields that are no part of it and on turns that are empty."""
        fields = Fields(value)
        record = self.of_any_kind(fields)
        unused = [key for key, each in fields.rest.items() if each not in ("", [], {})]
        notes = [f"the field {quoted(key)} is not used" for key in unused]
        if isinstance(record, Chat):
            empty = {each["role"] for each in record.messages if not says_something(each)}
            notes += [
                f"a turn of the {role} is empty" for role in ("user", "assistant") if role in empty
            ]
        return record, notes
