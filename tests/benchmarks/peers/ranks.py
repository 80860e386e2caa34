"""The processes of one contestant.

A rank answers each line of its input with a line of JSON. It first says [] once its libraries are
loaded, and answers the first line with [] once it is set up. Every later line is a number of steps
and a micro-batch size, and the answer lists those steps as `Step` in serve.h does.
"""

import contextlib
import ctypes
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
PATIENCE_SECONDS = 900
# A killed process may take a while to give its memory back, or be stuck in a driver for good.
END_SECONDS = 10
PR_SET_PDEATHSIG = 1

_RETAIN = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}:glibc.malloc.arena_max=1"
ALLOCATORS = {
    "default": {},
    "retain": {"GLIBC_TUNABLES": _RETAIN},
    "huge": {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
    "retain-huge": {"GLIBC_TUNABLES": _RETAIN + ":glibc.malloc.hugetlb=1"},
}


class RankError(Exception):
    pass


def spawn(command, **options):
    """Starts a process in a group of its own. It dies with this one, even if this one is killed."""
    prctl = ctypes.CDLL(None).prctl

    def prepare():
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):  # If memory runs out, a contestant goes first.
            Path("/proc/self/oom_score_adj").write_text("1000")

    return subprocess.Popen(command, start_new_session=True, preexec_fn=prepare, **options)


def signal_group(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def end(process):
    signal_group(process, signal.SIGKILL)
    for pipe in filter(None, (process.stdin, process.stdout)):
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(END_SECONDS)


def environment(job, allocator):
    """The same for every contestant, whatever the user's own allocator settings are."""
    ignored = ("MALLOC_", "GLIBC_TUNABLES", "THP_MEM_ALLOC_ENABLE", "TORCHELASTIC_")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(ignored)},
        **ALLOCATORS[allocator],
        "OMP_NUM_THREADS": str(job.threads),
        "MKL_NUM_THREADS": str(job.threads),
        "WORLD_SIZE": str(job.ranks),
        "LOCAL_WORLD_SIZE": str(job.ranks),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": job.device,
    }


def start_ranks(command, count, variables, cleanup, **streams):
    """Returns their processes, which end when the ExitStack `cleanup` closes."""
    # Bound but not listening: nobody else is given the port, and rank 0 can still bind it.
    port = cleanup.enter_context(socket.socket())
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind(("127.0.0.1", 0))
    variables = dict(variables, MASTER_PORT=str(port.getsockname()[1]))
    processes = []
    for rank in map(str, range(count)):
        processes.append(spawn(command, env=dict(variables, RANK=rank, LOCAL_RANK=rank), **streams))
        cleanup.callback(end, processes[-1])
    return processes


def command_of(job, contestant, options, meeting):
    programs = options.build / "bin"
    if not contestant.is_ours:
        order = {"job": asdict(job), "contestant": asdict(contestant), "meeting": meeting}
        return [sys.executable, HERE / "rivals.py", json.dumps(order)]
    if contestant.kind in ("fused", "stream"):
        return [
            programs / "peer_adamw",
            contestant.kind,
            *map(str, (job.parameters, *contestant.bits)),
        ]
    switches = {
        "--serve": True,
        "--floor": contestant.kind == "floor",
        "--tcp": contestant.kind == "tcp",
        "--offload": contestant.offloads,
        "--bf16": job.bf16,
        "--recompute": job.recompute,
        "--first-update": job.first_update,
        "--cuda": job.device == "cuda",
    }
    return [
        programs / "peer_tessera",
        f"--model={job.model}",
        f"--seq-len={job.seq_len}",
        f"--micro-batch={job.micro_batch}",
        f"--lr={job.lr}",
        f"--stage={contestant.stage if contestant.mode else 0}",
        *(switch for switch, on in switches.items() if on),
        *(f"--set={assignment}" for assignment in options.set),
    ]


class Ranks:
    """Stopped by a signal between its turns, so that not even a polling thread takes a core."""

    def __init__(self, job, contestant, options, deadline=None):
        """Past `deadline`, a time of time.monotonic, waiting for an answer raises TimeoutError."""
        self.job, self.contestant, self.options = job, contestant, options
        self.deadline = deadline
        self.log = options.output / "logs" / f"{job.name}.{contestant.name}.log"
        self.processes = []
        self.idle = []
        self.cleanup = contextlib.ExitStack()

    def start(self):
        folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tessera-peers-"))
        variables = environment(self.job, self.options.allocator)
        command = command_of(self.job, self.contestant, self.options, f"{folder}/meeting")
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.processes = start_ranks(command, self.job.ranks, variables, self.cleanup, **pipes)
        self._answers()
        self.idle = self._status("VmRSS")
        self.take_steps(0)
        for process in self.processes:  # Resets VmHWM, which then leaves out construction.
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def close(self):
        self.cleanup.close()

    def take_steps(self, count, micro_batch=None):
        """Returns, for each step, what each rank says of it."""
        order = b"%d %d\n" % (count, micro_batch or self.job.micro_batch)
        for process in self.processes:
            signal_group(process, signal.SIGCONT)
            with contextlib.suppress(BrokenPipeError):  # The missing answer reports it.
                os.write(process.stdin.fileno(), order)
        answers = self._answers()
        for process in self.processes:
            signal_group(process, signal.SIGSTOP)
        return list(zip(*answers, strict=True))

    def memory(self):
        """The largest of any rank, in bytes."""
        peaks = self._status("VmHWM")
        over_idle = [peak - idle for peak, idle in zip(peaks, self.idle, strict=True)]
        return {"peak": max(peaks), "over_idle": max(over_idle)}

    def _status(self, field):
        texts = [Path(f"/proc/{process.pid}/status").read_text() for process in self.processes]
        found = [re.search(rf"{field}:\s*(\d+)", text) for text in texts]
        if not all(found):
            raise self._failure("a rank has ended")
        return [1024 * int(match[1]) for match in found]

    def _answers(self):
        answers = dict.fromkeys(process.stdout for process in self.processes)
        while waiting := [pipe for pipe, answer in answers.items() if answer is None]:
            left = max(0, self.deadline - time.monotonic()) if self.deadline else PATIENCE_SECONDS
            ready, _, _ = select.select(waiting, [], [], left)
            if not ready and self.deadline:
                raise TimeoutError
            if not ready:
                raise self._failure(f"no answer in {PATIENCE_SECONDS} s")
            for pipe in ready:
                try:
                    answers[pipe] = json.loads(pipe.readline())
                except ValueError:
                    raise self._failure("a rank has ended") from None
        return list(answers.values())

    def _failure(self, what):
        errors = re.findall(r"(?:\w*Error|peer_\w+): .*", self.log.read_text(errors="replace"))
        return RankError(f"{errors[0][:200] if errors else what} (see {self.log})")
