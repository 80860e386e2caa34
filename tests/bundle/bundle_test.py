"""The bundle's driver, on stand-in programs that pass, fail, hang and die."""

import contextlib
import io
import json
import math
import os
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

import ranks
from main import choose
from parts import PART_SECONDS, PARTS
from programs import tests
from results import Report
from training import Training
from visit import Check, RefusedError, Visit, run_checks

RAN = "echo '[==========] 1 test from 1 test suite ran.'"
FIGURE = r"printf 'figure\tstage 2\tGap\t%s\t<=\t0.01\n'"
SCRIPTS = {
    "passes": f"{FIGURE} 0.002; {RAN}",
    "differs": f"{FIGURE} 0.5; {RAN}; exit 1",
    "hides_nan": f"{FIGURE} nan; {RAN}",
    "throws": f"echo 'C++ exception with description \"CUDA | out of memory\"'; {RAN}; exit 1",
    "hangs": f'{FIGURE} 0.003; touch "$TMPDIR/left"; sleep 600',
    "is_killed": "kill -KILL $$",
    "skips": f"printf 'a.cpp:1: Skipped\\nno GPU\\n[  SKIPPED ] 1 test\\n'; {RAN}",
    "has_no_test": "echo '[==========] 0 tests from 0 test suites ran.'",
    "stops_early": "exit 0",
    "fails_on_rank_1": f"{RAN}; exit $RANK",
}
# Serves as peer_tessera does. Its steps take 1 s, or 2 s with an engine.
CONTESTANT = """#!/usr/bin/env python3
import json, os, sys, time
floor = "--floor" in sys.argv
losses, norm = ([10, 8], 5) if floor else json.loads(os.environ["TRAINS"])
print("[]", flush=True), input(), print("[]", flush=True)
for number, _ in enumerate(sys.stdin):
    loss = losses[min(number, len(losses) - 1)]
    if loss == "hangs":
        time.sleep(600)
    step = {"marks": [0, 0.25, 1, 1 if floor else 2], "faults": 0, "device_peak": 1 << 30}
    print(json.dumps([step | {"loss": loss, "norm": norm}]), flush=True)
"""


