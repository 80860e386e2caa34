"""One rank of FSDP2's hybrid mode: fsdp2.py JOB_AS_JSON ACCUMULATION STEPS. It prints each time."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, fsdp

sys.path.append(str(Path(__file__).parents[1] / "peers"))
from gpt import Gpt  # noqa: E402
from roster import Job  # noqa: E402


def main(job, accumulation, steps):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Gpt(job)
    mesh = device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for block in model.blocks:
        fsdp.fully_shard(block, mesh=mesh)
    fsdp.fully_shard(model, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(steps):
        start = time.perf_counter()
        for micro_step in range(accumulation):
            # As in tessera, only the last micro-batch crosses to the other node.
            model.set_requires_all_reduce(micro_step + 1 == accumulation)
            text = torch.randint(job.vocab, (job.micro_batch, job.seq_len + 1))
            (model(text[:, :-1], text[:, 1:].contiguous()) / accumulation).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        print("seconds", time.perf_counter() - start, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), *map(int, sys.argv[2:]))
