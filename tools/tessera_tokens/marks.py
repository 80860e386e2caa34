"""Numbered marks, which are put into a copy of a chat to see where a template takes its text."""

import re

# Digits pass unchanged through escaping, trimming and changes of case.
STEM = "97301658264105873142"
MARK = re.compile(STEM + r"([0-9]{9})")
# Templates look for such tags in a text, and a part of one means nothing.
TAG = r"<[^<>\s]{1,60}>"


def mark(number: int) -> str:
    return f"{STEM}{number:09}"