class Driver(unittest.TestCase):
    def setUp(self):
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        (self.folder / "bin").mkdir()
        programs = {name: f"#!/bin/sh\n{text}\n" for name, text in SCRIPTS.items()}
        for name, text in (programs | {"peer_tessera": CONTESTANT}).items():
            (self.folder / "bin" / name).write_text(text)
            (self.folder / "bin" / name).chmod(0o755)

    def check(self, name, seconds=30, count=1, **options):
        return Check(name, name, seconds, tests(name, "*", count), **options)

    def visit(self, checks, rehearsal="", **options):
        """Returns whether all was well, and the checks in the JSON file by name."""
        visit = Visit(self.folder, self.folder, Report("part", [], rehearsal), bool(rehearsal))
        vars(visit).update(options)
        well = run_checks(checks, visit)
        return well, self.written()

    def written(self):
        record = json.loads((self.folder / "part.json").read_text(), parse_constant=self.fail)
        return {check["name"]: check for check in record["checks"]}

    def table(self):
        return (self.folder / "part.md").read_text(encoding="utf-8")

    def test_the_limits_of_a_part_add_up_to_less_than_nine_minutes(self):
        self.assertLess(PART_SECONDS + ranks.END_SECONDS, 9 * 60)
        for part, checks in PARTS.items():
            self.assertEqual(sum(check.seconds for check in checks), PART_SECONDS)
            # So that the wait for a killed check leaves the next one some time.
            self.assertGreater(min(check.seconds for check in checks), ranks.END_SECONDS)
            chosen = choose(part, "kernels")
            self.assertEqual([check.name for check in chosen], ["machine", "kernels"])
            self.assertAlmostEqual(sum(check.seconds for check in chosen), PART_SECONDS)
            self.assertRaisesRegex(RefusedError, "no check 'gone'", choose, part, "kernels,gone")

    def test_only_a_check_that_ran_and_held_passes(self):
        for name in SCRIPTS.keys() - {"hangs"}:
            with self.subTest(name):
                well, found = self.visit([self.check(name, count=2)])
                expected = {"passes": "passed", "skips": "skipped"}.get(name, "FAILED")
                self.assertEqual((well, found[name]["outcome"]), (name == "passes", expected))

    def test_no_check_loses_the_others_or_its_own_figures(self):
        names = ["hangs", "is_killed", "throws", "absent", "passes"]
        checks = [self.check(name, seconds=2 if name == "hangs" else 30) for name in names]
        _, found = self.visit(checks)
        outcomes = [found[name]["outcome"] for name in names]
        self.assertEqual(outcomes, ["TIMED OUT", "FAILED", "FAILED", "FAILED", "passed"])
        self.assertIn("| hangs | stage 2 | 0.003 (≤ 0.01) |", self.table())
        self.assertIn(r"CUDA \| out of memory", self.table())
        self.assertIn("out of memory", (self.folder / "part.log").read_text())

    def test_results_are_written_as_they_come_and_unused_time_goes_to_later_checks(self):
        def look(visit, _result):
            seen.extend(check["outcome"] for check in self.written().values())
            seen.append(visit.deadline - time.monotonic() > 900)

        seen = []
        self.visit([self.check("passes", 1000), Check("look", "", 1, look), self.check("skips")])
        self.assertEqual(seen, ["passed", "UNFINISHED", "NOT RUN", True])

    def test_a_peer_that_fails_is_reported_and_is_no_failure_of_tessera(self):
        well, found = self.visit([self.check("throws", is_peer=True)])
        self.assertEqual((well, found["throws"]["outcome"]), (True, "FAILED"))

    def test_a_rehearsal_neither_passes_nor_measures(self):
        checks = [self.check("passes"), self.check("differs")]
        well, found = self.visit(checks, "On a mock.", computes=False)
        self.assertEqual(
            [well, *(c["outcome"] for c in found.values())], [True, *["rehearsed"] * 2]
        )
        self.assertNotIn("figures", found["passes"])
        self.assertIn("REHEARSAL", self.table())
        self.assertNotRegex(self.table(), r"passed|0\.002")

    def test_a_rehearsal_fails_on_what_it_can_judge(self):
        for check, computes in [
            (self.check("throws"), False),
            (self.check("is_killed"), False),
            (self.check("differs", needs_kernels=False), False),
            (self.check("differs"), True),
        ]:
            self.assertFalse(self.visit([check], "Small.", computes=computes)[0], check.name)

    def train(self, losses, norm=5, names=("floor", "tessera-2"), seconds=30):
        os.environ["TRAINS"] = json.dumps([losses, norm])
        checks = [Check(name, name, seconds, Training("7B", name)) for name in names]
        return self.visit(checks)[1]["tessera-2"]

    def test_a_run_is_timed_beside_the_bare_one(self):
        self.assertEqual(self.train([10, 8.1, 6])["outcome"], "passed")
        row = "| tessera-2 | 32k tokens | 2,000 | 1 | 16,384 | 250 | 750 | 1,000 | 1 | "
        self.assertIn(row, self.table())
        self.assertRegex(self.table(), r"\| tessera-2 \| 8k tokens .*\| 2 \|\n")

    def test_a_run_that_ends_well_and_trains_wrongly_fails(self):
        for reason, found in [
            ("first loss", self.train([10.1, 8.1, 6])),
            ("first update", self.train([10, 10, 6])),
            ("first gradient norm", self.train([10, 8, 6], norm=10)),
            ("not finite", self.train([10, 8, 6, 6, None])),
            ("not finite", self.train([10, 8, 6, 6, math.inf])),
            ("Lowest later loss", self.train([10, 8, 11])),
            ("no bare run", self.train([10, 8, 6], names=["tessera-2"])),
        ]:
            self.assertEqual(found["outcome"], "FAILED", reason)
            self.assertIn(reason, found["reason"])

    def test_a_run_that_hangs_at_32k_tokens_keeps_its_time_at_8k(self):
        found = self.train([10, 8, 6, 6, 6, "hangs"], names=["tessera-2"], seconds=3)
        self.assertEqual(found["outcome"], "TIMED OUT")
        self.assertIn("| tessera-2 | 8k tokens | 2,000 |", self.table())


if __name__ == "__main__":
    unittest.main()
