"""Two network namespaces as nodes, with nothing but a cable between them. It takes root."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

# Neither is loopback, so a rank that has offered that cannot be reached.
ADDRESSES = ("192.168.0.1", "192.168.0.2")
RANKS_PER_NODE = 2
MIB = 1 << 20


def ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


class Nodes(contextlib.ExitStack):
    """Raises CalledProcessError where namespaces cannot be made."""

    def __init__(self):
        super().__init__()
        self.spaces = [f"tessera-{os.getpid()}-{n}" for n in range(2)]
        with contextlib.ExitStack() as made:
            for space in self.spaces:
                ip(f"netns add {space}")
                made.callback(ip, f"netns delete {space}")
            ip(f"-n {self.spaces[0]} link add cable type veth peer cable netns {self.spaces[1]}")
            for space, address in zip(self.spaces, ADDRESSES, strict=True):
                ip(f"-n {space} address add {address}/24 dev cable")
                ip(f"-n {space} link set cable up")
                ip(f"-n {space} link set lo up")
            self.push(made.pop_all())

    def limit_rate(self, megabits):
        for space in self.spaces:
            shaping = f"tbf rate {megabits}mbit burst 256kb latency 400ms"
            ip(f"netns exec {space} tc qdisc replace dev cable root {shaping}")

    def bytes_sent(self, device):
        """By the second node: over the "cable", or inside it over "lo"."""
        (link,) = json.loads(ip(f"-n {self.spaces[1]} -json -stats link show {device}"))
        return link["stats64"]["tx"]["bytes"]

    def ranks(self, program):
        """The command of each rank, two on each node."""
        commands = []
        for rank in range(2 * RANKS_PER_NODE):
            node, local = divmod(rank, RANKS_PER_NODE)
            variables = f"RANK={rank} LOCAL_RANK={local} WORLD_SIZE={2 * RANKS_PER_NODE}"
            variables += f" MASTER_ADDR={ADDRESSES[0]} MASTER_PORT=29500 GLOO_SOCKET_IFNAME=cable"
            enter = f"ip netns exec {self.spaces[node]} unshare --uts env {variables} sh -ec"
            commands.append([*enter.split(), f'hostname node{node}; exec "$@"', "sh", *program])
        return commands

    def bytes_of_a_step(self, run_steps):
        """Inside a node and between the two. A shorter run takes the start and the end off."""
        totals = []
        for steps in (2, 4):
            before = [self.bytes_sent(device) for device in ("lo", "cable")]
            run_steps(steps)
            totals.append(
                [self.bytes_sent(each) - b for each, b in zip(("lo", "cable"), before, strict=True)]
            )
        return [(long - short) / 2 for short, long in zip(*totals, strict=True)]


def predicted_bytes(tessera, config, parameters, *options):
    """What `tessera check` says of the same."""
    command = [tessera, "check", Path(config), "--params", str(parameters), *options]
    command += ["--ranks", str(2 * RANKS_PER_NODE), "--ranks-per-node", str(RANKS_PER_NODE)]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [float(mib) * MIB for mib in re.search(r"^CPUs +(\S+) +(\S+)$", table, re.M).groups()]
