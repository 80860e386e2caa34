"""Trains a model in plain PyTorch, and records the run for follow_test.cpp to repeat."""

import json
import struct

import torch

RANKS, STEPS = 2, 4
NAMES = {torch.float64: "F64", torch.float32: "F32", torch.int64: "I64", torch.bool: "BOOL"}


def write_safetensors(path, tensors):
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        begin = len(data)
        data += tensor.detach().contiguous().numpy().tobytes()
        header[name] = {
            "dtype": NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [begin, len(data)],
        }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def step_of_all_ranks(model, loss_of, batches, step):
    """Each rank has its own buffers and dropout. The engine averages the running statistics."""
    start = {name: buffer.clone() for name, buffer in model.named_buffers()}
    losses, ends = [], []
    for rank, batch in enumerate(batches):
        for name, buffer in model.named_buffers():
            buffer.copy_(start[name])
        torch.manual_seed(step * RANKS + rank)
        losses.append(loss_of(batch))
        (losses[-1] / RANKS).backward()
        ends.append({name: buffer.clone() for name, buffer in model.named_buffers()})
    for name, buffer in model.named_buffers():
        buffer.copy_(
            sum(end[name] for end in ends) / RANKS if "running_" in name else ends[0][name]
        )
    return torch.stack(losses).detach()


def record_run(path, model, new_batch, loss_of=None, rate=1e-3):
    """`new_batch` takes the batch size and the length. Exports are made at 3 and 7."""
    loss_of = loss_of or (lambda batch: model(*batch))
    batches = [
        [new_batch(2 + step % 2 * 2, 9 + step) for _ in range(RANKS)] for step in range(STEPS)
    ]
    held_out = new_batch(1, 5)
    record = {"rate": torch.tensor(rate, dtype=torch.float64)}
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, eps=1e-6, weight_decay=0.01)
    model.train()
    for step, of_ranks in enumerate(batches):
        record[f"losses.{step}"] = step_of_all_ranks(model, loss_of, of_ranks, step)
        optimizer.step()
        optimizer.zero_grad()
        for rank, batch in enumerate(of_ranks):
            record |= {f"batch.{step}.{rank}.{i}": each for i, each in enumerate(batch)}
    model.eval()
    record["evaluation"] = loss_of(held_out)
    record |= {f"held_out.{i}": each for i, each in enumerate(held_out)}
    record |= {f"state.{name}": each for name, each in model.state_dict().items()}
    write_safetensors(path.with_suffix(".run"), record)
