"""An exported Llama beside tessera's own and Python's, and a large one's memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

TOOL = Path(__file__).resolve().parents[3] / "tools/export_model.py"
BATCH, LENGTH, WARM_UP, ROUNDS = 2, 256, 2, 21
TARGETS = {"native": 1.05, "python": 1.0}


def write_llama(folder, width, layers):
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        vocab_size=8192,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    subprocess.run(
        [sys.executable, TOOL, "--model", folder, "--output", folder / "m.pt2"], check=True
    )
    return model.train()


def python_stepper(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)
    tokens = torch.arange(BATCH * LENGTH).view(BATCH, LENGTH)

    def step():
        start = time.perf_counter()
        logits = model(tokens, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start, loss.item()

    return step


def is_fast(folder):
    in_python = python_stepper(write_llama(folder, width=512, layers=6))
    torch.set_num_threads(1)
    with subprocess.Popen(
        [BIN / "timed_export", "speed", folder, folder / "m.pt2", str(BATCH), str(LENGTH)],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def step(name):
            if name == "python":
                return in_python()
            print(name, file=server.stdin, flush=True)
            return tuple(map(float, server.stdout.readline().split()))

        names = ["native", "exported", "python"]
        rounds = [
            {name: step(name) for name in names[:: (-1) ** i]} for i in range(WARM_UP + ROUNDS)
        ]
    for each in rounds:
        losses = [loss for _, loss in each.values()]
        assert max(losses) - min(losses) < 1e-3, f"the three do different work: {each}"
    met = True
    for name, target in TARGETS.items():
        ratios = [each["exported"][0] / each[name][0] for each in rounds[WARM_UP:]]
        low, median, high = statistics.quantiles(ratios)
        seconds = statistics.median(each[name][0] for each in rounds)
        verdict = "" if median <= target else "  MISSED"
        print(f"exported / {name} ({seconds:.2f} s): {median:.3f} ({low:.3f}-{high:.3f})", end="")
        print(f"  (<= {target}){verdict}", flush=True)
        met &= median <= target
    return met


def stays_sharded(folder):
    write_llama(folder, width=1024, layers=26)
    command = [BIN / "tessera", "launch", "--ranks", "4", "--", BIN / "timed_export", "memory"]
    return subprocess.run([*command, folder / "m.pt2"]).returncode == 0


if __name__ == "__main__":
    BIN = Path(os.environ["TESSERA_BIN"])
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = [is_fast(Path(scratch, "small")), stays_sharded(Path(scratch, "large"))]
    sys.exit(0 if all(verdicts) else 1)
