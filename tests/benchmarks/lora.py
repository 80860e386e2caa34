"""One epoch of LoRA on SmolLM2 and the same chats, in tessera and in TRL with PEFT, in fp32."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "models"))
from chats import write_chats  # noqa: E402
from support import download, make_tokens, read_records  # noqa: E402

CHATS, LENGTH, ROUNDS, TARGET = 36, 1024, 2, 1.2
# Either way a step has about 1,024 tokens.
TRL_SETTINGS = {
    "padded": {"per_device_train_batch_size": 6},
    "packed": {"per_device_train_batch_size": 1, "packing": True},
}


def train_with_trl(name, source, folder):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class Stopwatch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            assert torch.get_num_threads() > 1 or len(os.sched_getaffinity(0)) == 1
            self.start = time.perf_counter()

        def on_train_end(self, *_, **__):
            Path(folder, "seconds").write_text(str(time.perf_counter() - self.start))

    rows = [
        {"input_ids": ids, "assistant_masks": [int(each >= 0) for each in targets]}
        for ids, targets, _ in read_records(Path(folder, "chats.tokens"))
    ]
    usual = {"num_train_epochs": 1, "max_length": LENGTH, "learning_rate": 2e-4, "use_cpu": True}
    usual |= {"bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        trl.SFTConfig(Path(folder, "trl"), report_to="none", **usual, **TRL_SETTINGS[name]),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[Stopwatch()],
    ).train()


def peak_bytes_of(command, log):
    """Through `time`, since a child of this process would start with its peak."""
    with log.open("w") as file:
        timed = ["/usr/bin/time", "-f", "%M", *map(str, command)]
        status = subprocess.run(timed, stdout=file, stderr=file).returncode
    if status != 0:
        sys.exit(log.read_text())
    return 1024 * int(log.read_text().split()[-1])


def measure(name, source, folder, round_number):
    """The epoch's seconds, and the process's peak of resident bytes."""
    if name != "tessera":
        peak = peak_bytes_of([sys.executable, __file__, name, source, folder], folder / "log")
        return float((folder / "seconds").read_text()), peak
    output = folder / f"run{round_number}"
    command = [
        Path(os.environ["TESSERA_BIN"], "tessera"),
        "train",
        "--model",
        source,
        "--epochs",
        1,
    ]
    command += ["--data", folder / "chats.tokens", "--lora", "rank=16,alpha=32", "--output", output]
    peak = peak_bytes_of([*command, "--seq-len", LENGTH, "--batch-size", 1], folder / "log")
    steps = (output / "metrics.jsonl").read_text().splitlines()
    return sum(json.loads(line)["step_seconds"] for line in steps), peak


def compare(folder):
    source = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = write_chats(folder / "chats.jsonl", CHATS)
    assert make_tokens("--model", source, "--output", folder / "chats.tokens", chats) == (0, "")
    tokens = sum(len(ids) for ids, _, _ in read_records(folder / "chats.tokens"))
    results = {name: [] for name in ("tessera", *TRL_SETTINGS)}
    for number in range(ROUNDS):
        for name in list(results)[:: (-1) ** number]:
            seconds, peak = measure(name, source, folder, number)
            results[name].append((tokens / seconds, peak))
            print(f"{name}: {tokens / seconds:.0f} tokens/s, {peak / 2**20:.0f} MiB", flush=True)
    ours, *theirs = (
        [*map(statistics.median, zip(*each, strict=True))] for each in results.values()
    )
    speed = ours[0] / max(each[0] for each in theirs)
    memory = ours[1] / min(each[1] for each in theirs)
    print(
        f"{tokens} tokens: {speed:.2f} times the speed of TRL's faster way (>= {TARGET}),", end=" "
    )
    print(f"in {memory:.2f} times the memory of its leaner one (< 1)")
    return speed >= TARGET and memory < 1


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train_with_trl(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(0 if compare(Path(scratch)) else 1)
