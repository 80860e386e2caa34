"""The GPU path on the mock: mock_test.py BUILD [arguments of unittest].

TESSERA_UPDATE_COUNTS=1 writes counts.txt instead of comparing with it, and TESSERA_EXITS=N repeats
each run of `Exits` N times.
"""

import json
import math
import os
import signal
import struct
import sys
import unittest
import uuid
from collections import Counter
from itertools import accumulate, pairwise
from pathlib import Path

from support import MockTest

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[2] / "integrations/examples"
COUNTS = HERE / "counts.txt"
# What a run prints to standard error on the CPU too: notices, and who owns the optimizer.
USUAL = r"(tessera: (notice|optimizer).*\n)*"


def train(folder, *flags, model="gpt:layers=1,width=64,heads=2"):
    (folder / "text").write_text("a line of text to learn from\n" * 100)
    return [
        *("tessera", "train", "--config", EXAMPLES / "zero2_offload.json"),
        *("--data", folder / "text", "--output", folder / "run", "--seq-len", 16),
        *("--model", model),
        *("--set", "scheduler.params.warmup_num_steps=2", *flags),
    ]


def write_zero_model(folder, config, sizes):
    header, end = {}, 0
    for name, shape in sizes.items():
        begin, end = end, end + 4 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(end))
    (folder / "config.json").write_text(json.dumps(config))


def costs_of(outcomes):
    """By phase, what it has added to the counts that matter, summed over the ranks."""
    watched = ("sync.", "h2d.", "d2h.", "d2d", "event.", "nccl_launch", "nccl.", "pin")
    costs = {}
    for outcome in outcomes:
        for before, after in pairwise(outcome.reports):
            if before["when"] != "before":
                continue
            cost = costs.setdefault(after["when"], Counter())
            for name in after:
                if name.startswith(watched) and not name.startswith("pinned."):
                    cost[name] += after[name] - before.get(name, 0)
    return {phase: +cost for phase, cost in costs.items()}


def collectives_in(cost):
    return {name.split(".")[1] for name in cost if name.startswith("nccl.")}


def waits_in(cost):
    return sum(count for name, count in cost.items() if name.startswith("sync."))


