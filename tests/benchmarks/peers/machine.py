"""What this machine has."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

_GPU_PROBE = """
import json, torch
print(json.dumps([[torch.cuda.get_device_name(i), torch.cuda.mem_get_info(i)[0]]
                  for i in range(torch.cuda.device_count())]))
"""


def gpus():
    """The name and the free bytes of each."""
    if not any(Path(driver).exists() for driver in ("/dev/nvidiactl", "/dev/dxg")):
        return []  # Spares the import of torch.
    probe = subprocess.run([sys.executable, "-c", _GPU_PROBE], stdout=subprocess.PIPE, check=False)
    return json.loads(probe.stdout) if probe.returncode == 0 else []


def cores():
    return len(os.sched_getaffinity(0))


def available_bytes():
    found = 1024 * int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1])
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(found, int(text)) if text.isdigit() else found


def version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def description():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": cores(),
        "load": round(os.getloadavg()[0], 2),
        "torch": version("torch"),
        "deepspeed": version("deepspeed"),
    }
