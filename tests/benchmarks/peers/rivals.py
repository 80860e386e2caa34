"""One rank of a contestant that is written in Python. ranks.py starts it, and has the protocol."""

import ctypes
import gc
import importlib
import json
import os
import resource
import sys
import time

import deepspeed_ops
import torch
import torch.distributed as dist
from gpt import Block, Gpt
from roster import Contestant, Job

# These and `adamw` are the same as in peer_tessera.cpp and peer_adamw.cpp.
MAX_NORM = 1.0
TOKENS_IN_USE = 64


def adamw(job):
    return {"lr": job.lr, "eps": 1e-6, "weight_decay": 0.01}


class Floor:
    """Forward and backward alone. The peers override what they add."""

    imports = ()

    def __init__(self, model, job, contestant, device):
        self.model = model.to(device, torch.bfloat16 if job.bf16 else torch.float32)

    def forward(self, tokens, targets):
        return self.model(tokens, targets)

    def backward(self, loss):
        loss.backward()

    def update(self):
        """Returns the norm of the gradients before clipping, if it is known."""
        self.model.zero_grad()


class Ddp(Floor):
    imports = ("torch._dynamo",)  # torch.optim would import it later, and not count it as idle.

    def __init__(self, model, job, contestant, device):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        self.model = torch.nn.parallel.DistributedDataParallel(
            model.to(device),
            bucket_cap_mb=contestant.settings["bucket_mib"],
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
        )
        if job.bf16 and job.device == "cuda":  # The hook works only over NCCL.
            self.model.register_comm_hook(None, default_hooks.bf16_compress_hook)
        self.autocast = torch.autocast(job.device, torch.bfloat16, enabled=job.bf16)
        self.set_to_none = contestant.settings["set_to_none"]
        self.parameters = list(model.parameters())
        self.optimizer = self.make_optimizer(job, contestant.settings)

    def make_optimizer(self, job, settings):
        return torch.optim.AdamW(self.parameters, fused=True, **adamw(job))

    def forward(self, tokens, targets):
        with self.autocast:
            return self.model(tokens, targets)

    def update(self):
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, MAX_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad(self.set_to_none)
        return norm


class ZeroRedundancy(Ddp):
    imports = (*Ddp.imports, "torch.distributed.optim")

    def make_optimizer(self, job, settings):
        return dist.optim.ZeroRedundancyOptimizer(
            self.parameters,
            torch.optim.AdamW,
            parameters_as_bucket_view=settings["parameters_as_bucket_view"],
            fused=True,
            **adamw(job),
        )


class Fsdp2(Floor):
    imports = (*Ddp.imports, "torch.distributed.fsdp")

    def __init__(self, model, job, contestant, device):
        from torch.distributed import device_mesh, fsdp

        options = {
            "mesh": device_mesh.init_device_mesh(job.device, (job.ranks,)),
            "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16 if job.bf16 else None),
        }
        if contestant.offloads:
            options["offload_policy"] = fsdp.CPUOffloadPolicy()
        for block in model.blocks:
            fsdp.fully_shard(block, reshard_after_forward=contestant.stage == 3, **options)
        # Backward starts with the root's weights, so resharding them would save nothing.
        self.model = fsdp.fully_shard(model, reshard_after_forward=False, **options)
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, fused=True, **adamw(job))

    def update(self):
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, MAX_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.to_local()


class DeepSpeed(Floor):
    imports = (*Ddp.imports, "deepspeed")

    def __init__(self, model, job, contestant, device):
        import deepspeed

        deepspeed_ops.load(job.device)
        zero = dict(contestant.settings, stage=contestant.stage)
        config = {
            "train_micro_batch_size_per_gpu": job.micro_batch,
            "gradient_clipping": MAX_NORM,
            "bf16": {"enabled": job.bf16},
            "zero_optimization": zero,
            "steps_per_print": 1 << 30,
        }
        optimizer = None
        if zero.pop("optimizer", "deepspeed") == "torch":
            optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True, **adamw(job))
        else:
            config["optimizer"] = {"type": "AdamW", "params": adamw(job)}
        if zero.pop("gather", "layers") == "blocks":
            deepspeed.utils.set_z3_leaf_modules(model, [Block])
        host = {"device": "cpu", "pin_memory": job.device == "cuda"}
        if contestant.offloads:
            zero["offload_optimizer"] = host
        if contestant.offloads and contestant.stage == 3:
            zero["offload_param"] = host
        self.model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def backward(self, loss):
        self.model.backward(loss)

    def update(self):
        self.model.step()
        return self.model.get_global_grad_norm()


