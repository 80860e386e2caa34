"""Bytes and step times between two network namespaces of two ranks each. It takes root."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent / "peers"), str(HERE.parents[1] / "clusters")]
from nodes import MIB, Nodes, predicted_bytes  # noqa: E402
from roster import Job  # noqa: E402

TESSERA = Path(os.environ["TESSERA_BIN"]) / "tessera"
JOB = Job("hybrid", layers=6, width=256, heads=4, vocab=256, seq_len=64)
ACCUMULATION, MEGABITS, ROUNDS, TIMED_STEPS = 4, 200, 3, 5
CONFIG = {
    "train_micro_batch_size_per_gpu": JOB.micro_batch,
    "gradient_accumulation_steps": ACCUMULATION,
    "optimizer": {"type": "AdamW"},
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    },
}
SETTINGS = {
    "full sharding": (),
    "hpZ": ("--set", "zero_optimization.zero_hpz_partition_size=2"),
    "hybrid": ("--set", "tessera.shard_size=node"),
}


def run(nodes, program):
    """Returns what rank 0 has printed."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with ExitStack() as stack:
        logs, ranks = [], []
        for command in nodes.ranks(program):
            logs.append(stack.enter_context(tempfile.TemporaryFile("w+")))
            ranks.append(
                subprocess.Popen(command, env=environment, stdout=logs[-1], stderr=logs[-1])
            )
            stack.callback(ranks[-1].kill)
        for rank, log in zip(ranks, logs, strict=True):
            status = rank.wait(600)
            log.seek(0)
            if status:
                sys.exit(log.read())
        return logs[0].read()


def train(nodes, folder, options, steps):
    """Returns the seconds of each step."""
    output = Path(tempfile.mkdtemp(dir=folder))
    program = [TESSERA, "train", "--config", folder / "config.json", "--data", __file__, *options]
    program += ["--model", JOB.model, "--seq-len", str(JOB.seq_len), "--steps", str(steps)]
    run(nodes, [*program, "--output", output])
    lines = (output / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step_seconds"] for line in lines]


def train_with_fsdp2(nodes, steps):
    job = json.dumps(asdict(JOB))
    printed = run(
        nodes, [sys.executable, "-B", HERE / "fsdp2.py", job, str(ACCUMULATION), str(steps)]
    )
    return [float(seconds) for seconds in re.findall(r"^seconds (\S+)", printed, re.M)]


def verdict(what, figure, limit):
    print(f"  {what:60}{figure:6.3f}  (<= {limit}){'  MISSED' * (figure > limit)}")
    return figure <= limit


def count_bytes(nodes, folder):
    print(f"MiB that a node sends in a step, for {JOB.parameters / 1e6:.1f}M parameters")
    gaps, between = [], {}
    for name, options in SETTINGS.items():
        counted = nodes.bytes_of_a_step(lambda steps, own=options: train(nodes, folder, own, steps))
        predicted = predicted_bytes(TESSERA, folder / "config.json", JOB.parameters, *options)
        pairs = list(zip(counted, predicted, strict=True))
        inside, across = (
            f"{own / MIB:6.1f} (predicted {other / MIB:5.1f})" for own, other in pairs
        )
        print(f"  {name:15} inside {inside}, to the other {across}", flush=True)
        gaps += [abs(own / other - 1) for own, other in pairs]
        between[name] = counted[1]
    well = verdict("largest gap to the prediction", max(gaps), 0.1)
    return well & verdict(
        "hybrid / full sharding, between the nodes",
        between["hybrid"] / between["full sharding"],
        0.25,
    )


def time_steps(nodes, folder):
    nodes.limit_rate(MEGABITS)
    print(f"Seconds of a step at {MEGABITS} Mbit/s")
    times = {name: train(nodes, folder, SETTINGS[name], 4)[2:] for name in ("full sharding", "hpZ")}
    times |= {"hybrid": [], "FSDP2 hybrid": []}
    for _ in range(ROUNDS):
        times["hybrid"] += train(nodes, folder, SETTINGS["hybrid"], 2 + TIMED_STEPS)[2:]
        times["FSDP2 hybrid"] += train_with_fsdp2(nodes, 2 + TIMED_STEPS)[2:]
    for name, seconds in times.items():
        print(f"  {name:15}{median(seconds):6.2f} ({min(seconds):.2f} to {max(seconds):.2f})")
    return verdict(
        "hybrid / FSDP2 hybrid", median(times["hybrid"]) / median(times["FSDP2 hybrid"]), 1
    )


def main():
    with tempfile.TemporaryDirectory() as name, Nodes() as nodes:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        return 0 if count_bytes(nodes, folder) & time_steps(nodes, folder) else 1


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("This benchmark makes network namespaces, so run it as root.")
    sys.exit(main())
