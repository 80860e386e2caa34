"""The benchmark's statistics, targets and grouping, on made-up measurements."""

import math
import unittest
from dataclasses import replace

from figures import Results, Run, Spread, combine_ranks, disagreeing
from roster import CONTESTANTS, JOBS, TRAINERS, comparisons, plan_groups
from targets import rows_of


def run(*seconds, memory=100, losses=(), norm=1.0):
    """One step in each round."""
    result = Run(memory={"peak": memory, "over_idle": memory})
    for total, loss in zip(seconds, losses or [5.0] * len(seconds), strict=True):
        result.timed([{"total": total, "update": total / 4, "loss": loss, "norm": norm}])
    return result


def verdicts(subject, **groups):
    """Of the last job, by what each row compares."""
    results = {name: Results(JOBS[name], [group]) for name, group in groups.items()}
    rows = rows_of(list(groups)[-1], results)
    return {row.what: row.verdict for row in rows if row.subject == subject}


class Statistics(unittest.TestCase):
    def test_waiting_for_a_slow_rank_is_not_charged_to_the_next_phase(self):
        rank = {"faults": 3, "device_peak": 0, "loss": 2.0, "norm": 1.0}
        step = combine_ranks(
            [rank | {"marks": [0, 1, 2, 6]}, rank | {"marks": [0, 2, 5, 6], "loss": 4.0}]
        )
        figures = [step[name] for name in ("total", "forward", "backward", "update", "loss")]
        self.assertEqual(figures, [6, 2, 3, 1, 3])

    def test_a_ratio_pairs_rounds_and_leaves_out_untimed_steps(self):
        own = run(1, 10, 2)
        own.untimed([{"total": 99}])
        results = Results(JOBS["reference"], [{"own": own, "peer": run(2, 30, 8)}])
        self.assertEqual(results.ratio("peer", "own"), Spread(3, 2.5, 3.5))

    def test_runs_of_different_groups_are_never_paired(self):
        groups = [{"own": run(1), "a": run(2)}, {"own": run(10), "b": run(30)}]
        results = Results(JOBS["reference"], groups)
        self.assertEqual(results.ratio("b", "own").median, 3)
        self.assertIsNone(results.ratio("a", "b"))

    def test_a_wrong_loss_or_norm_is_noticed(self):
        group = {
            "floor": run(1, 1, losses=(5, 5), norm=None),
            "tessera-0": run(1, 1, losses=(5, 4)),
            "deepspeed-0": run(1, 1, losses=(5, 4.00001), norm=None),
            "ddp": run(1, 1, losses=(5, 4.01)),
            "tessera-1": run(1, 1, losses=(5, math.nan)),
            "deepspeed-1": run(1, 1, losses=(5, 4), norm=2.0),
        }
        wrong = disagreeing(Results(JOBS["reference"], [group]))
        self.assertEqual(wrong, ["ddp", "tessera-1", "deepspeed-1"])


class Targets(unittest.TestCase):
    def test_the_fastest_peer_decides(self):
        group = {"tessera-1": run(1), "deepspeed-1": run(3), "zero-redundancy": run(1.3)}
        found = verdicts("Speed over the best peer", reference=group)
        self.assertEqual(found["zero-redundancy / tessera-1"], "MISSED")
        found = verdicts("Speed over DeepSpeed", reference=group)
        self.assertEqual(found["deepspeed-1 / tessera-1"], "met")
        self.assertEqual(found["deepspeed-2 / tessera-2"], "not run")

    def test_each_stage_has_its_limit_over_the_floor(self):
        group = {"floor": run(1), "tessera-2": run(1.4), "tessera-3": run(1.4)}
        found = verdicts("Time over the floor", reference=group)
        self.assertEqual([found[f"tessera-{n} / floor"] for n in (2, 3)], ["MISSED", "met"])
        self.assertEqual(set(verdicts("Time over the floor", bf16=group).values()), {""})

    def test_memory_must_be_below_the_leanest_peer(self):
        group = {"tessera-2": run(1), "deepspeed-2": run(1, memory=200), "fsdp2": run(1)}
        self.assertEqual(verdicts("Peak memory", reference=group)["tessera-2 / fsdp2"], "MISSED")

    def test_growth_is_judged_against_the_job(self):
        small = {"floor": run(1), "tessera-1": run(2), "tessera-2": run(2)}
        large = {"floor": run(10), "tessera-1": run(20, memory=2000), "tessera-2": run(30)}
        for subject, expected in [
            ("Growth of time over the floor", ["met", "MISSED"]),
            ("Growth of memory per parameter", ["MISSED", "met"]),
        ]:
            found = verdicts(subject, reference=small, large=large)
            self.assertEqual([found[f"tessera-{n}, large / reference"] for n in (1, 2)], expected)


class Groups(unittest.TestCase):
    def test_every_pair_shares_a_group_that_fits(self):
        bundles = comparisons(TRAINERS)
        for budget in (2, 3, 7, len(TRAINERS)):
            groups, too_large = plan_groups(bundles, lambda _: 1, budget)
            self.assertEqual(too_large, [])
            self.assertEqual(set().union(*groups), set(TRAINERS))
            self.assertLessEqual(max(map(len, groups)), budget)
            for pair in (pair for bundle in bundles for pair in bundle):
                self.assertTrue(any(group.issuperset(pair) for group in groups), pair)
        self.assertEqual(len(groups), 1)

    def test_a_pair_that_cannot_fit_is_reported(self):
        pair = [CONTESTANTS["tessera-0"], CONTESTANTS["ddp"]]
        job = replace(JOBS["large"], layers=1000)
        self.assertEqual(plan_groups(comparisons(pair), job.memory_of, 1 << 34), ([], [set(pair)]))


if __name__ == "__main__":
    unittest.main()
