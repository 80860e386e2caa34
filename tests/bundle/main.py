"""Checks tessera on this machine's GPU. A part takes less than nine minutes.

It writes PART.json, PART.md and PART.log as it goes. It exits with 0 if all of tessera's checks
pass, with 1 if not, and with 2 if none can run here. TMPDIR names the disk to swap to.
"""

import argparse
import os
import signal
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

from parts import PART_SECONDS, PARTS
from programs import find_libraries
from results import Report
from visit import RefusedError, Visit, run_checks

BUNDLE = Path(__file__).resolve().parents[1]


def make_parser():
    lines = [f"{part}: {', '.join(c.name for c in checks)}" for part, checks in PARTS.items()]
    parser = argparse.ArgumentParser(
        prog="run",
        description=__doc__,
        epilog="\n\n".join(textwrap.fill(line, 80, break_on_hyphens=False) for line in lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("part", choices=PARTS)
    add("--output", type=Path, default=Path("results"), help="a folder (default: results)")
    add("--only", metavar="CHECK,...", help="these checks share the whole part's time")
    add("--rehearse", action="store_true", help="try the script at a small size; needs no GPU")
    return parser


def choose(part, only):
    checks = PARTS[part]
    if only is None:
        return checks
    names = {name.strip() for name in only.split(",")}
    for name in sorted(names - {check.name for check in checks}):
        raise RefusedError(f"{part} has no check '{name}'; --help lists them")
    chosen = [check for check in checks if check.name in names | {"machine"}]
    share = PART_SECONDS / sum(check.seconds for check in chosen)
    return [replace(check, seconds=share * check.seconds) for check in chosen]


def run_part(options, report):
    checks = choose(options.part, options.only)
    find_libraries(BUNDLE)
    files = [options.output / f"{options.part}.{ending}" for ending in ("json", "md", "log")]
    for path in filter(Path.exists, files):
        raise RefusedError(f"{path} is there already; give another --output")
    options.output.mkdir(parents=True, exist_ok=True)
    try:
        return run_checks(checks, Visit(BUNDLE, options.output, report, options.rehearse))
    except RefusedError:
        for path in files:
            path.unlink()
        raise


def main():
    options = make_parser().parse_args()
    report = Report(options.part, [], "This ran at a small size." if options.rehearse else "")
    os.environ.pop("TESSERA_REHEARSAL", None)
    os.environ.update({"TESSERA_REHEARSAL": "gpu"} if options.rehearse else {})
    try:
        well = run_part(options, report)
    except (RefusedError, OSError) as error:
        print(f"run: {error}", file=sys.stderr)
        return 2
    print(f"\n{report.as_markdown()}")
    return 0 if well else 1


if __name__ == "__main__":
    # An exit runs the clean-up that ends the ranks, and keeps their log.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(errors="replace")
    sys.exit(main())
