"""Starts processes on the mock, and reads what it has counted."""

import json
import os
import socket
import subprocess
import tempfile
import time
import unittest
from dataclasses import dataclass
from pathlib import Path

RUN = Path(__file__).resolve().parent.parent / "run"
TIMEOUT = 300


@dataclass
class Outcome:
    status: int  # Minus the signal, if one has ended it.
    errors: str  # Standard error.
    reports: list[dict]  # The mock's, of this rank.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class MockTest(unittest.TestCase):
    build: Path  # Set by the script's main.
    maxDiff = None

    def new_folder(self):
        folder = tempfile.TemporaryDirectory(prefix="tessera-mock-")
        self.addCleanup(folder.cleanup)
        return Path(folder.name)

    def start(self, command, variables, out, log):
        outer = ("MOCK_", "NCCL_", "CUDA_VISIBLE_DEVICES")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(outer)}
        # With a limit the device holds only zeros, and no stale bytes pass for a norm.
        environment |= {"MOCK_OUT": out, "MOCK_COPY_LIMIT": 1 << 30, "OMP_NUM_THREADS": 1}
        program = self.build / "bin" / command[0]
        with open(log, "w") as errors:
            process = subprocess.Popen(
                [RUN, self.build / "cuda_mock", program, *map(str, command[1:])],
                env={name: str(value) for name, value in (environment | variables).items()},
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    @staticmethod
    def reports_of(out, rank):
        files = sorted(out.glob(f"rank{rank}.*.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    def run_command(self, command, ranks, **variables):
        """For a command that starts its own ranks. Each outcome has its status and errors."""
        out = self.new_folder()
        status = self.start(command, variables, out, out / "log").wait(TIMEOUT)
        errors = (out / "log").read_text()
        return [Outcome(status, errors, self.reports_of(out, rank)) for rank in range(ranks)]

    def run_ranks(self, command, ranks, **variables):
        """One rank's end does not stop the others. A variable that is a list has a value each."""
        out = self.new_folder()
        shared = {"MOCK_DEVICES": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        shared |= {"WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"}
        processes = []
        for rank in range(ranks):
            own = {k: v[rank] if isinstance(v, list) else v for k, v in variables.items()}
            own |= {"RANK": rank, "LOCAL_RANK": rank}
            processes.append(self.start(command, shared | own, out, out / f"{rank}.log"))
        deadline = time.monotonic() + TIMEOUT
        statuses = [process.wait(deadline - time.monotonic()) for process in processes]
        return [
            Outcome(status, (out / f"{rank}.log").read_text(), self.reports_of(out, rank))
            for rank, status in enumerate(statuses)
        ]

    def assert_within_the_rules(self, outcome, gpu):
        """It has used that GPU alone, no call was refused, and NCCL has ended without waiting."""
        last = outcome.reports[-1]
        self.assertEqual(last["when"], "exit")
        self.assertEqual(last["contexts"], str(gpu))
        self.assertGreater(last["kernel"], 0)
        self.assertNotIn("invalid", last, outcome.errors)
        self.assertNotIn("nccl_destroy", last)
        self.assertEqual(last.get("nccl_abort"), last.get("nccl_init"))

    def assert_sound(self, outcomes, gpus=None, statuses=(0,), says=r""):
        """All ranks have ended well, have printed only `says`, and have exchanged alike."""
        links = {}
        for rank, outcome in enumerate(outcomes):
            self.assertIn(outcome.status, statuses, outcome.errors)
            self.assertRegex(outcome.errors, rf"\A(?:{says})\Z")
            self.assert_within_the_rules(outcome, gpus[rank] if gpus else rank)
            for name, value in outcome.reports[-1].items():
                if name.startswith("link."):
                    links.setdefault(name, []).append(value)
        self.assertEqual(bool(links), len(outcomes) > 1)
        for name, ends in links.items():
            self.assertEqual(
                ends, [ends[0]] * (len(outcomes) if name.endswith(".all") else 2), name
            )
