"""What was measured, and its statistics."""

import math
from dataclasses import dataclass, field
from statistics import fmean, median, quantiles

from roster import CONTESTANTS

PHASES = ("forward", "backward", "update")


def combine_ranks(ranks):
    """One step of all ranks. A phase ends when the last rank ends it, so none counts waiting."""
    marks = [max(times) for times in zip(*(rank["marks"] for rank in ranks), strict=True)]
    losses = [rank["loss"] for rank in ranks]
    return {
        "total": marks[-1] - marks[0],
        **{phase: marks[i + 1] - marks[i] for i, phase in enumerate(PHASES)},
        "faults": max(rank["faults"] for rank in ranks),
        "device_peak": max(rank["device_peak"] for rank in ranks),
        "loss": None if None in losses else fmean(losses),
        "norm": ranks[0]["norm"],
    }


@dataclass
class Run:
    """One contestant in one group."""

    steps: list = field(default_factory=list)  # All of them, in order.
    rounds: list = field(default_factory=list)  # The positions in `steps` of the timed ones.
    memory: dict = field(default_factory=dict)

    def untimed(self, steps):
        self.steps.extend(steps)

    def timed(self, steps):
        self.rounds.append(list(range(len(self.steps), len(self.steps) + len(steps))))
        self.steps.extend(steps)

    def per_round(self, figure):
        return [median(self.steps[i][figure] for i in timed) for timed in self.rounds]


@dataclass(frozen=True)
class Spread:
    median: float
    low: float  # The quartiles.
    high: float

    @staticmethod
    def of(values):
        if len(values) == 1:
            return Spread(values[0], values[0], values[0])
        low, middle, high = quantiles(values, n=4, method="inclusive")
        return Spread(middle, low, high)

    def over(self, divisor):
        return Spread(self.median / divisor, self.low / divisor, self.high / divisor)

    def __str__(self):
        spread = "" if self.low == self.high else f" ({self.low:.2f}-{self.high:.2f})"
        return f"{self.median:.2f}{spread}"


@dataclass
class Results:
    """One job."""

    job: object
    groups: list  # Each maps names to runs.
    left_out: dict = field(default_factory=dict)

    def runs(self, name):
        return [group[name] for group in self.groups if name in group]

    def names(self):
        return [name for name in self.job.contestants if self.runs(name)]

    def figure(self, name, figure):
        return Spread.of([value for run in self.runs(name) for value in run.per_round(figure)])

    def memory(self, name, kind):
        """`kind` is "peak", "over_idle" or "device". None if the contestant has not run."""
        sizes = [
            run.steps[-1]["device_peak"] if kind == "device" else run.memory[kind]
            for run in self.runs(name)
        ]
        return median(sizes) if sizes else None

    def ratio(self, above, below, figure="total"):
        """Of the two contestants' times in the same rounds. None if they never ran together."""
        ratios = [
            first / second
            for group in self.groups
            if above in group and below in group
            for first, second in zip(
                group[above].per_round(figure), group[below].per_round(figure), strict=True
            )
        ]
        return Spread.of(ratios) if ratios else None


def relative_gap(value, expected):
    if value is None or expected is None or not math.isfinite(value + expected):
        return math.inf
    return abs(value - expected) / max(abs(expected), 1e-30)


def gaps(results):
    """Each contestant's largest relative gap to the first that trains, in loss and gradient norm.

    The norm is compared too, where a contestant tells it, because Adam hides a wrong scale.
    """
    names = [name for name in results.names() if name != "stream" and not CONTESTANTS[name].bits]
    trainers = [name for name in names if not name.startswith("floor")]
    found = {}
    for name in names:
        expected = results.runs((trainers or names)[0])[0].steps
        expected = expected if name in trainers else expected[:1]  # A floor never updates.
        pairs = [p for run in results.runs(name) for p in zip(run.steps, expected, strict=False)]
        norms = [(own["norm"], other["norm"]) for own, other in pairs]
        found[name] = (
            max(relative_gap(own["loss"], other["loss"]) for own, other in pairs),
            max((relative_gap(*pair) for pair in norms if None not in pair), default=0),
        )
    return found


def tolerances(job):
    """For the loss and the norm. torch sums a norm in fp32, and in bf16 all round differently."""
    return (1e-2 if job.bf16 else 1e-4), 0.05


def disagreeing(results):
    loss_limit, norm_limit = tolerances(results.job)
    found = gaps(results).items()
    return [name for name, (loss, norm) in found if loss > loss_limit or norm > norm_limit]
