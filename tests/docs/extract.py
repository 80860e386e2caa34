"""Joins the manual's cpp blocks into one source, whose errors name the page and the line.

Usage: extract.py OUTPUT PAGE [--fragments]

The block of that page that has a `main` stands as it is, and makes the source a program. A block
without one, on any page, is a *fragment*: the body of a function that is never called, and that
may use what prelude.h declares.
"""

import json
import sys
from pathlib import Path

from manual import blocks_in, read_manual

PAGES_WITH_PROGRAMS = {"getting-started.md", "exported.md"}
PRELUDE = '#include "tests/docs/prelude.h"\n'
# A fragment may declare one of the prelude's names anew, and leave a result to the reader.
LENIENCE = "".join(
    f'#pragma GCC diagnostic ignored "-W{warning}"\n'
    for warning in ("shadow", "unused-variable", "unused-but-set-variable")
)


def located(block, keep=lambda line: True):
    lines = (line if keep(line) else "" for line in block.text.split("\n"))
    return f"#line {block.line} {json.dumps(str(block.page), ensure_ascii=False)}\n" + "\n".join(
        lines
    )


def is_include(line):
    return line.startswith("#include")


def source_of(blocks, page, with_fragments):
    programs = [block for block in blocks if "int main(" in block.text]
    fragments = [block for block in blocks if with_fragments and block not in programs]
    if others := {block.page.name for block in programs} - PAGES_WITH_PROGRAMS:
        sys.exit(f"nothing builds the program of {others}")
    # The program comes first, so that it can lean on nothing.
    parts = [*(located(block) for block in programs if block.page.name == page), PRELUDE, LENIENCE]
    for number, block in enumerate(fragments):
        parts += [
            located(block, is_include),
            f"struct Fragment{number} : manual::Prelude {{ int run() {{\n",
            located(block, lambda line: not is_include(line)),
            "return 0; } };\n",
        ]
    return "".join(parts)


if __name__ == "__main__":
    output = Path(sys.argv[1])
    source = source_of(blocks_in("cpp", read_manual()), sys.argv[2], "--fragments" in sys.argv)
    if not output.exists() or output.read_text(encoding="utf-8") != source:  # Spares a compile.
        output.write_text(source, encoding="utf-8")
