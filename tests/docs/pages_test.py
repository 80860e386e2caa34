"""What the manual names exists, and its configs are valid.

Usage: pages_test.py TESSERA

Each check yields the problems of one page. It runs on the manual, and on a page that is wrong.
"""

import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from manual import ROOT, blocks_in, read_manual, read_page, tessera_commands

# Any other, such as "c++", would escape the checks.
LANGUAGES = {"cpp", "json", "sh", "cmake", "python", "text"}
FOLDERS = "cmake|docs|engine|include|integrations|kernels|offload|tests|tools|zero"
BATCH_KEYS = {"train_batch_size", "train_micro_batch_size_per_gpu"}


def tessera(*arguments):
    return subprocess.run([TESSERA, *arguments], capture_output=True, text=True, timeout=120)


@functools.cache
def flags_of(command):
    """Empty if there is no such command."""
    return set(re.findall(r"^  (?:-\w \[ )?(--[\w-]+)", tessera(command, "--help").stdout, re.M))


@functools.cache
def public_names():
    code = "".join(header.read_text() for header in ROOT.glob("include/tessera/*.h"))
    return set(re.findall(r"\w+", re.sub(r"//.*", "", code)))


def anchors_of(path):
    titles = (match[1].lower() for _, match in read_page(path).find(r"^#+ (.*)"))
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


def broken_links(page):
    for place, link in page.find(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)"):
        target = page.path.parent / link[1] if link[1] else page.path
        if not target.exists():
            yield f"{place}: there is no {link[1]}"
        elif link[2] and link[2] not in anchors_of(target):
            yield f"{place}: {target.name} has no heading #{link[2]}"


def missing_sources(page):
    """Paths from the root, in inline code and in commands."""
    path = rf"(?:{FOLDERS})/[\w./-]*"
    named = [(place, match[1]) for place, match in page.find(rf"`({path})")]
    for block in blocks_in("sh", [page]):
        for line, text in enumerate(block.text.split("\n"), block.line):
            named += [(f"{page.path}:{line}", x) for x in re.findall(rf"(?<!\S){path}", text)]
    return (f"{place}: there is no {name}" for place, name in named if not (ROOT / name).exists())


def unknown_names(page):
    """Inline code such as `engine.step()`, `tessera::Ema` and `WorldOptions::timeout`."""
    member = r"(?<![\w:])(?:engine\.|trainer\.|(?:tessera|Engine|World|\w+Options)::)([\w:]+)"
    for place, code in page.find(r"`([^`]+)`"):
        for name in re.findall(r"\w+", " ".join(re.findall(member, code[1]))):
            # The last three are files' endings and a CMake target.
            if name not in public_names() | {"h", "cpp", "command"}:
                yield f"{place}: no public header has {name}"


def unknown_languages(page):
    for block in page.blocks:
        if block.language not in LANGUAGES:
            yield f"{page.path}:{block.line - 1}: mark the block as one of {sorted(LANGUAGES)}"


def refused_configs(page):
    for block in blocks_in("json", [page]):
        batch = [] if any(key in block.text for key in BATCH_KEYS) else ["--set=train_batch_size=2"]
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "block.json")
            config.write_text("\n" * (block.line - 1) + block.text, encoding="utf-8")
            result = tessera("check", config, "--strict", "--ranks=2", *batch)
        if result.returncode != 0:
            yield f"{page.path}:{block.line}: {result.stderr}"
        try:
            json.loads(block.text)
        except ValueError as error:
            yield f"{page.path}:{block.line}: is not plain JSON: {error}"


def unknown_flags(page):
    for block in blocks_in("sh", [page]):
        for line, (command, *arguments) in tessera_commands(block):
            own = " ".join(itertools.takewhile(lambda word: word != "--", arguments))
            if not flags_of(command):
                yield f"{page.path}:{line}: there is no `tessera {command}`"
                continue
            for flag in sorted(set(re.findall(r"--[\w-]+", own)) - flags_of(command)):
                yield f"{page.path}:{line}: `tessera {command}` has no {flag}"


class Pages(unittest.TestCase):
    maxDiff = None

    def holds(self, check, wrong_page, *expected):
        """The manual passes `check`, which finds just the `expected` problems in `wrong_page`."""
        problems = [problem for page in read_manual() for problem in check(page)]
        self.assertFalse(problems, "\n" + "\n".join(problems))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "wrong.md")
            path.write_text(wrong_page)
            problems = list(check(read_page(path)))
        self.assertEqual(len(problems), len(expected), problems)
        for problem, pattern in zip(problems, expected, strict=True):
            self.assertRegex(problem, "(?s)wrong.md:" + pattern)

    def test_links_lead_somewhere(self):
        page = "# A `b`, c\n[a](#a-b-c) [b](gone.md)\n[c](wrong.md#d)\n```sh\n# d\n```\n"
        self.holds(broken_links, page, "2: .*gone.md", "3: .*#d")

    def test_source_paths_exist(self):
        page = "`zero/` `zero/gone.h`\n```sh\ntools/gone.py x\n```\n"
        self.holds(missing_sources, page, "1: .*zero/gone.h", "3: .*tools/gone.py")

    def test_names_are_public(self):
        page = "`engine.step()` `engine.stride()`\n`tessera::Engine::commence`\n"
        self.holds(unknown_names, page, "1: .*stride", "2: .*commence")

    def test_blocks_name_their_language(self):
        self.holds(unknown_languages, "\n```c++\nint x;\n```\n", "2: ")

    def test_configs_pass_tessera_check(self):
        page = '```json\n{"gradient_cliping": 1}\n```\n```json\n{"bf16": {},}\n```\n'
        self.holds(refused_configs, page, "2: .*gradient_cliping", "5: .*plain JSON")

    def test_commands_have_their_flags(self):
        page = "```sh\nbin/tessera launch --ranks 2 \\\n  --rank 0 -- x --own\ntessera fly\n```\n"
        self.holds(unknown_flags, page, "2: .*no --rank$", "4: .*fly")

    def test_the_index_lists_every_page(self):
        index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
        names = {page.path.name for page in read_manual()} - {"README.md"}
        self.assertEqual({name for name in names if f"]({name})" not in index}, set())


if __name__ == "__main__":
    TESSERA = sys.argv[1]
    unittest.main(argv=sys.argv[:1] + sys.argv[2:])
