"""Runs the checks of a part in turn, so that none can lose the results of another."""

import contextlib
import os
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from results import (
    FAILED,
    PASSED,
    REHEARSED,
    SKIPPED,
    TIMED_OUT,
    UNFINISHED,
    Report,
    Result,
)

LOG_BYTES_EACH = 200_000


class BrokeError(Exception):
    """It did not run to its end."""


class WrongError(Exception):
    """It ran to its end, and a value is not as it should be."""


class SkipError(Exception):
    pass


class RefusedError(Exception):
    """No check can run here."""


@dataclass(frozen=True)
class Check:
    name: str
    title: str
    seconds: float
    run: object  # Takes the Visit and the Result. It returns, or raises one of the errors above.
    needs_kernels: bool = True  # Whether its values are wrong where kernels compute nothing.
    is_peer: bool = False  # A peer's failure is reported, and is not tessera's.


@dataclass
class Visit:
    bundle: Path
    output: Path
    report: Report
    rehearses: bool = False
    device: str = "cuda"
    computes: bool = True
    # Of the check that is running.
    deadline: float = 0
    scratch: Path | None = None
    # What checks leave for later ones.
    shared: dict = field(default_factory=dict)

    @property
    def seconds_left(self):
        return max(0, self.deadline - time.monotonic())

    @property
    def logs(self):
        """The files in this folder are added to the part's log."""
        return self.scratch / "logs"

    def save(self):
        self.report.write(self.output)


def outcome_of(check, visit, result):
    """Returns it with its reason."""
    try:
        check.run(visit, result)
        if miss := result.first_miss():
            raise WrongError(miss)
    except WrongError as error:
        if visit.computes or not check.needs_kernels:
            return FAILED, str(error)
        return REHEARSED, "its values were not judged"
    except SkipError as error:
        return SKIPPED, str(error)
    except TimeoutError:
        return TIMED_OUT, ""
    except BrokeError as error:
        return FAILED, str(error)
    except RefusedError:
        raise
    except Exception as error:
        (visit.logs / "driver").write_text(traceback.format_exc())
        return FAILED, repr(error)
    return REHEARSED if visit.rehearses else PASSED, ""


def keep_logs(check, visit):
    with (visit.output / f"{visit.report.part}.log").open("ab") as log:
        for path in sorted(visit.logs.iterdir()):
            log.write(f"\n==== {check.name}: {path.name}\n".encode())
            with path.open("rb") as file:
                log.write(file.read(LOG_BYTES_EACH))
                if (tail := path.stat().st_size - LOG_BYTES_EACH) > file.tell():
                    log.write(b"\n[...]\n")
                    file.seek(tail)
                log.write(file.read(LOG_BYTES_EACH))


@contextlib.contextmanager
def scratch_for(check, visit):
    """What a killed program leaves in its TMPDIR is removed."""
    with tempfile.TemporaryDirectory(prefix="tessera-check-", ignore_cleanup_errors=True) as folder:
        visit.scratch = Path(folder)
        visit.logs.mkdir()
        os.environ["TMPDIR"] = folder
        try:
            yield
        finally:
            keep_logs(check, visit)


def run_checks(checks, visit):
    """Returns whether all of tessera's are well.

    A check has its own seconds, and those that earlier ones left. All deadlines count from the
    start, so no delay adds to the part's time.
    """
    results = visit.report.results = [Result(check.name, check.title) for check in checks]
    (visit.output / f"{visit.report.part}.log").write_text("")
    visit.deadline = time.monotonic()
    well = True
    for check, result in zip(checks, results, strict=True):
        start = time.monotonic()
        visit.deadline += check.seconds
        result.outcome = UNFINISHED
        visit.save()
        with scratch_for(check, visit):
            result.outcome, reason = outcome_of(check, visit, result)
            result.reason, result.seconds = reason[:300], round(time.monotonic() - start, 1)
            visit.save()
        print(
            f"{result.outcome:10}{result.seconds:5.0f} s  {check.name}  {result.reason}", flush=True
        )
        fine = (REHEARSED, SKIPPED) if visit.rehearses else (PASSED,)
        well &= check.is_peer or result.outcome in fine
    return well