def cost_of_fourth_step(outcome):
    """Of five, with MOCK_MARK="SumSquares"."""
    marks = [report for report in outcome.reports if report["when"] == "mark"]
    marks = marks[:: len(marks) // 5]
    return +Counter({k: v - marks[3].get(k, 0) for k, v in marks[4].items() if "." in k})


class Modes(MockTest):
    """Every stage, tier and precision, with what each phase costs, summed over the ranks."""

    def costs_on(self, ranks):
        folder = self.new_folder()
        outcomes = self.run_ranks(["mock_cases", "modes", folder], ranks, MOCK_UNLOAD=1)
        self.assert_sound(outcomes)
        self.assertEqual(len(list(folder.glob("*/model.safetensors"))), 4 * 3 * 3)
        costs = costs_of(outcomes)
        for phase, cost in costs.items():
            if phase.endswith("step"):
                self.assertEqual([name for name in cost if "pageable" in name], [], phase)
            if phase.endswith("step") and "-gpu-" in phase:
                self.assertEqual(waits_in(cost), ranks, phase)
            if ranks > 1 and phase.endswith("step"):
                summing = "reduce_scatter" if "fp32" in phase else "all_to_all"
                self.assertEqual(collectives_in(cost), {summing, "all_gather"}, phase)
        return {f"{ranks} {phase}": self.describe(cost) for phase, cost in costs.items()}

    @staticmethod
    def describe(cost):
        names = sorted(name for name in cost if not name.endswith(".bytes"))
        sizes = {name: f"/{cost[key]}B" for name in names if (key := name + ".bytes") in cost}
        return " ".join(f"{name}={cost[name]}{sizes.get(name, '')}" for name in names) or "nothing"

    def check(self, ranks):
        found = self.costs_on(ranks)
        self.assertEqual(len(found), 4 * 3 * 3 * 5)
        expected = dict(line.split(": ") for line in COUNTS.read_text().splitlines())
        if os.environ.get("TESSERA_UPDATE_COUNTS") == "1":
            lines = sorted(f"{phase}: {cost}\n" for phase, cost in (expected | found).items())
            COUNTS.write_text("".join(lines))
            return
        changes = [
            f"{phase}\n  was {expected.get(phase)}\n  is  {cost}"
            for phase, cost in found.items()
            if cost != expected.get(phase)
        ]
        if changes:
            self.fail("\n".join([*changes, "If that is meant, run with TESSERA_UPDATE_COUNTS=1."]))

    def test_one_rank(self):
        self.check(1)

    def test_two_ranks(self):
        self.check(2)

    def test_four_ranks(self):
        self.check(4)


class Collectives(MockTest):
    def test_are_nccls_own_and_stay_on_the_gpu(self):
        outcomes = self.run_ranks(["mock_cases", "collectives"], 2)
        self.assert_sound(outcomes)
        costs = costs_of(outcomes)
        # At stage 0, all of a gradient's all-reduce is under way when backward returns.
        self.assertEqual(collectives_in(costs["backward"]), {"reduce_scatter", "all_gather"})
        self.assertEqual(collectives_in(costs["update"]), set())
        self.assertEqual(collectives_in(costs["world"]), {"all_reduce", "broadcast", "all_gather"})
        self.assertEqual(collectives_in(costs["norm"]), {"all_reduce"})
        for phase in ("backward", "world", "norm"):
            waits = [name for name in costs[phase] if name.startswith(("sync.", "d2h.", "h2d."))]
            self.assertEqual(waits, [], phase)

    def test_keep_one_order_across_communicators_beside_a_slow_update(self):
        command = ["mock_cases", "order", self.new_folder()]
        outcomes = self.run_ranks(command, 2, MOCK_UPDATE_DELAY_MS=[0, 5])
        self.assert_sound(outcomes)
        self.assertEqual(len([name for name in outcomes[0].reports[-1] if "link." in name]), 5 + 1)

    def test_groups_have_communicators_of_their_own(self):
        flags = ("--steps", 3, "--accumulation-steps", 2, "--set", "bf16.enabled=true")
        flags += ("--set", "zero_optimization.stage=3")
        flags += ("--set", "zero_optimization.stage3_param_persistence_threshold=0")
        for setting, communicators in [
            ("tessera.shard_size=2", 3),
            ("zero_optimization.zero_hpz_partition_size=2", 2),
        ]:
            outcomes = self.run_ranks(train(self.new_folder(), *flags, "--set", setting), 4)
            for rank, outcome in enumerate(outcomes):
                self.assertEqual(outcome.status, 0, outcome.errors)
                self.assert_within_the_rules(outcome, rank)
                self.assertEqual(outcome.reports[-1]["nccl_init"], communicators)


class Programs(MockTest):
    def test_a_logged_step_of_train_waits_once_and_copies_nothing_pageable(self):
        folder = self.new_folder()
        flags = (
            "--steps",
            5,
            "--ranks",
            2,
            "--set",
            "steps_per_print=1",
            "--set",
            "bf16.enabled=true",
        )
        flags += ("--set", "zero_optimization.offload_optimizer.device=none")
        flags += ("--set", f"csv_monitor={{enabled: true, output_path: '{folder}'}}")
        for accumulation in 1, 4:
            command = train(self.new_folder(), *flags, "--accumulation-steps", accumulation)
            for outcome in self.run_command(command, 2, MOCK_DEVICES=2, MOCK_MARK="SumSquares"):
                self.assertEqual(outcome.status, 0, outcome.errors)
                cost = cost_of_fourth_step(outcome)
                self.assertEqual(waits_in(cost), 1, cost)
                self.assertEqual([name for name in cost if "pageable" in name], [])
                self.assertEqual(cost["h2d.pinned"], 2 * accumulation)

    def test_lora_on_packed_records_waits_once_and_runs_flash_attention(self):
        folder = self.new_folder()
        config = {"model_type": "qwen3", "vocab_size": 9, "hidden_size": 64, "head_dim": 32}
        config |= {"intermediate_size": 8, "num_hidden_layers": 1}
        config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        sizes = {"model.embed_tokens": [9, 64], "model.norm": [64], "lm_head": [9, 64]}
        layer = {"input_layernorm": [64], "post_attention_layernorm": [64]}
        layer |= {"mlp.gate_proj": [8, 64], "mlp.up_proj": [8, 64], "mlp.down_proj": [64, 8]}
        for name, rows in ("q", 64), ("k", 32), ("v", 32), ("o", 64):
            layer[f"self_attn.{name}_proj"] = [rows, 64]
        layer |= {"self_attn.q_norm": [32], "self_attn.k_norm": [32]}
        write_zero_model(
            folder, config, sizes | {f"model.layers.0.{k}": v for k, v in layer.items()}
        )
        ends = list(accumulate([3, 8, 6, 4] * 100))
        entries = [i % 9 | (i % 2 << 31) for i in range(ends[-1])]
        header = struct.pack("<8sIIQQ", b"\x89TOKENS\n", 2, 9, len(entries), len(ends))
        table = struct.pack(f"<{len(entries)}I{len(ends)}Q", *entries, *ends)
        flags = ("--steps", 5, "--ranks", 2, "--lora", "--set", "bf16.enabled=true")
        flags += ("--set", "zero_optimization={stage: 3, stage3_param_persistence_threshold: 0}")
        command = train(self.new_folder(), *flags, model=folder)
        command[command.index("--data") + 1].write_bytes(header + table)
        for outcome in self.run_command(command, 2, MOCK_DEVICES=2, MOCK_MARK="SumSquares"):
            self.assertEqual(outcome.status, 0, outcome.errors)
            cost = cost_of_fourth_step(outcome)
            self.assertEqual(waits_in(cost), 1, cost)
            self.assertEqual([name for name in cost if "pageable" in name], [])
        command[command.index("--output") + 1] = folder / "again"
        as_on_an_h100 = {"MOCK_DEVICES": 2, "TORCH_CUDNN_SDPA_DEPRIORITIZED": 0}
        for outcome in self.run_command(command, 2, MOCK_MARK="flash_fwd", **as_on_an_h100):
            self.assertEqual(outcome.status, 0, outcome.errors)
            self.assertIn("mark", [report["when"] for report in outcome.reports])

    def test_an_export_trains_with_one_wait_in_a_step(self):
        if not (self.build / "exports").exists():
            self.skipTest("needs a LibTorch from a wheel")
        for name, bf16 in ("language.pt2", "false"), ("language_bf16.pt2", "true"):
            flags = ("--steps", 5, "--ranks", 2, "--set", f"bf16.enabled={bf16}")
            flags += (
                "--set",
                "zero_optimization={stage: 3, stage3_param_persistence_threshold: 0}",
            )
            command = train(self.new_folder(), *flags, model=self.build / "exports" / name)
            for outcome in self.run_command(command, 2, MOCK_DEVICES=2, MOCK_MARK="SumSquares"):
                self.assertEqual(outcome.status, 0, outcome.errors)
                self.assertNotIn("invalid", outcome.reports[-1])
                cost = cost_of_fourth_step(outcome)
                self.assertEqual(waits_in(cost), 1, cost)
                self.assertEqual([name for name in cost if "pageable" in name], [])

    def test_fp64_trains_with_adam_and_lbfgs(self):
        self.assert_sound(self.run_ranks(["mock_cases", "fp64"], 2))

    def test_the_examples_run_to_their_end(self):
        for source in sorted(EXAMPLES.glob("*.cpp")):
            with self.subTest(source.stem):
                outcomes = self.run_ranks([f"example_{source.stem}"], 2, MOCK_UNLOAD=1)
                # They exit with 1 if they have not learned, and the mock computes nothing.
                self.assert_sound(outcomes, statuses=(0, 1), says=USUAL)

    def test_cudnn_runs_an_lstm_from_the_engines_own_weights(self):
        outcomes = self.run_ranks(["mock_cases", "rnn"], 2)
        self.assert_sound(outcomes)
        for name in ("cudnn.forward", "cudnn.backward", "cudnn.weights"):
            self.assertEqual(outcomes[0].reports[-1][name], 4 * 2 * 3)

    def test_train_evaluates_exports_and_resumes_on_another_number_of_gpus(self):
        folder = self.new_folder()
        flags = ("--eval-data", folder / "text", "--save-every", 2, "--export", "--sample", 3)
        flags += ("--set", "zero_optimization.stage=3", "--set", "bf16.enabled=true")
        first = self.run_ranks(train(folder, *flags, "--steps", 3), 2)
        self.assert_sound(first, says=USUAL)
        second = self.run_command(train(folder, *flags, "--steps", 4, "--resume"), 1)
        self.assert_sound(second, says=r"(tessera: .*\n)*")
        self.assertEqual((folder / "run/checkpoints/latest").read_text().strip(), "global_step4")
        self.assertTrue((folder / "run/model/model.safetensors").is_file())


class Devices(MockTest):
    LOOP = ("mock_cases", "loop")

    def assert_refused(self, outcomes, text):
        for outcome in outcomes:
            self.assertEqual(outcome.status, 2, outcome.errors)
            self.assertEqual(outcome.errors.count(text), 1, outcome.errors)
            self.assertIn("at most one rank per GPU", outcome.errors)
            self.assertEqual(outcome.reports, [], "it has made a context")

    def test_the_command_refuses_more_ranks_than_gpus_before_it_writes(self):
        folder = self.new_folder()
        outcomes = self.run_command(train(folder, "--steps", 1, "--ranks", 2), 2, MOCK_DEVICES=1)
        self.assert_refused(outcomes, "--ranks is 2, but there is 1 GPU")
        self.assertFalse((folder / "run").exists())

    def test_ranks_that_see_one_gpu_under_different_names_are_refused(self):
        outcomes = self.run_ranks(self.LOOP, 2, CUDA_VISIBLE_DEVICES=["1", "0,1"])
        self.assert_refused(outcomes, "ranks 0 and 1 would share one GPU")

    def test_a_rank_without_a_gpu_is_refused_on_all(self):
        outcomes = self.run_ranks(self.LOOP, 3, MOCK_DEVICES=2)
        self.assert_refused(outcomes, "local rank 2 needs GPU 2 and sees 2")

    def test_ranks_with_their_own_host_ids_may_share_a_gpu(self):
        outcomes = self.run_ranks(self.LOOP, 2, MOCK_DEVICES=1, NCCL_HOSTID=["a", "b"])
        self.assert_sound(outcomes, gpus=[0, 0])

    def test_a_launcher_may_show_each_rank_its_own_gpu(self):
        outcomes = self.run_ranks(self.LOOP, 2, CUDA_VISIBLE_DEVICES=["GPU-a1a1", "0"])
        self.assert_sound(outcomes, gpus=[1, 0])

    def test_all_ranks_hear_of_one_that_falls_back(self):
        outcomes = self.run_ranks(self.LOOP, 2, MOCK_FOREIGN=[0, 1], MOCK_NCCL_VERSION=[22809, 1])
        for rank, outcome in enumerate(outcomes):
            self.assertEqual(outcome.status, 0, outcome.errors)
            self.assert_within_the_rules(outcome, rank)
            self.assertRegex(outcome.errors, "ATen operators.* rank 1 .*CMAKE_CUDA_ARCHITECTURES")
            self.assertRegex(outcome.errors, "through host memory.* rank 1 NCCL is older")
            self.assertNotIn("nccl_init", outcome.reports[-1])


class Exits(MockTest):
    def settings(self):
        return [0, 1] * int(os.environ.get("TESSERA_EXITS", "1"))

    def test_train(self):
        for unload in self.settings():
            command = train(self.new_folder(), "--steps", 3, "--ranks", 2)
            outcomes = self.run_command(command, 2, MOCK_DEVICES=2, MOCK_UNLOAD=unload)
            self.assert_sound(outcomes, says=USUAL)

    def test_a_plain_loop(self):
        for unload in self.settings():
            self.assert_sound(self.run_ranks(["mock_cases", "loop"], 2, MOCK_UNLOAD=unload))


class Endings(MockTest):
    def run_case(self, *case, **settings):
        # Freed memory is overwritten, so that a use of a static that has gone crashes.
        spoil = {"MALLOC_PERTURB_": 165, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
        return self.run_ranks(["mock_cases", *case], 2, MOCK_UNLOAD=1, **spoil, **settings)

    def assert_lost(self, outcome, rank, text):
        self.assertEqual(outcome.status, 3, outcome.errors)
        self.assertIn(text, outcome.errors)
        self.assertLessEqual(outcome.errors.count("\n"), 2, outcome.errors)
        self.assert_within_the_rules(outcome, rank)

    def test_engines_in_globals_and_a_forked_child(self):
        self.assert_sound(self.run_case("globals"))

    def test_worlds_of_ones_own(self):
        self.assert_sound(self.run_case("own_worlds"))

    def test_a_rank_that_outlives_rank_0(self):
        self.assert_sound(self.run_case("outlive"))

    def test_exit_inside_a_pass(self):
        stays, leaves = self.run_case("leave", "exit", MOCK_UPDATE_DELAY_MS=[0, 5])
        self.assertEqual((leaves.status, leaves.errors), (0, ""))
        self.assert_within_the_rules(leaves, 1)
        self.assert_lost(stays, 0, "lost rank 1")

    def test_exit_beside_a_pending_update(self):
        self.assert_sound(self.run_case("pending", "exit", MOCK_UPDATE_DELAY_MS=[0, 20]))

    def test_a_pending_weight_is_not_read_after_a_loss(self):
        stays, dies = self.run_case("pending", "kill", MOCK_UPDATE_DELAY_MS=[0, 30])
        self.assertEqual(dies.status, -signal.SIGKILL)
        self.assert_lost(stays, 0, "lost rank 1")

    def test_a_dead_rank(self):
        stays, dies = self.run_case("leave", "kill")
        self.assertEqual(dies.status, -signal.SIGKILL)
        self.assert_lost(stays, 0, "lost rank 1")

    def test_a_rank_that_waits_for_its_gpu_learns_of_a_loss(self):
        for how, text in ("noticed", "lost a rank over NCCL"), ("silent", "2 s for an exchange"):
            with self.subTest(how):
                waits, other = self.run_case("cut_link", how)
                self.assert_lost(waits, 0, text)
                self.assert_lost(other, 1, "lost rank 0")


class TheMock(MockTest):
    def split_on(self, gpus):
        command = [sys.executable, HERE / "split_rank.py", uuid.uuid4()]
        return self.run_ranks(command, 4, CUDA_VISIBLE_DEVICES=gpus)

    def test_splits_by_colour_and_key(self):
        places = [outcome.errors.strip() for outcome in self.split_on([3, 2, 1, 0])]
        self.assertEqual(places, ["1/2", "0/1", "0/2", "none"])

    def test_refuses_two_ranks_on_one_gpu(self):
        for outcome in self.split_on([0, 1, 2, 2]):
            self.assertIn("two ranks share a device", outcome.errors)


if __name__ == "__main__":
    MockTest.build = Path(sys.argv.pop(1)).resolve()
    unittest.main()
