"""Trains with DeepSpeed on two CPU ranks, and converts each checkpoint as the manual says.

For each stage and precision, FOLDER gets NAME/ with DeepSpeed's checkpoint, NAME.safetensors from
the manual's script, and NAME.expected with the values that the live DeepSpeed engine held.
"""

import os
import re
import sys
from datetime import timedelta
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import save_file

RANKS = 2
RUNS = [(stage, precision) for stage in range(4) for precision in ("fp32", "bf16")]
MANUAL = Path(__file__).resolve().parents[3] / "docs/checkpoints.md"


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(11, 5)
        self.frozen = torch.nn.Linear(5, 5).requires_grad_(False)
        self.mix = torch.nn.Linear(5, 5)
        self.head = torch.nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.tensor(2**40))  # More than a float can count.

    def forward(self, tokens):
        self.seen += 1
        logits = self.head(self.mix(self.frozen(self.embed(tokens))))
        return torch.nn.functional.cross_entropy(logits.float(), tokens)


def values_of(model):
    values = dict(model.named_buffers())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        master = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
        with deepspeed.zero.GatheredParameters([parameter]):
            values[name] = (parameter if master is None else master).detach().float().clone()
    return values


def train(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a compiler.
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(minutes=5), RANKS, rank
    )
    for stage, precision in RUNS:
        torch.manual_seed(0)
        model = Tied()
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "bf16": {"enabled": precision == "bf16"},
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": 1000,
                "allgather_bucket_size": 1000,
            },
        }
        adam = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)
        engine = deepspeed.initialize(model=model, optimizer=adam, config=config)[0]
        for step in range(3):
            engine.backward(engine(torch.arange(4) + 2 * step + rank))
            engine.step()
        name = f"stage{stage}-{precision}"
        engine.save_checkpoint(folder / name)
        values = values_of(model)
        if rank == 0:
            save_file(values, folder / f"{name}.expected")


def main():
    folder = Path(sys.argv[1]).resolve()
    torch.multiprocessing.start_processes(train, (folder,), RANKS, start_method="fork")
    script = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    for stage, precision in RUNS:
        name = folder / f"stage{stage}-{precision}"
        sys.argv[1:] = [f"{name}/global_step3", f"{name}.safetensors"]
        exec(script, {})


if __name__ == "__main__":
    main()