TRAINERS = {
    "python": Floor,
    "ddp": Ddp,
    "zero-redundancy": ZeroRedundancy,
    "fsdp2": Fsdp2,
    "deepspeed": DeepSpeed,
}


def page_faults():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def make_model(job, device):
    torch.manual_seed(0)
    with device:
        model = Gpt(job)
    if job.bf16:  # Everyone's masters start from the rounded weights.
        for parameter in model.parameters():
            parameter.data.copy_(parameter.data.bfloat16())
    return model


def set_up_training(job, contestant, meeting):
    rank = int(os.environ["RANK"])
    on_gpu = job.device == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    backend = "gloo"
    if on_gpu:
        torch.cuda.set_device(device)
        # FSDP2 reduces the norm of offloaded gradients on the host.
        backend = "cpu:gloo,cuda:nccl" if contestant.kind == "fsdp2" else "nccl"
    # A file, since torch's TCP store would listen on every interface.
    dist.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=job.ranks)
    hosts = dist.new_group(backend="gloo") if on_gpu else None
    trainer = TRAINERS[contestant.kind](make_model(job, device), job, contestant, device)
    batches = torch.Generator().manual_seed(1 + rank)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def now():
        if on_gpu:
            torch.cuda.synchronize()
        return time.monotonic()

    def take_step(micro_batch):
        shape = (micro_batch, job.seq_len + 1)
        text = torch.randint(min(job.vocab, TOKENS_IN_USE), shape, generator=batches)
        tokens, targets = (part.contiguous().to(device) for part in (text[:, :-1], text[:, 1:]))
        faults = page_faults()
        marks = [now()]
        loss = trainer.forward(tokens, targets)
        marks.append(now())
        trainer.backward(loss)
        marks.append(now())
        norm = trainer.update()
        dist.barrier(hosts)
        marks.append(now())
        return {
            "marks": marks,
            "faults": page_faults() - faults,
            "loss": loss.item(),
            "norm": None if norm is None else float(norm),
            "device_peak": torch.cuda.max_memory_allocated() if on_gpu else 0,
        }

    return take_step


def set_up_adamw(job, contestant):
    dtype = torch.bfloat16 if contestant.bits else torch.float32
    weights = torch.nn.Parameter(torch.full((job.parameters,), 0.02, dtype=dtype))
    weights.grad = torch.full_like(weights, 0.01)
    if contestant.kind == "torch-adamw":
        optimizer = torch.optim.AdamW([weights], fused=True, **adamw(job))
    else:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        deepspeed_ops.load(job.device)
        optimizer = DeepSpeedCPUAdam(
            [weights], fp32_optimizer_states=not contestant.bits, **adamw(job)
        )

    def take_step(_micro_batch):
        faults, start = page_faults(), time.monotonic()
        optimizer.step()
        return {
            "marks": [start, start, start, time.monotonic()],
            "faults": page_faults() - faults,
            "loss": None if contestant.bits else weights[-1].item(),
            "norm": None,
            "device_peak": 0,
        }

    return take_step


def main(order):
    job, contestant = Job(**order["job"]), Contestant(**order["contestant"])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print.

    def next_order(answer):
        print(json.dumps(answer), file=answers, flush=True)
        return map(int, (sys.stdin.readline() or sys.exit()).split())

    trainer = TRAINERS.get(contestant.kind)
    for module in trainer.imports if trainer else ():
        importlib.import_module(module)
    next_order([])
    if trainer:
        take_step = set_up_training(job, contestant, order["meeting"])
    else:
        take_step = set_up_adamw(job, contestant)
    # Spares the timed steps a full collection over everything that the imports made.
    gc.collect()
    gc.freeze()
    ctypes.CDLL(None).malloc_trim(0)
    steps = []
    while True:
        count, micro_batch = next_order(steps)
        steps = [take_step(micro_batch) for _ in range(count)]


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
