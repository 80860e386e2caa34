"""Reads what `tessera train` and `tessera export` write with TensorBoard and safetensors."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tensorboard.backend.event_processing import (
    event_accumulator,
    plugin_event_accumulator,
)

BATCH = 64  # So that the steps need more than one byte.
LOSS = "Train/Samples/train_loss"
CONFIG = {
    "train_batch_size": BATCH,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 2},
    "wall_clock_breakdown": True,
    "tensorboard": {"enabled": True, "output_path": "board"},
    "csv_monitor": {"enabled": True, "output_path": "tables", "job_name": "my job"},
}


def tessera(folder, words):
    subprocess.run([sys.argv[1], *words.split()], cwd=folder, check=True, timeout=120)


def train_with_a_resume(folder):
    """Steps 1 to 4, and then 3 to 5 again from the checkpoint of step 2."""
    (folder / "ds.json").write_text(json.dumps(CONFIG))
    (folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    train = "train --config ds.json --data text.txt --output run --seq-len 8 --save-every 2"
    train += " --model gpt:layers=1,width=16,heads=2"
    tessera(folder, f"{train} --ranks 2 --steps 4")
    (folder / "run/checkpoints/latest").write_text("global_step2")
    tessera(folder, f"{train} --steps 5 --resume")
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def check_events(folder, metrics):
    samples = [BATCH * step for step in range(1, 6)]
    reader = event_accumulator.EventAccumulator(str(folder)).Reload()
    phases = ["forward", "backward", "backward_inner", "backward_allreduce", "step"]
    names = ["train_loss", "lr", "grad_norm"] + [f"elapsed_time_ms_{phase}" for phase in phases]
    assert set(reader.Tags()["scalars"]) >= {f"Train/Samples/{name}" for name in names}
    for name, field in [("train_loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "lr")]:
        events = reader.Scalars(f"Train/Samples/{name}")
        assert [event.step for event in events] == samples, events
        values = [event.value for event in events]
        np.testing.assert_allclose(values, [line[field] for line in metrics], rtol=1e-6)
    # The server has a reader of its own, with other rules for a restart.
    served = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    assert [event.step for event in served.Tensors(LOSS)] == samples


def check_table(path, metrics):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows] == [BATCH * line["step"] for line in metrics]
    losses = [float(row["train_loss"]) for row in rows]
    np.testing.assert_allclose(losses, [line["loss"] for line in metrics], rtol=1e-6)


def check_export(folder):
    tessera(folder, "export run/checkpoints wide.safetensors")
    tessera(folder, "export run/checkpoints narrow.safetensors --dtype fp16")
    wide, narrow = (load_file(folder / f"{name}.safetensors") for name in ("wide", "narrow"))
    assert any(values.shape == (256, 16) and values.std() > 0 for values in wide.values())
    assert wide.keys() == narrow.keys()
    for name, values in wide.items():
        np.testing.assert_array_equal(values.astype(np.float16), narrow[name])


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        metrics = train_with_a_resume(folder)
        check_events(folder / "board/DeepSpeedJobName", metrics)
        check_table(folder / "tables/my job/Train_Samples_train_loss.csv", metrics)
        check_export(folder)


if __name__ == "__main__":
    main()
