"""DeepSpeed's compiled optimizers. Running this file builds them; ranks only load them.

Left to itself, DeepSpeed would probe the CPU and run ninja in every rank, behind a lock file that
an interrupted run leaves in place.
"""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

BUILDERS = {"cpu_adam": "CPUAdamBuilder", "fused_adam": "FusedAdamBuilder"}


def library(name, device):
    """Where the op is kept. It is built with -march=native, so the CPU is part of the path."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tessera"
    specs = map(importlib.util.find_spec, ("torch", "deepspeed"))
    homes = [os.path.realpath(spec.origin) for spec in specs]
    key = hashlib.sha256(repr((flags, homes, device)).encode()).hexdigest()[:12]
    return cache / f"deepspeed-ops-{key}" / f"{name}.so"


def are_built(device):
    return all(library(name, device).exists() for name in BUILDERS)


def builder(name):
    from deepspeed.accelerator import get_accelerator

    return get_accelerator().create_op_builder(BUILDERS[name])


def build_one(name, device):
    path = library(name, device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock, tempfile.TemporaryDirectory() as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            os.environ["TORCH_EXTENSIONS_DIR"] = scratch
            partial = shutil.copy(builder(name).load().__file__, path.with_suffix(".partial"))
            os.replace(partial, path)


def build(device):
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # For ninja.
    # Each has two sources, which take a core for a minute or two.
    with ProcessPoolExecutor(2 if len(os.sched_getaffinity(0)) >= 4 else 1) as pool:
        list(pool.map(build_one, BUILDERS, [device] * len(BUILDERS)))


def load(device):
    import deepspeed

    # This op serves inference alone. In training it would only add 64 MiB to each rank's memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for name in BUILDERS:
        spec = importlib.util.spec_from_file_location(name, library(name, device))
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        builder(name)._loaded_ops[name] = module


if __name__ == "__main__":
    build(sys.argv[1])
