"""The check of `tessera train`: each kind of model follows the same run on the CPU."""

import json
import sys
from pathlib import Path

from figures import relative_gap
from programs import broke, run_program
from results import Figure

STEPS = 12
_GPT = ("gpt:layers=2,width=128,heads=2", "text")
_STAGE_3 = ("--set", "zero_optimization={stage: 3, stage3_param_persistence_threshold: 0}")
_OFFLOAD = ("--set", "zero_optimization={stage: 2, offload_optimizer: {device: 'cpu'}}")
_BF16 = ("--precision", "bf16")
# The model, its data, the limit on the gap in the losses, and further flags.
CASES = {
    "GPT, CPU offload": (*_GPT, 1e-4, *_OFFLOAD, "--export", "--sample", "8"),
    "packed records": ("qwen", "records", 1e-4, *_STAGE_3),
    "packed records, LoRA, bf16": ("qwen", "records", 1e-2, "--lora", *_BF16, *_STAGE_3),
    "an export": ("decoder.pt2", "text", 1e-4, *_STAGE_3),
}


def run(visit, result, command):
    status, output = run_program(visit, result, command)
    if status:
        raise broke(status, output)


def losses_of(visit, result, output, prefix, model, data, *flags):
    data = visit.scratch / data
    command = [*prefix, visit.bundle / "bin" / "tessera", "train", "--output", output, *flags]
    command += ["--model", model if ":" in model else visit.scratch / model]
    command += ["--data", data, "--eval-data", data, "--seq-len", "64", "--steps", str(STEPS)]
    command += ["--batch-size", "16", "--accumulation-steps", "2", "--learning-rate", "2e-3"]
    run(visit, result, [*command, "--set", "steps_per_print=1"])
    logs = ((output / name).read_text() for name in ("metrics.jsonl", "eval.jsonl"))
    return [json.loads(line)["loss"] for log in logs for line in log.splitlines()]


def train_beside_the_cpu(visit, result):
    run(visit, result, [sys.executable, Path(__file__).with_name("make_models.py"), visit.scratch])
    figures = []
    for number, (row, (model, data, limit, *flags)) in enumerate(CASES.items()):
        losses, expected = (
            losses_of(visit, result, visit.scratch / f"{name}{number}", prefix, model, data, *flags)
            for name, prefix in (("gpu", []), ("cpu", ["env", "CUDA_VISIBLE_DEVICES="]))
        )
        gap = max(relative_gap(*pair) for pair in zip(losses, expected, strict=True))
        figures.append(Figure(row, "Gap to the CPU's losses", gap, limit))
    result.figures = figures
