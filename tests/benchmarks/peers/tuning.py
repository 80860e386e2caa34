"""The peers' settings, and the search for their best ones."""

import json
from dataclasses import replace
from pathlib import Path

from figures import Results, disagreeing
from report import print_table
from rounds import run_job, say

SAVED = Path(__file__).with_name("settings.json")
# A setting replaces the present one only if it is this much faster, which is more than noise.
GAIN = 1.03


def choices(contestant, device):
    """The values to try for each setting. The first holds until tuning finds a better one."""
    if contestant.kind in ("ddp", "zero-redundancy"):
        found = {"bucket_mib": [25, 5, 100], "set_to_none": [True, False]}
        if contestant.kind == "zero-redundancy":
            found["parameters_as_bucket_view"] = [True, False]
        return found
    if contestant.kind != "deepspeed":
        return {}
    # All but "optimizer" and "gather" are keys of "zero_optimization", which stage 0 ignores.
    found = {} if contestant.offloads else {"optimizer": ["deepspeed", "torch"]}
    if contestant.stage > 0:
        sizes = [5_000_000, 1_000_000, 25_000_000]
        found["reduce_bucket_size"] = [10 * size for size in sizes] if device == "cuda" else sizes
        if device == "cuda":  # The CPU has no streams to overlap.
            found["overlap_comm"] = [True, False]
    if contestant.stage in (1, 2):
        found["reduce_scatter"] = [False, True] if device == "cpu" else [True, False]
        found["contiguous_gradients"] = [True, False]
    if contestant.stage == 3:
        found["stage3_prefetch_bucket_size"] = [50_000_000, 5_000_000]
        found["stage3_param_persistence_threshold"] = [100_000, 300_000]
        found["gather"] = ["blocks", "layers"]
    return found


def saved():
    return json.loads(SAVED.read_text()) if SAVED.exists() else {}


def with_settings(contestant, device):
    first = {key: values[0] for key, values in choices(contestant, device).items()}
    return replace(contestant, settings=first | saved().get(device, {}).get(contestant.name, {}))


def tune(job, peer, options):
    """Runs the peer beside variants that differ in one setting each, and saves what was faster."""
    changes = {
        f"{peer.name},{key}={value}": (key, value)
        for key, values in choices(peer, job.device).items()
        for value in values
        if value != peer.settings[key]
    }
    if not changes:
        return
    variants = [
        replace(peer, name=name, settings=peer.settings | {key: value})
        for name, (key, value) in changes.items()
    ]
    pairs = [(peer, variant) for variant in variants]
    job = replace(job, contestants=(peer.name, *changes))
    results = Results(job, run_job(job, [peer, *variants], [pairs], options, {}))
    wrong = disagreeing(results)
    for name in wrong:
        say(f"leaving out {name}: it trains differently")
    gains = {name: results.ratio(peer.name, name) for name in changes if name not in wrong}
    gains = {name: gain for name, gain in gains.items() if gain}
    if not gains:
        return
    best = dict(peer.settings)
    for name in sorted(gains, key=lambda name: gains[name].median):
        if gains[name].median > GAIN and gains[name].low > 1:
            best.update([changes[name]])
    print_table([["", "speed over the present settings"], *([n, str(g)] for n, g in gains.items())])
    print(f"{peer.name} now uses {json.dumps(best)}\n", flush=True)
    everything = saved()
    everything.setdefault(job.device, {})[peer.name] = best
    SAVED.write_text(json.dumps(everything, indent=2, sort_keys=True) + "\n")
