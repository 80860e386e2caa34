"""The checks that are programs which run to their end by themselves."""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import machine
import ranks
from results import figures_in
from roster import Job
from visit import BrokeError, RefusedError, SkipError, WrongError

_PROBE = """
import json, torch
found = {"torch": torch.__version__, "GPUs": torch.cuda.device_count()}
if found["GPUs"]:
    card = torch.cuda.get_device_properties(0)
    found |= {"GPU": card.name, "its GiB": round(card.total_memory / 2**30)}
    found["computes"] = (torch.tensor([2.0, 3.0]).cuda() * 7).tolist() == [14, 21]
print("found", json.dumps(found))
"""
# How GoogleTest tells of an exception.
_THROWN = re.compile(r"(?:exception with description|it throws) .*")


def run_program(visit, result, command, count=1):
    """Runs `count` ranks until the deadline. Returns the exit status and output of the worst."""
    job = Job("check", device=visit.device, ranks=count, threads=max(1, machine.cores() // count))
    variables = {"NCCL_DEBUG": "WARN"} | ranks.environment(job, "default")
    variables["TESSERA_TEST_FOLDER"] = str(visit.scratch)
    path = visit.logs / Path(command[0]).name
    try:
        with path.open("a") as log, contextlib.ExitStack() as cleanup:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            started = ranks.start_ranks(command, count, variables, cleanup, **streams)
            statuses = [process.wait(visit.seconds_left) for process in started]
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    finally:
        output = path.read_text(errors="replace")
        result.figures = figures_in(output)
    if min(statuses) < 0:
        raise BrokeError(f"it was ended by a signal: {signal.strsignal(-min(statuses))}")
    return max(statuses), output


def broke(status, output):
    last_line = output.strip().rpartition("\n")[2]
    return BrokeError(f"exit status {status}: {last_line}")


def wrong(result):
    return WrongError(result.first_miss() or "an expectation failed; see the log")


def tests(program, pattern, count=1):
    """The tests of a GoogleTest program that fit `pattern`. There must be some, and all must run."""

    def run(visit, result):
        command = [visit.bundle / "bin" / program, f"--gtest_filter={pattern}", "--gtest_color=no"]
        status, output = run_program(visit, result, command, count)
        ran = re.search(r"(\d+) tests? from \d+ test suites? ran", output)
        if thrown := _THROWN.search(output):
            raise BrokeError(thrown[0])
        if not ran or status > 1:
            raise broke(status, output)
        if status:
            raise wrong(result)
        if ran[1] == "0":
            raise BrokeError(f"{program} has no test {pattern}")
        if "[  SKIPPED ]" in output:
            why = re.search(r": Skipped\n(.*)", output)
            raise SkipError(why[1] if why else "")

    return run


def time_kernels(visit, result):
    status, output = run_program(visit, result, [visit.bundle / "bin" / "bench_gpu_kernels"])
    if status == 1:
        raise wrong(result)
    if status or not result.figures:
        raise broke(status, output)


def find_libraries(bundle):
    """Lets the bundle's programs load the PyTorch of this Python."""
    torch = importlib.util.find_spec("torch")
    if not torch or not torch.origin:
        raise RefusedError(f"{sys.executable} has no PyTorch; put a python3 with it first on PATH")
    home = Path(torch.origin).parent
    folders = [home / "lib", *sorted(home.parent.glob("nvidia/*/lib")), bundle / "lib"]
    folders += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    os.environ["LD_LIBRARY_PATH"] = ":".join(map(str, folders))


def look_at_the_machine(visit, result):
    """It also reads PyTorch's libraries from a cold disk, so that no other check pays for that."""
    about = visit.report.machine
    about |= {key: machine.description()[key] for key in ("cpu", "cores", "deepspeed")}
    about["free GiB"] = machine.available_bytes() >> 30
    about["commit"] = (visit.bundle / "commit").read_text().strip()
    status, output = run_program(visit, result, [visit.bundle / "bin" / "count_gpus"])
    if status == 127 or "not found" in output:
        raise RefusedError(
            "the bundle does not load; it needs the PyTorch that it was built with, and a glibc "
            f"and libstdc++ that are no older: {output.strip()}"
        )
    status, output = run_program(visit, result, [sys.executable, "-c", _PROBE])
    if status:
        raise broke(status, output)
    about |= json.loads(re.search(r"^found (.*)", output, re.M)[1])
    visit.computes = about.pop("computes", True)
    if not visit.rehearses and not (about["GPUs"] and visit.computes):
        raise RefusedError("there is no GPU that computes; to try the script, add --rehearse")
    if not about["GPUs"]:
        visit.device = "cpu"
        os.environ["TESSERA_REHEARSAL"] = "simulated"
        visit.report.rehearsal = "This ran at a small size, and without a GPU."
    elif not visit.computes:
        visit.report.rehearsal = "This ran at a small size, on a mock whose kernels do nothing."
