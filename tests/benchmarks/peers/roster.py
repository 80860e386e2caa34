"""The jobs, the contestants, and which of them are compared with which."""

from dataclasses import dataclass, field, replace

MIB = 1 << 20
MODES = ("0", "1", "2", "3", "2-offload", "3-offload")


@dataclass(frozen=True)
class Contestant:
    name: str
    kind: str
    mode: str = ""  # What it shards and offloads: one of MODES.
    bytes_each: int = 16  # Per parameter and rank, roughly; it decides who runs together.
    settings: dict = field(default_factory=dict, compare=False)
    bits: tuple = ()  # Of the masters and moments, where an updater has bf16 weights.

    @property
    def is_ours(self):
        return self.kind in ("floor", "tessera", "tcp", "fused", "stream")

    @property
    def stage(self):
        return int(self.mode[0])

    @property
    def offloads(self):
        return self.mode.endswith("offload")


def _of_mode(mode, ours, theirs, *others):
    return [
        Contestant(f"tessera-{mode}", "tessera", mode, ours),
        Contestant(f"deepspeed-{mode}", "deepspeed", mode, theirs),
        *(Contestant(name, kind, mode, size) for name, kind, size in others),
        Contestant(f"tessera-{mode}-tcp", "tcp", mode, ours),
    ]


TRAINERS = [
    Contestant("floor", "floor", bytes_each=9),
    Contestant("floor-python", "python", bytes_each=9),
    *_of_mode("0", 18, 24, ("ddp", "ddp", 20)),
    *_of_mode("1", 14, 24, ("zero-redundancy", "zero-redundancy", 16)),
    *_of_mode("2", 12, 24, ("fsdp2", "fsdp2", 22)),
    *_of_mode("3", 10, 28, ("fsdp2-reshard", "fsdp2", 22)),
    *_of_mode("2-offload", 12, 24, ("fsdp2-offload", "fsdp2", 22)),
    *_of_mode("3-offload", 10, 28, ("fsdp2-reshard-offload", "fsdp2", 22)),
]
UPDATERS = [
    Contestant("stream", "stream"),
    Contestant("tessera-adamw", "fused"),
    Contestant("deepspeed-adamw", "deepspeed-adamw"),
    Contestant("torch-adamw", "torch-adamw"),
    Contestant("tessera-adamw-32-32", "fused", bits=(32, 32)),
    Contestant("tessera-adamw-16-16", "fused", bits=(16, 16)),
    Contestant("tessera-adamw-24-8", "fused", bits=(24, 8)),
    Contestant("deepspeed-adamw-16-16", "deepspeed-adamw", bits=(16, 16)),
]
CONTESTANTS = {each.name: each for each in TRAINERS + UPDATERS}


def peers_of(mode):
    return [each.name for each in TRAINERS if each.mode == mode and not each.is_ours]


def _names(contestants, wanted=lambda each: True):
    return tuple(each.name for each in contestants if wanted(each))


@dataclass(frozen=True)
class Job:
    name: str
    layers: int = 6
    width: int = 512
    heads: int = 8
    vocab: int = 8192
    seq_len: int = 128
    micro_batch: int = 1
    bf16: bool = False
    lr: float = 1e-4
    recompute: bool = False
    first_update: bool = False  # Whether the floor makes it, as a check of the others'.
    rounds: int = 5
    steps: int = 2  # Timed, in each round.
    lead_in: int = 1  # Untimed steps before those, which refill the caches.
    contestants: tuple = _names(TRAINERS)
    device: str = "cpu"
    ranks: int = 2
    threads: int = 1

    @property
    def model(self):
        return f"gpt:layers={self.layers},width={self.width},heads={self.heads},vocab={self.vocab}"

    @property
    def parameters(self):
        block = 12 * self.width**2 + 13 * self.width
        return (self.vocab + self.seq_len + 2) * self.width + self.layers * block

    @property
    def tensors(self):
        return 12 * self.layers + 4

    def memory_of(self, contestant):
        """A generous guess at what all its ranks take together."""
        process = (150 if contestant.is_ours else 450) * MIB
        per_token = 80 * self.layers * self.width + 16 * self.vocab
        activations = self.micro_batch * self.seq_len * per_token
        # The sizes are for two ranks. One alone has nobody to share the state with.
        bytes_each = contestant.bytes_each + (8 if self.ranks == 1 and contestant.mode else 0)
        return self.ranks * (process + activations + bytes_each * self.parameters)


_DIRECT = _names(TRAINERS, lambda each: each.kind not in ("tcp", "python"))
_TINY = Job("tensors-200", layers=17, width=16, heads=2, vocab=256, seq_len=16, rounds=9, steps=3)
_TINY = replace(_TINY, contestants=_names(TRAINERS, lambda each: each.kind in ("floor", "tessera")))
_SLOW = {"rounds": 3, "steps": 1, "lead_in": 0, "contestants": _DIRECT}
# Without bf16 instructions, a CPU takes many seconds for a step.
_FEW = ("floor", "tessera-2", *peers_of("2"), "tessera-3", *peers_of("3"))
JOBS = {
    job.name: job
    for job in [
        Job("reference"),
        Job("adamw", layers=19, rounds=15, steps=3, contestants=_names(UPDATERS), ranks=1),
        Job("micro-batch-4", micro_batch=4, **_SLOW),
        Job("bf16", bf16=True, rounds=2, steps=1, lead_in=0, contestants=_FEW),
        Job("large", layers=17, width=1024, heads=16, vocab=16384, **_SLOW),
        _TINY,
        replace(_TINY, name="tensors-2000", layers=167),
        Job(
            "gpu-offload",
            layers=18,
            width=2048,
            heads=16,
            vocab=50304,
            seq_len=1024,
            bf16=True,
            contestants=("tessera-2-offload", *peers_of("2-offload")),
        ),
    ]
}


def comparisons(contestants):
    """Lists of pairs that must run side by side. A list is best kept together too."""
    floors = [each for each in contestants if each.kind == "floor"]
    others = [each for each in contestants if each not in floors]
    bundles = [[(floor,) for floor in floors]]
    for mode in dict.fromkeys(each.mode for each in others):
        members = [each for each in others if each.mode == mode]
        ours = [each for each in members if each.kind in ("tessera", "tcp", "fused")]
        rivals = floors + [each for each in members if each not in ours]
        pairs = [(own, rival) for own in ours for rival in rivals]
        bundles.append(pairs or [(each, *floors) for each in members])
    return [bundle for bundle in bundles if bundle]


def plan_groups(bundles, memory_of, budget):
    """Returns groups that fit the budget and hold every pair, and the pairs that do not fit."""

    def size(members):
        return sum(map(memory_of, members))

    groups, too_large = [], []
    for bundle in bundles:
        whole = set().union(*bundle)
        for needed in [whole] if size(whole) <= budget else map(set, bundle):
            with_room = [group for group in groups if size(group | needed) <= budget]
            if with_room:
                min(with_room, key=lambda group: size(needed - group)).update(needed)
            else:
                (groups if size(needed) <= budget else too_large).append(needed)
    return groups, too_large
