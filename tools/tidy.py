"""Runs clang-tidy on C++ sources, for `./dev lint`.

Most of clang-tidy's time goes into LibTorch's and GoogleTest's headers. So the sources of one
folder that share their flags are checked as one translation unit, and a unit that passed is not
checked again until its sources, the project headers they include, its flags or the checks change.
"""

import argparse
import hashlib
import json
import re
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONFIG = ROOT / ".clang-tidy"
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
STANDS_ALONE = re.compile(r"^int main\(|^BENCHMARK_MAIN\(|hwy/foreach_target\.h", re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    sources: tuple[Path, ...]
    flags: tuple[str, ...]

    def __str__(self) -> str:
        first = self.sources[0].relative_to(ROOT)
        return f"{first.parent}/ ({len(self.sources)} files)" if self.sources[1:] else str(first)


def clang_flags(command: str) -> tuple[str, ...]:
    """The flags of a compile command, without its files and gcc's precompiled header."""
    flags = []
    words = iter(shlex.split(command)[1:])
    for word in words:
        if word in ("-o", "-c", "-include"):
            next(words)
        elif word not in ("-Winvalid-pch", "-Werror"):
            flags.append(word)
    return (*flags, "-Wno-unknown-warning-option")


def plan_units(build: Path, sources: list[Path]) -> list[Unit]:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    for file, command in list(commands.items()):
        if file.parent.name == "Unity":
            for name in INCLUDE.findall(file.read_text()):
                commands[Path(name).resolve()] = command
    groups: dict[tuple[Path, tuple[str, ...]], list[Path]] = defaultdict(list)
    for source in sorted(sources):
        if source not in commands:
            print(f"{source.relative_to(ROOT)}: not checked, since this build does not compile it")
            continue
        owner = source if STANDS_ALONE.search(source.read_text()) else source.parent
        groups[owner, clang_flags(commands[source])].append(source)
    return [Unit(tuple(members), flags) for (_, flags), members in groups.items()]


def project_files(unit: Unit) -> set[Path]:
    """The unit's sources and every file of the project that they may include."""
    folders = [Path(flag[2:]) for flag in unit.flags if flag.startswith("-I")]
    found = set(unit.sources)
    unread = list(found)
    while unread:
        file = unread.pop()
        for name in INCLUDE.findall(file.read_text()):
            for folder in (file.parent, *folders):
                header = (folder / name).resolve()
                if header not in found and header.is_relative_to(ROOT) and header.is_file():
                    found.add(header)
                    unread.append(header)
    return found


def fingerprint(unit: Unit, build: Path, version: str) -> str:
    """A digest of all that decides the verdict. It is the same in every clone."""
    files = sorted(project_files(unit) | {CONFIG, Path(__file__).resolve()})
    contents = {str(file): file.read_text() for file in files}
    text = json.dumps([version, unit.flags, contents], ensure_ascii=False)
    portable = text.replace(str(build), "<build>").replace(str(ROOT), "<root>")
    return hashlib.sha256(portable.encode()).hexdigest()


def check(unit: Unit, program: str, joined: Path) -> tuple[bool, str]:
    """Whether the unit passes, and what to print about it."""
    source = unit.sources[0]
    if unit.sources[1:]:
        source = joined
        joined.parent.mkdir(exist_ok=True)
        joined.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in unit.sources))
    start = time.monotonic()
    result = subprocess.run(
        [program, "--quiet", f"--config-file={CONFIG}", str(source), "--", *unit.flags],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        return False, f"{result.stdout}{result.stderr}FAILED {unit}"
    return True, f"passed {unit} in {time.monotonic() - start:.0f} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang-tidy", required=True, help="the program to run")
    parser.add_argument("--build", type=Path, required=True, help="has compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are remembered")
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("sources", type=Path, nargs="+")
    args = parser.parse_args()

    about = subprocess.check_output([args.clang_tidy, "--version"], text=True)
    version = " ".join(re.findall(r"version \S+", about))
    units = plan_units(args.build, [source.resolve() for source in args.sources])
    stamps = {unit: args.cache / fingerprint(unit, args.build, version) for unit in units}
    stale = [unit for unit in units if not stamps[unit].exists()]
    stale.sort(key=lambda unit: "torch" not in " ".join(unit.flags))  # The slow ones go first.
    print(f"{len(units) - len(stale)} of {len(units)} units passed before, unchanged", flush=True)

    args.cache.mkdir(parents=True, exist_ok=True)
    failures = 0
    pool = ThreadPoolExecutor(args.jobs)
    # clang's analyzer treats what a file named *UnifiedSource* includes as main files.
    runs = {
        pool.submit(check, unit, args.clang_tidy, args.build / f"tidy/UnifiedSource{n}.cpp"): unit
        for n, unit in enumerate(stale)
    }
    try:
        for run in as_completed(runs):
            unit = runs[run]
            passed, report = run.result()
            print(report, flush=True)
            failures += not passed
            # A file may have been edited meanwhile.
            if passed and fingerprint(unit, args.build, version) == stamps[unit].name:
                stamps[unit].touch()
    finally:
        pool.shutdown(cancel_futures=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
