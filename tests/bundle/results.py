"""What the checks found, as JSON and as the tables for the docs."""

import json
import math
from dataclasses import asdict, dataclass, field

PASSED, REHEARSED, SKIPPED = "passed", "rehearsed", "skipped"
FAILED, TIMED_OUT = "FAILED", "TIMED OUT"
NOT_RUN, UNFINISHED = "NOT RUN", "UNFINISHED"


@dataclass(frozen=True)
class Figure:
    """As in protocol.h."""

    row: str
    column: str
    value: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def holds(self):
        """NaN is within no limit."""
        below = self.at_most is None or self.value <= self.at_most
        return below and (self.at_least is None or self.value >= self.at_least)

    def __str__(self):
        text = f"{self.value:,.0f}" if 100 <= self.value < 1e12 else f"{self.value:.3g}"
        text = text if self.holds else f"**{text}**"
        for sign, limit in (("≤", self.at_most), ("≥", self.at_least)):
            text += "" if limit is None else f" ({sign} {limit:.3g})"
        return text


@dataclass
class Result:
    name: str
    title: str
    outcome: str = NOT_RUN
    reason: str = ""
    seconds: float = 0
    figures: list = field(default_factory=list)
    steps: list = field(default_factory=list)  # Of a run that was timed.

    def first_miss(self):
        return next((f"{f.row}: {f.column}: {f}" for f in self.figures if not f.holds), None)


def figures_in(output):
    """Leaves out a line that a kill has cut short."""
    found = []
    for line in output.split("\n")[:-1]:
        if line.startswith("figure\t"):
            _, row, column, value, *rest = line.split("\t")
            limits = dict(zip(rest[::2], map(float, rest[1::2]), strict=True))
            found.append(Figure(row, column, float(value), limits.get("<="), limits.get(">=")))
    return found


def strict(value):
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: strict(each) for key, each in value.items()}
    if isinstance(value, list):
        return [strict(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def table(header, rows):
    def line(cells):
        texts = (" ".join(cell.replace("|", "\\|").split()) for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


def tables_of_figures(results, show):
    """Rows share a table if their first figures are of the same column."""
    rows = {}
    for result in results:
        for figure in result.figures:
            rows.setdefault((result.title, figure.row), {})[figure.column] = show(figure)
    groups = {}
    for key, cells in rows.items():
        groups.setdefault(next(iter(cells)), {})[key] = cells
    for group in groups.values():
        columns = list(dict.fromkeys(column for cells in group.values() for column in cells))
        lines = [[*key, *(cells.get(name, "") for name in columns)] for key, cells in group.items()]
        yield table(["Check", "Case", *columns], lines)


@dataclass
class Report:
    """Of one part. `rehearsal` says why none of it counts, or is empty."""

    part: str
    results: list
    rehearsal: str = ""
    machine: dict = field(default_factory=dict)

    def as_json(self):
        checks = [asdict(result) for result in self.results]
        for check in checks if self.rehearsal else ():
            check["not_measurements"] = {key: check.pop(key) for key in ("figures", "steps")}
        record = {"part": self.part, "rehearsal": self.rehearsal or False, "machine": self.machine}
        return json.dumps(strict(record | {"checks": checks}), indent=1) + "\n"

    def as_markdown(self):
        title = f"### {self.part.capitalize()}"
        if self.rehearsal:
            title += f": a REHEARSAL\n\n{self.rehearsal} It decides nothing, and measures nothing."
        machine = "; ".join(f"{key}: {value}" for key, value in self.machine.items() if value)
        outcomes = [[r.title, r.outcome, f"{r.seconds:.0f}", r.reason] for r in self.results]
        blocks = [
            f"{title}\n\n{machine}\n",
            table(["Check", "Outcome", "Seconds", "Why"], outcomes),
            *tables_of_figures(self.results, (lambda _: "-") if self.rehearsal else str),
        ]
        return "\n".join(blocks)

    def write(self, folder):
        """Each file is replaced at once, so a kill leaves it whole."""
        for ending, text in (("json", self.as_json()), ("md", self.as_markdown())):
            partial = folder / f"{self.part}.{ending}.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(partial.with_suffix(""))
