"""The ratios that tessera is held to."""

import operator
from dataclasses import dataclass, replace

from figures import Spread
from roster import MODES, peers_of

RELATIONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
OVER_BEST_PEER = {"0": 1.15, "1": 1.4, "2": 1.7, "3": 1.7}
OVER_FLOOR = {"1": 1.3, "2": 1.3, "3": 1.5}
# Growth in proportion gives exactly 1, which noise would put over a limit of 1 every other time.
GROWTH = 1.1


@dataclass(frozen=True)
class Row:
    subject: str
    what: str
    ratio: Spread | None  # None if it was not measured.
    relation: str = ""  # Empty if it is only reported.
    limit: float = 0

    @property
    def verdict(self):
        if not self.relation:
            return ""
        if self.ratio is None:
            return "not run"
        return "met" if RELATIONS[self.relation](self.ratio.median, self.limit) else "MISSED"


def rivals_of(results, mode):
    """FSDP2 offloads only from a GPU."""
    on_cpu = results.job.device == "cpu"
    return [p for p in peers_of(mode) if not (on_cpu and p.startswith("fsdp2") and "offload" in p)]


def against(subject, results, own, peer, *bound, figure="total"):
    return Row(subject, f"{peer} / {own}", results.ratio(peer, own, figure), *bound)


def against_best(subject, results, own, mode, *bound):
    """A peer that should have run and has not might have been the best, so then there is no ratio."""
    rows = [against(subject, results, own, peer, *bound) for peer in rivals_of(results, mode)]
    return min(rows, key=lambda row: row.ratio.median if row.ratio else 0)


def memory_row(results, own, mode, kind, subject):
    peers = rivals_of(results, mode)
    if not all(results.runs(each) for each in (own, *peers)):
        return Row(subject, f"{own} / the leanest peer", None, "<", 1)
    leanest = min(peers, key=lambda peer: results.memory(peer, kind))
    ratio = results.memory(own, kind) / max(results.memory(leanest, kind), 1)
    return Row(subject, f"{own} / {leanest}", Spread.of([ratio]), "<", 1)


def training_rows(results):
    for mode in MODES[1:]:
        pair = f"tessera-{mode}", f"deepspeed-{mode}"
        yield against("Speed over DeepSpeed", results, *pair, ">=", 2)
    for mode, limit in OVER_BEST_PEER.items():
        own = f"tessera-{mode}"
        yield against_best("Speed over the best peer", results, own, mode, ">=", limit)
    for mode, limit in OVER_FLOOR.items():
        own = f"tessera-{mode}"
        yield against("Time over the floor", results, "floor", own, "<=", limit)
    for mode in MODES:
        own = f"tessera-{mode}-tcp"
        yield against_best("Speed over the best peer, over TCP", results, own, mode, ">=", 1)
    for mode in MODES[4:]:
        pair = f"tessera-{mode}", f"deepspeed-{mode}"
        yield against("Speed of step() with offload", results, *pair, ">=", 4, figure="update")
    kinds = {"peak": "Peak memory", "over_idle": "Peak memory over idle"}
    if results.job.device == "cuda":
        kinds = {"device": "Peak GPU memory"}
    for kind, subject in kinds.items():
        for mode in MODES:
            yield memory_row(results, f"tessera-{mode}", mode, kind, subject)
            yield memory_row(results, f"tessera-{mode}-tcp", mode, kind, subject)


def adamw_rows(results):
    yield against("Speed of fused AdamW", results, "tessera-adamw", "stream", ">=", 0.9)
    for peer in ("deepspeed-adamw", "torch-adamw"):
        yield against("Speed of fused AdamW", results, "tessera-adamw", peer, ">", 1)
    for bits, limit in ("16-16", 1.5), ("24-8", 1):
        own = f"tessera-adamw-{bits}"
        yield against("Speed with compact state", results, own, "tessera-adamw-32-32", ">=", limit)
        yield against("Speed with compact state", results, own, "deepspeed-adamw-16-16")


def gpu_offload_rows(results):
    for peer in peers_of("2-offload"):
        yield against("Speed of an offloaded step", results, "tessera-2-offload", peer, ">=", 1.5)


def growth_rows(small, large):
    """Time over the floor's, and memory per parameter, in the large job over those in the small."""
    kind = "device" if large.job.device == "cuda" else "over_idle"
    owns = [f"tessera-{mode}" for mode in MODES]
    sizes = f"{large.job.name} / {small.job.name}"
    for own in owns:
        before, after = small.ratio(own, "floor"), large.ratio(own, "floor")
        ratio = after.over(before.median) if before and after else None
        yield Row("Growth of time over the floor", f"{own}, {sizes}", ratio, "<=", GROWTH)
    for own in owns:
        before, after = small.memory(own, kind), large.memory(own, kind)
        more = large.job.parameters / small.job.parameters
        ratio = Spread.of([after / before / more]) if before and after else None
        yield Row("Growth of memory per parameter", f"{own}, {sizes}", ratio, "<=", GROWTH)


def rows_of(name, all_results):
    results = all_results[name]
    if name == "adamw":
        return list(adamw_rows(results))
    if name == "gpu-offload":
        return list(gpu_offload_rows(results))
    rows = list(training_rows(results))
    if name != "reference" or results.job.device != "cpu":
        rows = [replace(row, relation="") for row in rows if row.ratio]
    small = all_results.get({"large": "reference", "tensors-2000": "tensors-200"}.get(name))
    return rows + list(growth_rows(small, results) if small else [])
