"""The checks that time a contestant of the peers benchmark on one GPU, and judge what it learns."""

import contextlib
import math
import sys
from dataclasses import replace
from statistics import median
from types import SimpleNamespace

import deepspeed_ops
import machine
import tuning
from figures import PHASES, combine_ranks, relative_gap
from programs import broke, run_program
from ranks import RankError, Ranks
from results import Figure
from roster import CONTESTANTS, Job
from rounds import WARM_UP_STEPS
from visit import BrokeError, SkipError, WrongError

GIB = 1 << 30
TOKENS = (8192, 32768)
# Of host memory for each offloaded parameter: its master, gradient and two moments.
OFFLOADED_BYTES = 16

_GPT = Job("", vocab=32000, seq_len=2048, bf16=True, lr=1e-5, first_update=True, ranks=1)
MODELS = {
    "1B": replace(_GPT, name="1B", layers=18, width=2048, heads=16, steps=5),
    # Without recomputation, 32k tokens would have 137 GB of activations.
    "7B": replace(_GPT, name="7B", layers=32, width=4096, heads=32, steps=3, recompute=True),
}
_SMALL = {"layers": 2, "width": 64, "heads": 2, "vocab": 1024, "seq_len": 16, "lr": 3e-3}


def first_steps_against(floor, steps):
    """The figures that compare a run with the floor, which has made the same first update.

    The second loss is judged by how far that update moved it, so an update that is lost shows.
    """
    losses, expected = ([step["loss"] for step in run[:2]] for run in (steps, floor))
    moved = math.inf
    if None not in losses + expected:
        moved = relative_gap(losses[1] - losses[0], expected[1] - expected[0])
    yield "Gap in the first loss", relative_gap(losses[0], expected[0]), 1e-3
    yield "Gap in what the first update does to the loss", moved, 0.1
    for name, step, other in zip(("first", "second"), steps, floor, strict=False):
        if step["norm"] is not None:  # DeepSpeed does not always tell it.
            yield (
                f"Gap in the {name} gradient norm",
                relative_gap(step["norm"], other["norm"]),
                0.05,
            )


def learning_of(steps, ours):
    """The figures of a whole run, beside tessera's steps if it is a peer's."""
    losses = [math.nan if step["loss"] is None else step["loss"] for step in steps]
    yield "Losses that are not finite", sum(not math.isfinite(loss) for loss in losses), 0
    lowest = min(losses[2:]) / losses[0] if losses[0] else math.nan
    yield "Lowest later loss over the first", lowest, 0.98
    if ours:
        pairs = zip(steps, ours, strict=False)
        gap = max(relative_gap(own["loss"], other["loss"]) for own, other in pairs)
        yield "Largest gap to tessera's losses", gap, None


def timings_of(steps, tokens, others):
    """`others` maps names to their seconds for the same step."""
    seconds = median(step["total"] for step in steps)
    yield "ms a step", 1e3 * seconds
    yield "Slowest over fastest", max(s["total"] for s in steps) / min(s["total"] for s in steps)
    yield "Tokens a second", tokens / seconds
    for phase in PHASES:
        yield f"ms of {phase}", 1e3 * median(step[phase] for step in steps)
    yield "GiB on the GPU", steps[-1]["device_peak"] / GIB
    for name, theirs in others.items():
        yield f"Time over {name}", seconds / theirs


class Training:
    """One process takes the steps of both sizes, since setting up 7B takes longer than they do."""

    def __init__(self, model, contestant):
        self.model, self.contestant = model, CONTESTANTS[contestant]

    def __call__(self, visit, result):
        job = replace(MODELS[self.model], device=visit.device, threads=machine.cores())
        if visit.rehearses:
            job = replace(job, threads=1, **_SMALL)
        contestant = tuning.with_settings(self.contestant, job.device)
        self.skip_if_impossible(visit, job)
        # Huge pages for everyone's host memory. A malloc that kept what is freed would run out.
        options = SimpleNamespace(
            build=visit.bundle, output=visit.scratch, allocator="huge", set=[]
        )
        with contextlib.closing(Ranks(job, contestant, options, visit.deadline)) as ranks:
            try:
                ranks.start()
                self.train(visit, result, ranks)
            except RankError as error:
                status = ranks.processes[0].poll()
                how = " It was killed, as when memory runs out." if status == -9 else ""
                raise BrokeError(f"{str(error).partition(' (see ')[0]}.{how}") from None

    def skip_if_impossible(self, visit, job):
        if self.contestant.kind == "deepspeed":
            skip_without_deepspeed()
            if not deepspeed_ops.are_built(job.device):
                raise SkipError("DeepSpeed's optimizers are not built")
        if not self.contestant.offloads:
            return
        if self.contestant.kind == "fsdp2" and visit.device == "cpu":
            raise SkipError("FSDP2 offloads only from a GPU")
        needed, free = OFFLOADED_BYTES * job.parameters, machine.available_bytes()
        if needed > free:
            raise SkipError(
                f"it needs {needed >> 30} GiB of host memory, and {free >> 30} are free"
            )

    def train(self, visit, result, ranks):
        job, kind = ranks.job, self.contestant.kind
        runs = visit.shared.setdefault(self.model, {})
        runs[kind] = result.steps

        def take(count, tokens, timed):
            for _ in range(count):
                [step] = ranks.take_steps(1, tokens // MODELS[self.model].seq_len)
                result.steps.append(combine_ranks(step) | {"tokens": tokens, "timed": timed})
            return result.steps[-count:]

        def judge(figures):
            result.figures += [Figure("training", *figure) for figure in figures]

        has_floor = len(runs.get("floor", ())) >= 2
        for tokens, warm_up in zip(TOKENS, (WARM_UP_STEPS, 1), strict=True):
            take(warm_up, tokens, timed=False)
            if kind != "floor" and has_floor and tokens == TOKENS[0]:
                judge(first_steps_against(runs["floor"], result.steps))
            steps = take(job.steps, tokens, timed=True)
            figures = [*timings_of(steps, tokens, self.seconds_of_others(runs, tokens))]
            figures.append(("GiB on the host", ranks.memory()["peak"] / GIB))
            result.figures += [Figure(f"{tokens >> 10}k tokens", *figure) for figure in figures]
            visit.save()
        if kind == "floor":
            return
        judge(learning_of(result.steps, None if kind == "tessera" else runs.get("tessera")))
        if not has_floor:
            raise WrongError("it was timed, but there is no bare run to check its results against")

    def seconds_of_others(self, runs, tokens):
        found = {}
        for kind, name in (("floor", "the bare run's"), ("tessera", "tessera's")):
            steps = [s for s in runs.get(kind, ()) if s["timed"] and s["tokens"] == tokens]
            if steps and kind != self.contestant.kind:
                found[name] = median(step["total"] for step in steps)
        return found


def skip_without_deepspeed():
    if not machine.version("deepspeed"):
        raise SkipError("DeepSpeed is not installed")


def build_deepspeed(visit, result):
    skip_without_deepspeed()
    if not deepspeed_ops.are_built(visit.device):
        command = [sys.executable, deepspeed_ops.__file__, visit.device]
        status, output = run_program(visit, result, command)
        if status:
            raise broke(status, output)
