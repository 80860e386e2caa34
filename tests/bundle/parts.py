"""The checks of each part, the most valuable first, with their limits in seconds."""

from command import train_beside_the_cpu
from programs import look_at_the_machine, tests, time_kernels
from training import Training, build_deepspeed
from visit import Check

# With the wait for a last check that was killed, a part stays under nine minutes.
PART_SECONDS = 520

_MACHINE = Check("machine", "The machine", 30, look_at_the_machine)


def _gpu(name, title, seconds, *names, ranks=1, **options):
    pattern = ":".join(f"Gpu.{each}" for each in names)
    return Check(name, title, seconds, tests("multi_gpu_test", pattern, ranks), **options)


def _training(name, title, seconds, model, contestant):
    is_peer = contestant.startswith(("fsdp2", "deepspeed"))
    return Check(name, title, seconds, Training(model, contestant), is_peer=is_peer)


PARTS = {
    "correctness": [
        _MACHINE,
        Check("kernels", "The kernels on tensors", 15, tests("compute_test", "*Gpu")),
        _gpu("fp32", "GPT, fp32", 30, "AGptMatchesInFp32"),
        _gpu("bf16", "GPT, bf16", 30, "AGptMatchesInBf16"),
        _gpu("nccl", "GPT, fp32, two NCCL ranks", 45, "AGptMatchesInFp32", ranks=2),
        _gpu("streams", "Two streams", 20, "AModelWithTwoStreamsMatches"),
        _gpu("llama", "Llama, bf16", 20, "ALlamaMatchesInBf16"),
        _gpu("resume", "Resume", 25, "AResumedRunIsBitIdentical"),
        _gpu("recompute", "GPT, recomputed", 20, "AGptMatchesWhenItRecomputes"),
        _gpu("fp16", "GPT, fp16", 20, "AGptMatchesInFp16AndSkipsAnOverflow"),
        _gpu("lstm", "LSTM", 15, "AnLstmMatchesWithoutWarnings"),
        _gpu("killed", "A killed rank", 30, "AKilledRankFailsTheOther", needs_kernels=False),
        _gpu("memory", "Memory", 20, "MemoryFollowsThePlan", needs_kernels=False),
        _gpu("nccl-bf16", "Llama, bf16, two NCCL ranks", 25, "ALlamaMatchesInBf16", ranks=2),
        _gpu("nccl-streams", "Two streams, two NCCL ranks", 20, "*TwoStreams*", ranks=2),
        _gpu("nvme", "GPT, bf16, on NVMe", 20, "AGptMatchesOnNvme"),
        _gpu("shapes", "Odd shapes", 20, "OddShapes*"),
        Check("drawn", "Drawn runs", 50, tests("gpu_property_test", "*")),
        Check("command", "tessera train", 45, train_beside_the_cpu),
        Check("kernel-bits", "The kernels, bit for bit", 20, tests("kernels_test", "*/Gpu")),
    ],
    "speed": [
        _MACHINE,
        Check("kernels", "The kernels", 15, time_kernels),
        _training("1b-bare", "1B, bare", 20, "1B", "floor"),
        _training("1b", "1B resident, tessera", 20, "1B", "tessera-2"),
        _training("7b-bare", "7B, bare", 30, "7B", "floor"),
        _training("7b", "7B offloaded, tessera", 115, "7B", "tessera-2-offload"),
        _training("1b-fsdp2", "1B resident, FSDP2", 30, "1B", "fsdp2"),
        _training("7b-fsdp2", "7B offloaded, FSDP2", 120, "7B", "fsdp2-offload"),
        Check("deepspeed", "DeepSpeed's optimizers build", 40, build_deepspeed, is_peer=True),
        _training("1b-deepspeed", "1B resident, DeepSpeed", 25, "1B", "deepspeed-2"),
        _training("7b-deepspeed", "7B offloaded, DeepSpeed", 75, "7B", "deepspeed-2-offload"),
    ],
}
