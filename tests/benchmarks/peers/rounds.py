"""Runs the contestants of a job in alternating rounds."""

import contextlib
import sys

from figures import Run, combine_ranks
from ranks import RankError, Ranks
from roster import plan_groups

# DDP rebuilds its buckets, and stage 3 learns its order, in the second step.
WARM_UP_STEPS = 2


def say(text):
    print(f"peers: {text}", file=sys.stderr, flush=True)


def run_group(job, contestants, options, left_out):
    """Returns the runs by name. Adds those who fail to `left_out`, with the reason."""
    runs = {each.name: Run() for each in contestants}
    ranks = {each.name: Ranks(job, each, options) for each in contestants}

    def start(name):
        ranks[name].start()
        runs[name].untimed(map(combine_ranks, ranks[name].take_steps(WARM_UP_STEPS)))

    def take_turn(name):
        steps = [combine_ranks(step) for step in ranks[name].take_steps(job.lead_in + job.steps)]
        runs[name].untimed(steps[: job.lead_in])
        runs[name].timed(steps[job.lead_in :])
        runs[name].memory = ranks[name].memory()

    def for_each(action, names):
        for name in names:
            try:
                action(name)
            except (RankError, OSError) as error:
                say(f"leaving out {name}: {error}")
                left_out[name] = str(error)
                ranks[name].close()
                del runs[name]

    with contextlib.ExitStack() as stack:
        for each in ranks.values():
            stack.callback(each.close)
        for_each(start, list(runs))
        for number in range(job.rounds):
            # Back and forth, so that a drift in the machine's speed favours nobody.
            for_each(take_turn, list(runs)[:: -1 if number % 2 else 1])
    return runs


def run_job(job, contestants, bundles, options, left_out):
    """Returns the runs of each group. A contestant is in several if its pairs do not fit in one."""
    planned, too_large = plan_groups(bundles, job.memory_of, options.memory)
    for pair in too_large:
        say(f"{job.name}: too little memory for {' beside '.join(each.name for each in pair)}")
    groups = []
    for number, members in enumerate(planned, 1):
        group = [each for each in contestants if each in members and each.name not in left_out]
        say(f"{job.name}, group {number} of {len(planned)}: {' '.join(e.name for e in group)}")
        groups.append(run_group(job, group, options, left_out))
    return groups
