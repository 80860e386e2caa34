"""Times tessera beside DeepSpeed, DDP, ZeroRedundancyOptimizer, FSDP2 and the floor.

Exits with 1 if a target is missed, the losses differ, or tessera fails.
"""

import argparse
import json
import re
import signal
import sys
import textwrap
from dataclasses import asdict, replace
from pathlib import Path

import deepspeed_ops
import machine
import ranks
import report
import targets
import tuning
from figures import Results, disagreeing
from roster import CONTESTANTS, JOBS, UPDATERS, comparisons
from rounds import run_job, say

GIB = 1 << 30


def names_from(known):
    def parse(text):
        names = [name.strip() for name in text.split(",")]
        for name in names:
            if name not in known and name != "all":
                raise argparse.ArgumentTypeError(f"no '{name}'; choose from {', '.join(known)}")
        return names

    return parse


def count(text):
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to 9999")
    return int(text)


def model_shape(text):
    field = r"(layers|width|heads|vocab)=([1-9][0-9]{0,6})"
    if not re.fullmatch(rf"gpt:{field}(,{field})*", text):
        raise argparse.ArgumentTypeError("write it like gpt:layers=6,width=512,heads=8,vocab=8192")
    return {name: int(value) for name, value in re.findall(field, text)}


def make_parser():
    lists = {"jobs": JOBS, "contestants": CONTESTANTS}
    lines = [f"{title}: {', '.join(names)}" for title, names in lists.items()]
    parser = argparse.ArgumentParser(
        prog="./dev bench peers",
        description=__doc__,
        epilog="\n\n".join(textwrap.fill(line, 80, break_on_hyphens=False) for line in lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--jobs", type=names_from(JOBS), help="a list, or all (default: reference,adamw)")
    add("--only", type=names_from(CONTESTANTS), help="a list, or all (default: the job's own)")
    add("--rounds", type=count, help="default: the job's own")
    add("--steps", type=count, help="timed steps in each round (default: the job's own)")
    add("--ranks", type=count, help="default: 2, or one for each GPU")
    add("--threads", type=count, help="of each rank (default: 1, or on GPUs a share of the cores)")
    add("--allocator", choices=ranks.ALLOCATORS, default="retain-huge", help="for everyone")
    add("--device", choices=("cpu", "cuda"), help="default: cuda, if there is a GPU")
    add("--model", type=model_shape, default={}, help="replaces the model of every job")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for tessera's config")
    add("--memory", type=count, metavar="GIB", help="for one group (default: 90%% of what is free)")
    add("--tune", action="store_true", help="try other settings for each peer, and save the best")
    add("--build", type=Path, default=ranks.HERE.parents[2] / "build", help="has bin/peer_tessera")
    add("--output", type=Path, help="for results, plots and logs (default: peers/ in the build)")
    return parser


def fit_to_machine(options, refuse):
    """Fills in the options whose defaults depend on the machine. Returns the GPUs' names."""
    gpus = [] if options.device == "cpu" else machine.gpus()
    if not gpus and (options.device == "cuda" or "gpu-offload" in (options.jobs or ())):
        refuse("--device cuda and the job gpu-offload need a GPU, and none is in use")
    options.device = "cuda" if gpus else "cpu"
    options.ranks = options.ranks or len(gpus) or 2
    if options.ranks > (most := len(gpus) or max(2, machine.cores())):
        refuse(f"each rank needs a {'GPU' if gpus else 'core'}; choose --ranks up to {most}")
    options.threads = options.threads or (max(1, machine.cores() // options.ranks) if gpus else 1)
    free = min([machine.available_bytes(), *(size * options.ranks for _, size in gpus)])
    options.memory = options.memory * GIB if options.memory else int(0.9 * free)
    options.output = options.output or options.build / "peers"
    return [name for name, _ in gpus]


def choose_jobs(options, refuse):
    on_gpu = options.device == "cuda"
    names = options.jobs or ["reference", "adamw", *["gpu-offload"] * on_gpu]
    if "all" in names:
        names = [name for name in JOBS if on_gpu or name != "gpu-offload"]
    # FSDP2 offloads only from a GPU, and there tessera exchanges over NCCL.
    possible = [
        name
        for name, each in CONTESTANTS.items()
        if not (each.kind == "tcp" if on_gpu else each.kind == "fsdp2" and each.offloads)
    ]
    jobs = []
    for job in (job for name, job in JOBS.items() if name in names):
        only = options.only or job.contestants
        job = replace(
            job,
            **options.model,
            **({} if job.name == "adamw" else {"device": options.device, "ranks": options.ranks}),
            threads=options.threads,
            rounds=options.rounds or job.rounds,
            steps=options.steps or job.steps,
            contestants=tuple(
                name
                for name in possible
                if (name in only or "all" in only)
                and (CONTESTANTS[name] in UPDATERS) == (job.name == "adamw")
            ),
        )
        if job.width % job.heads:
            refuse(f"{job.model}: the width must be a multiple of the heads")
        if job.contestants:
            jobs.append(job)
    return jobs or refuse("none of those contestants takes part in those jobs on this device")


def why_no_deepspeed(job, options):
    """Builds DeepSpeed's optimizers if need be. Returns None if all is well."""
    if not machine.version("deepspeed"):
        return "DeepSpeed is not installed"
    if deepspeed_ops.are_built(job.device):
        return None
    say("building DeepSpeed's optimizers, once; this takes minutes")
    path = options.output / "logs" / "deepspeed-ops.log"
    with path.open("w") as log:
        command = [sys.executable, deepspeed_ops.__file__, job.device]
        build = ranks.spawn(command, env=ranks.environment(job, "default"), stdout=log, stderr=log)
        try:
            return f"its optimizers do not build (see {path})" if build.wait() else None
        finally:
            ranks.end(build)


def line_up(job, options):
    """Returns the contestants with their settings, and the reasons why others are left out."""
    theirs = [name for name in job.contestants if name.startswith("deepspeed")]
    reason = why_no_deepspeed(job, options) if theirs else None
    left_out = dict.fromkeys(theirs, reason) if reason else {}
    present = [CONTESTANTS[name] for name in job.contestants if name not in left_out]
    return [tuning.with_settings(each, job.device) for each in present], left_out


def compare(jobs, options, setting):
    """Returns whether everything that was measured is as it should be."""
    all_results, all_rows, faults = {}, [], []
    record = {"setting": setting, "jobs": {}}
    for job in jobs:
        contestants, left_out = line_up(job, options)
        groups = run_job(job, contestants, comparisons(contestants), options, left_out)
        results = all_results[job.name] = Results(job, groups, left_out)
        rows = targets.rows_of(job.name, all_results)
        all_rows += rows
        faults += [f"{name} failed" for name in left_out if CONTESTANTS[name].is_ours]
        faults += [f"{name} trains differently in {job.name}" for name in disagreeing(results)]
        faults += [] if results.names() else [f"nobody ran {job.name}"]
        report.print_contestants(results)
        report.print_agreement(results)
        report.print_rows(rows)
        record["jobs"][job.name] = asdict(results) | {
            "settings": {each.name: each.settings for each in contestants if each.settings},
            "rows": [asdict(row) | {"verdict": row.verdict} for row in rows],
        }
        (options.output / "results.json").write_text(json.dumps(record, indent=1) + "\n")
        try:
            if results.names() and job.name != "adamw":
                report.plot(results, options.output / job.name)
        except ImportError:
            say("leaving out the plot: matplotlib is not installed")
    verdicts = [row.verdict for row in all_rows]
    counts = [f"{verdicts.count(word)} {word}" for word in ("met", "MISSED", "not run")]
    print(f"Targets: {', '.join(counts)}. Results and plots are in {options.output}.")
    for fault in faults:
        print(f"FAILED: {fault}")
    return not faults and "MISSED" not in verdicts


def main():
    parser = make_parser()
    options = parser.parse_args()
    gpus = fit_to_machine(options, parser.error)
    jobs = choose_jobs(options, parser.error)
    try:
        (options.output / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {options.output} ({error.strerror}); give another --output")
    setting = machine.description() | {"gpus": gpus, "allocator": options.allocator}
    setting["set"] = options.set
    print(", ".join(f"{key}: {value}" for key, value in setting.items() if value), flush=True)
    if not options.tune:
        return 0 if compare(jobs, options, setting) else 1
    for peer in line_up(jobs[0], options)[0]:
        tuning.tune(jobs[0], peer, options)
    return 0


if __name__ == "__main__":
    # An exit runs the clean-up that ends the ranks.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
