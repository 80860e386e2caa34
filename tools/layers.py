"""Checks the direction of dependencies, from the #include lines. docs/architecture.md draws it."""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

LAYERS = ("kernels", "offload", "zero", "engine", "integrations")  # From the bottom up.
PUBLIC = Path("include/tessera")
EXAMPLES = Path("integrations/examples")
# The layer of each public header that is not the engine's.
PUBLIC_LAYERS = {
    "error.h": "kernels",
    "export.h": "kernels",
    "log.h": "offload",
    "memory.h": "offload",
    "world.h": "zero",
    "exported_model.h": "integrations",
    "language_model.h": "integrations",
    "sampler.h": "integrations",
    "task.h": "integrations",
    "token_dataset.h": "integrations",
    "trainer.h": "integrations",
    "trainer_arguments.h": "integrations",
}
# Users have these too, besides the standard library.
LIBTORCH = ("ATen", "c10", "torch")
SUFFIXES = (".h", ".cpp", ".cu", ".cuh")
INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)[">]')


@dataclass(frozen=True)
class Include:
    source: Path  # Paths are relative to the project's root.
    line: int
    name: str
    target: Path | None  # None for another project's header.

    def __str__(self) -> str:
        return f"{self.source}:{self.line}: includes {self.name}"


def read_includes(root: Path, source: Path) -> Iterator[Include]:
    text = (root / source).read_text(encoding="utf-8-sig", errors="replace")
    for number, line in enumerate(text.split("\n"), 1):
        if not (match := INCLUDE.match(line)):
            continue
        quote, name = match.groups()
        folders = ([source.parent] if quote == '"' else []) + [Path(), PUBLIC.parent]
        paths = ((root / folder / name).resolve() for folder in folders)
        found = (p.relative_to(root) for p in paths if p.is_file() and p.is_relative_to(root))
        yield Include(source, number, name, next(found, None))


def layer_of(file: Path) -> str:
    return PUBLIC_LAYERS.get(file.name, "engine") if file.is_relative_to(PUBLIC) else file.parts[0]


def objection(include: Include) -> str | None:
    """The rule that the line breaks, if any."""
    source, target = include.source, include.target
    layer = layer_of(source)
    if target is None:
        library, slash, _ = include.name.partition("/")
        if source.is_relative_to(PUBLIC) and slash and library not in LIBTORCH:
            return "a public header may need no library but LibTorch"
        if library == "nlohmann" and LAYERS.index(layer) < LAYERS.index("engine"):
            return "JSON stops at engine/; pass a struct of options down"
        return None
    if layer_of(target) not in LAYERS:
        return f"the product may not depend on {layer_of(target)}/"
    for folder in (PUBLIC, EXAMPLES):
        if source.is_relative_to(folder) and not any(map(target.is_relative_to, (PUBLIC, folder))):
            return f"users get {folder}/ without the private headers"
    if LAYERS.index(layer_of(target)) > LAYERS.index(layer):
        return f"{layer} may not depend on {layer_of(target)}, which is above it"
    return None


def rings_in(graph: dict[Path, list[Path]]) -> Iterator[list[Path]]:
    """Each starts and ends with the same node, and each of its nodes depends on the next."""
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            ring = error.args[1][::-1]
            yield ring
            graph[ring[0]].remove(ring[1])


def file_cycles(includes: list[Include]) -> Iterator[str]:
    graph: dict[Path, list[Path]] = {}
    for include in includes:
        if include.target is not None:
            graph.setdefault(include.source, []).append(include.target)
    for ring in rings_in(graph):
        yield "an include cycle: " + " -> ".join(map(str, ring))


def engine_folder_of(file: Path | None) -> Path | None:
    """Its subfolder of engine/, or engine/ itself for a file outside them."""
    if file is None or file.parts[0] != "engine":
        return None
    return Path(*file.parent.parts[:2])


def folder_cycles(includes: list[Include]) -> Iterator[str]:
    examples: dict[tuple[Path, Path], Include] = {}
    graph: dict[Path, list[Path]] = {}
    for include in includes:
        source, target = engine_folder_of(include.source), engine_folder_of(include.target)
        if source and target and source != target and (source, target) not in examples:
            examples[source, target] = include
            graph.setdefault(source, []).append(target)
    for ring in rings_in(graph):
        links = "; ".join(str(examples[link]) for link in pairwise(ring))
        yield "a cycle between folders: " + " -> ".join(map(str, ring)) + f" ({links})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", default=Path(__file__).parent.parent)
    root: Path = parser.parse_args().root.resolve()
    sources = sorted(
        file.relative_to(root)
        for folder in (*LAYERS, PUBLIC)
        for file in (root / folder).rglob("*")
        if file.suffix in SUFFIXES and file.is_file()
    )
    if not sources:
        parser.error(f"there are no sources in {root}; name the project's root")
    includes = [include for source in sources for include in read_includes(root, source)]
    problems = [f"{include}, but {rule}" for include in includes if (rule := objection(include))]
    problems += [*file_cycles(includes), *folder_cycles(includes)]
    print("\n".join(problems) or f"{len(includes)} includes in {len(sources)} files are in order")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
