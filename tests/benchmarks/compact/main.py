"""The evaluation loss with compact state, beside fp32 state and bf16 that is rounded to nearest.

The text is the Python language reference that every Python carries for `help`.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

import matplotlib.pyplot as plt

sys.path.append(str(Path(__file__).parents[2] / "models"))
from support import download, make_tokens, write_tokens  # noqa: E402

PROGRAMS = Path(os.environ["TESSERA_BIN"])
SEEDS, MARGIN, RARE_USES, RARE_LIMIT = (1, 2, 3), 0.005, 20, 1.5
SETTINGS = {"fp32": (32, 32), "24/8": (24, 8), "16/16": (16, 16), "16/16 to nearest": None}
GPT = {"model_type": "gpt2", "n_layer": 5, "n_embd": 128, "n_head": 4, "n_positions": 64}
# Untied, so that the embedding's rare rows get rare gradients.
GPT |= {"vocab_size": 256, "tie_word_embeddings": False}


def texts():
    """Each paragraph once, and every tenth run of twenty for evaluation."""
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    parts = {"train": [], "evaluation": []}
    for number, paragraph in enumerate(paragraphs):
        parts["evaluation" if number // 20 % 10 == 9 else "train"].append(paragraph)
    return {name: "\n\n".join(part) for name, part in parts.items()}


def make_jobs(folder):
    small = {"model": GPT, "steps": 1000, "batch": 8, "rate": 2e-3, "warm_up": 50}
    small |= {"evaluate_every": 100, "evaluation_batches": 32}
    model = str(download("distilbert/distilgpt2"))
    tuned = {"model": model, "steps": 100, "batch": 2, "rate": 1e-5, "warm_up": 0}
    tuned |= {"evaluate_every": 50, "evaluation_batches": 16}
    for name, text in texts().items():
        small[name] = str(write_tokens(folder / f"{name}.bytes", 256, text.encode()))
        tuned[name] = str(folder / f"{name}.tokens")
        (folder / name).write_text(text, encoding="utf-8")
        status, errors = make_tokens("--model", model, "--output", tuned[name], folder / name)
        if status:
            sys.exit(errors)
    return {"A GPT of 1M parameters": small, "distilgpt2 at a rate of 1e-5": tuned}


def train(job):
    program = [PROGRAMS / "train_compact"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    text = json.dumps(job | {"length": 64})
    return json.loads(subprocess.check_output(program, input=text, env=environment, text=True))


def last_losses(runs):
    return [run["losses"][-1][1] for run in runs]


def report(title, results, rare_rows):
    """Returns whether the targets hold."""
    exact = last_losses(results["fp32"])
    allowed = max(MARGIN * mean(exact), max(exact) - min(exact))
    print(f"\n{title}, from a loss of {results['fp32'][0]['losses'][0][1]:.4f}")
    well = True
    for name, runs in results.items():
        losses = last_losses(runs)
        line = f"  {name:17}{mean(losses):.4f} ({min(losses):.4f} to {max(losses):.4f})"
        line += f"  {mean(losses) / mean(exact) - 1:+.2%}"
        line += f"  {mean(run['changed'] for run in runs):.0%} of weights changed"
        holds = mean(losses) - mean(exact) <= allowed
        if rare_rows:
            furthest = [
                max(run["rows"][row] for run in each for row in rare_rows)
                for each in (runs, results["fp32"])
            ]
            line += f"  the furthest rare row moved {furthest[0] / furthest[1]:.2f} times as far"
            holds &= furthest[0] <= RARE_LIMIT * furthest[1]
        missed = SETTINGS[name] is not None and not holds
        print(line + "  MISSED" * missed, flush=True)
        well &= not missed
    return well


def plot(all_results, path):
    figure, panels = plt.subplots(1, len(all_results), figsize=(9, 3.2), layout="constrained")
    for panel, (title, results) in zip(panels, all_results.items(), strict=True):
        for style, (name, runs) in zip(("-", "--", ":", "-."), results.items(), strict=True):
            points = list(zip(*(run["losses"] for run in runs), strict=True))
            points = points[1:] if len(points) > 5 else points  # The random start is far above.
            steps = [each[0][0] for each in points]
            panel.plot(
                steps, [mean(loss for _, loss in each) for each in points], style, label=name
            )
        panel.set(title=title, xlabel="step", ylabel="evaluation loss")
    panels[0].legend()
    figure.savefig(path, dpi=90)
    print(f"\nThe plot is {path}")


def main():
    uses = Counter(texts()["train"].encode())
    rare_bytes = [byte for byte, count in uses.items() if count <= RARE_USES]
    all_results, well = {}, True
    cores = min(len(os.sched_getaffinity(0)), 4)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        for title, job in make_jobs(Path(folder)).items():
            started = {
                name: pool.map(train, [job | {"bits": bits, "seed": seed} for seed in SEEDS])
                for name, bits in SETTINGS.items()
            }
            results = all_results[title] = {name: list(runs) for name, runs in started.items()}
            well &= report(title, results, rare_bytes if job["model"] is GPT else None)
    plot(all_results, PROGRAMS.parent / "compact-state.png")
    return 0 if well else 1


if __name__ == "__main__":
    sys.exit(main())
