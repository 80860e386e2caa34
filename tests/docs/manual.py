"""Reads the manual: README.md and the pages under docs/."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Block:
    """Fenced code."""

    page: Path
    line: int  # Of the first line inside the fences.
    language: str
    text: str = ""


@dataclass
class Page:
    path: Path
    prose: str = ""  # The page with its blocks blanked, so that lines keep their numbers.
    blocks: list[Block] = field(default_factory=list)

    def find(self, pattern):
        """Each match in the prose, after its place as "file:line"."""
        for match in re.finditer(pattern, self.prose, re.MULTILINE):
            line = self.prose.count("\n", 0, match.start()) + 1
            yield f"{self.path}:{line}", match


def read_page(path):
    page = Page(path)
    block = None
    for number, line in enumerate(path.read_text(encoding="utf-8").split("\n"), 1):
        fence = line.lstrip().startswith("```")
        page.prose += "\n" if fence or block else line + "\n"
        if fence and block:
            page.blocks.append(block)
            block = None
        elif fence:
            block = Block(path, number + 1, line.strip("` "))
        elif block:
            block.text += line + "\n"
    if block:
        raise ValueError(f"{path}:{block.line - 1}: this block has no closing fence")
    return page


def read_manual():
    return [read_page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]


def blocks_in(language, pages):
    return [block for page in pages for block in page.blocks if block.language == language]


def tessera_commands(block):
    """The line and the arguments of each `tessera ...` in a block of shell commands."""
    for match in re.finditer(r"^(?:\S*/)?tessera ((?:.*\\\n)*.*)", block.text, re.MULTILINE):
        line = block.line + block.text.count("\n", 0, match.start())
        yield line, shlex.split(match[1].replace("\\\n", " "), comments=True)
