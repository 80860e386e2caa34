"""Trains under real launchers, and compares the losses with those of one process.

Usage: launchers.py FOLDER_OF_PROGRAMS TORCHRUN [CASE...]. Exits with 77 if it skipped them all.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from nodes import ADDRESSES, Nodes, ip, predicted_bytes

PROGRAMS = Path(sys.argv[1]).resolve()
TORCHRUN = shutil.which(sys.argv[2])
STEPS = 6
PARAMETERS = 64 * 256 + 12 * 64 * 64  # At least: the embedding and one block.
CONFIG = {
    "train_batch_size": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "eps": 1e-6}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
LAUNCHER_VARIABLES = re.compile(
    r"SLURM|OMPI_|PMI_|MASTER_|GLOO_|TORCHELASTIC_|(LOCAL_)?(RANK|WORLD_)"
)
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLES.match(name)},
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


def train(output, *options, steps=STEPS, model="gpt:layers=1,width=64,heads=2"):
    words = f"train --config config.json --data text --model {model}"
    words += f" --seq-len 16 --steps {steps} --output {output}"
    return [str(PROGRAMS / "tessera"), *words.split(), *options]


def in_two_halves(between):
    """A script that trains half of the steps, runs `between`, and resumes."""
    first = shlex.join(train("run", "--save-every", "100", steps=STEPS // 2))
    second = shlex.join(train("run", "--resume"))
    return ["sh", "-ec", f"if [ ! -e failed ]; then {first}; {between}; fi; exec {second}"]


# The other rank waits to be stopped. On a node of its own, torchrun counts no restart for it.
FAIL_ON_RANK_0 = '[ "$RANK" = 0 ] || exec sleep 600; touch failed; exit 1'


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        (self.folder / "config.json").write_text(json.dumps(CONFIG))
        (self.folder / "text").write_text(" ".join(str(n * n) for n in range(2000)))

    def run_together(self, *commands):
        """Returns what each has printed."""
        logs = [self.folder / f"log{n}" for n in range(len(commands))]
        processes = []
        try:
            for command, log in zip(commands, logs, strict=True):
                with log.open("w") as out:
                    streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": out}
                    processes.append(
                        subprocess.Popen(command, cwd=self.folder, env=ENVIRONMENT, **streams)
                    )
            for process in processes:
                self.assertEqual(process.wait(timeout=240), 0)
        except BaseException:
            for process in processes:
                stop(process)
            print(*(log.read_text() for log in logs), sep="\n", file=sys.stderr)
            raise
        return [log.read_text() for log in logs]

    def losses(self, output):
        lines = (self.folder / output / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    def expect_close(self, losses, expected, count):
        self.assertEqual((len(losses), len(expected)), (count, count))
        gap = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
        self.assertLess(gap, 1e-5, f"{losses} against {expected}")
        print(f"the losses are within {gap:.1e} of one process's")

    def expect_losses_of_one_process(self, *outputs):
        self.run_together(train("alone"))
        for output in outputs:
            self.expect_close(self.losses(output), self.losses("alone"), STEPS)

    def expect_two_shards(self, output):
        """Ranks that each trained alone would give the same losses."""
        self.assertTrue(list((self.folder / output).glob("checkpoints/*/rank1.*")))


def stop(process):
    process.terminate()  # On which a launcher stops its ranks.
    try:
        process.wait(timeout=40)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@unittest.skipUnless(shutil.which("ip") and shutil.which("unshare"), "needs ip and unshare")
class Network(Case):
    def setUp(self):
        super().setUp()
        try:
            self.nodes = Nodes()
            self.addCleanup(self.nodes.close)
            ip(f"netns exec {self.nodes.spaces[0]} unshare --uts --pid --fork --mount-proc true")
        except subprocess.CalledProcessError as error:
            self.skipTest(f"cannot make namespaces, which takes root: {error.stderr.strip()}")

    def torchrun_on(self, node, names, options, program, isolation=""):
        # As Debian does, a machine resolves its own name to loopback.
        hosts = f"127.0.0.1 localhost\n127.0.1.1 {names[node]}\n"
        if names[0] != names[1]:
            hosts += f"{ADDRESSES[1 - node]} {names[1 - node]}\n"
        (self.folder / f"hosts{node}").write_text(hosts)
        enter = f"ip netns exec {self.nodes.spaces[node]} unshare --uts --mount {isolation}"
        script = f'hostname {names[node]}; mount --bind hosts{node} /etc/hosts; exec "$@"'
        options = f"--nnodes 2 --no-python {options}"
        return [*enter.split(), "sh", "-ec", script, "sh", TORCHRUN, *options.split(), *program]

    def expect_weights_on_the_cable(self):
        # In each step, a rank sends its half of the weights and the other's of the gradients.
        self.assertGreater(self.nodes.bytes_sent("cable"), STEPS * PARAMETERS * 4)


class Traffic(Network):
    def test_is_what_check_predicts(self):
        model, parameters = "gpt:layers=4,width=128,heads=2", 128 * (256 + 16 + 2) + 4 * 198_272
        shared = ["train_batch_size=8", "zero_optimization.stage3_max_reuse_distance=0"]
        # The tied embedding's unit is gathered twice in each pass, so it must be a small share.
        shared.append("zero_optimization.allgather_bucket_size=40000")
        for setting in ("tessera.shard_size=node", "zero_optimization.zero_hpz_partition_size=2"):
            options = [f"--set={each}" for each in (*shared, setting)]

            def run_steps(steps, options=options):
                program = train(
                    tempfile.mkdtemp(dir=self.folder), *options, steps=steps, model=model
                )
                self.run_together(*self.nodes.ranks(program))

            counted = self.nodes.bytes_of_a_step(run_steps)
            config = self.folder / "config.json"
            predicted = predicted_bytes(PROGRAMS / "tessera", config, parameters, *options)
            for own, expected in zip(counted, predicted, strict=True):
                self.assertAlmostEqual(
                    own / expected, 1, delta=0.1, msg=(setting, counted, predicted)
                )


@unittest.skipUnless(TORCHRUN, "found no torchrun")
class TwoHosts(Network):
    def test_train_over_tcp_though_rank_0_finds_its_own_name_on_loopback(self):
        names = ("node0", "node1")
        options = "--master-addr node0 --master-port 29500 --node-rank"
        self.run_together(
            *(self.torchrun_on(n, names, f"{options} {n}", train("run")) for n in range(2))
        )
        self.expect_weights_on_the_cable()
        self.expect_losses_of_one_process("run")


@unittest.skipUnless(TORCHRUN, "found no torchrun")
class TwoContainers(Network):
    def test_with_one_host_name_train_over_tcp_and_survive_a_restart_of_one(self):
        def container(n):
            options = f"--rdzv-backend c10d --rdzv-endpoint {ADDRESSES[0]}:29400 --rdzv-id job"
            options += f" --rdzv-conf is_host={1 - n} --local-addr {ADDRESSES[n]}"
            options += " --max-restarts 1"
            program = in_two_halves(FAIL_ON_RANK_0)
            isolation = "--pid --kill-child --mount-proc"
            return self.torchrun_on(n, ("box", "box"), options, program, isolation)

        self.run_together(container(0), container(1))
        self.assertTrue((self.folder / "failed").exists())
        self.expect_weights_on_the_cable()
        self.expect_losses_of_one_process("run")


@unittest.skipUnless(TORCHRUN, "found no torchrun")
class Torchrun(Case):
    def test_restarts_the_ranks_and_they_resume(self):
        options = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
        options += " --nproc-per-node 2 --max-restarts 1 --no-python"
        self.run_together([TORCHRUN, *options.split(), *in_two_halves(FAIL_ON_RANK_0)])
        self.assertTrue((self.folder / "failed").exists())
        self.expect_two_shards("run")
        self.expect_losses_of_one_process("run")


def has_open_mpi():
    if not shutil.which("mpirun"):
        return False
    about = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    return "Open MPI" in about or "OpenRTE" in about


def mpirun(ranks, *words):
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(ranks), *words]


@unittest.skipUnless(has_open_mpi(), "found no mpirun of Open MPI")
class Mpirun(Case):
    def test_two_jobs_share_a_machine(self):
        self.run_together(*(mpirun(2, *train(name, "--save-every", "100")) for name in "ab"))
        self.expect_two_shards("a")
        self.expect_two_shards("b")
        self.expect_losses_of_one_process("a", "b")

    def test_the_ranks_flag_joins_as_many_tasks_and_otherwise_makes_a_sweep(self):
        sweep = [train(name, "--ranks", "1") for name in "ab"]
        (log,) = self.run_together(mpirun(1, *sweep[0], ":", "-n", "1", *sweep[1]))
        self.assertEqual(log.count("makes this a run of its own"), 2)
        self.run_together(mpirun(2, *train("run", "--ranks", "2")))
        self.expect_losses_of_one_process("a", "b", "run")

    def test_a_script_runs_one_program_after_another(self):
        self.run_together(mpirun(2, *in_two_halves("true")))
        self.expect_two_shards("run")
        self.expect_losses_of_one_process("run")


@unittest.skipUnless(has_open_mpi(), "found no mpirun of Open MPI")
@unittest.skipUnless((PROGRAMS / "example_mpi_subset").exists(), "the build found no MPI")
class MpiApplication(Case):
    def example(self, ranks):
        return mpirun(ranks, "-x", "MASTER_ADDR=127.0.0.1", str(PROGRAMS / "example_mpi_subset"))

    def test_trains_on_two_of_three_ranks_as_on_one(self):
        logs = [self.run_together(self.example(ranks))[0] for ranks in (3, 2)]
        two, one = ([float(loss) for loss in re.findall(r"loss (\S+)", log)] for log in logs)
        self.expect_close(two, one, 20)
        self.assertLess(two[-1], two[0] / 2)


if __name__ == "__main__":
    # As an ordinary error, after which the namespaces are still removed.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit("interrupted"))
    arguments = [sys.argv[0], *sys.argv[3:]]
    result = unittest.main(argv=arguments, verbosity=2, failfast=True, exit=False).result
    if not result.wasSuccessful():
        sys.exit(1)
    sys.exit(77 if len(result.skipped) >= result.testsRun else 0)
