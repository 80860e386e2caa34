#!/usr/bin/env python3
"""Times tools/make_tokens.py on one chat of 100, 1,000 and 10,000 messages.

The time is the least of three runs, and leaves out loading the tokenizer, reading and writing.
"""

import argparse
import sys
import timeit
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tools"))
from tessera_tokens.encoder import Encoder  # noqa: E402
from tessera_tokens.records import Reader  # noqa: E402


def convert(encoder, record):
    chat, _ = Reader({}, system_in_user=False, has_template=True).read(record)
    return encoder.chat(chat)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-template", type=Path)
    options = parser.parse_args()
    template = options.chat_template and options.chat_template.read_text(encoding="utf-8")
    encoder = Encoder(options.model, template, mask_prompts=True)
    print("messages  seconds  microseconds a message")
    for count in (100, 1_000, 10_000):
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": f"This is message {i} of the chat."}
            for i in range(count)
        ]
        run = partial(convert, encoder, {"messages": messages})
        seconds = min(timeit.repeat(run, number=1, repeat=3))
        print(f"{count:8}  {seconds:7.3f}  {seconds / count * 1e6:22.0f}")


if __name__ == "__main__":
    main()
