"""Chats and LoRA against transformers and PEFT. Run it with ./dev models."""

import os
import re
import subprocess
import sys
from pathlib import Path

import peft
import torch
from chats import write_chats
from support import download, make_tokens, read_records, write_tokens
from test_transformers import BIN, GPT2, LLAMA, Case, lines_of, loss_of

ROOT = Path(__file__).resolve().parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def losses_one_by_one(model, records):
    """Each record's share of the mean over all their targets."""
    batches = [
        (torch.tensor([ids[:-1]]), torch.tensor([targets[1:]])) for ids, targets, _ in records
    ]
    counts = [(targets >= 0).sum() for _, targets in batches]
    for batch, count in zip(batches, counts, strict=True):
        yield loss_of(model, batch) * count / sum(counts)


class FineTuning(Case):
    def expect_logits(self, folder, model, ids):
        printed = subprocess.check_output(
            [BIN / "print_logits", folder, *map(str, ids)], timeout=300
        )
        ours = torch.frombuffer(bytearray(printed), dtype=torch.float32)
        gap = (ours - model.eval()(torch.tensor([ids])).logits.flatten()).abs().max().item()
        self.expect("the widest gap in the logits", gap, 0, 1e-4)

    def test_packed_chats_have_the_loss_and_gradient_of_each_alone(self):
        source = download(SMOL)
        chats = write_chats(self.folder / "chats.jsonl", 11)
        self.assertEqual(make_tokens("--model", source, "--output", self.tokens, chats), (0, ""))
        self.tessera(
            *("train", "--model", source, "--data", self.tokens, "--output", self.output),
            *("--seq-len", 1024, "--micro-batch-size", 1, "--batch-size", 4, "--epochs", 1),
        )
        (ours,) = lines_of(self.output / "metrics.jsonl")
        model, loss = self.load(source).double(), 0
        for share in losses_one_by_one(model, read_records(self.tokens)):
            share.backward()
            loss += share.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        self.expect("packed loss", ours["loss"], loss, 1e-5)
        self.expect("packed gradient norm", ours["grad_norm"], norm, 1e-5 * norm)

    def test_the_manuals_three_commands_make_an_adapter(self):
        block = re.search(r"```sh\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)[1]
        commands = block.replace("\\\n", " ").splitlines()[1:]  # After pip's.
        self.assertEqual(len(commands), 3)
        write_chats(self.folder / "chats.jsonl", 40)
        (self.folder / "tools").symlink_to(ROOT / "tools")
        (self.folder / "build").symlink_to(BIN.parent)
        environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for command in commands:
            said = subprocess.check_output(
                command, shell=True, cwd=self.folder, env=environment, text=True, timeout=1500
            )
        print(said)
        records = read_records(self.folder / "chats.tokens")
        base = self.load(self.folder / "smol")
        with torch.no_grad():
            before = sum(losses_one_by_one(base, records[:4]))
            model = peft.PeftModel.from_pretrained(base, self.output / "adapter")
            self.assertLess(sum(losses_one_by_one(model, records[:4])), before - 0.01)
            self.expect_logits(self.output / "adapter", model, records[0][0])

    def test_adapters_go_to_peft_and_come_from_it(self):
        ids = list(range(3, 35))
        write_tokens(self.tokens, 97, [*ids, 7])
        for name, settings in {"gpt2": GPT2, "qwen3": {**LLAMA, "model_type": "qwen3"}}.items():
            source = self.save_random(name, settings)
            self.output = self.folder / f"{name} run"
            flags = ("--steps", 3, "--learning-rate", 0.01, "--eval-data", self.tokens, "--export")
            self.train(source, "--lora", "rank=4,alpha=2.5", "--ranks", 2, *flags)
            trained = lines_of(self.output / "eval.jsonl")[-1]["loss"]
            batch = torch.tensor([ids]), torch.tensor([[*ids[1:], 7]])
            adapted = peft.AutoPeftModelForCausalLM.from_pretrained(
                self.output / "adapter", dtype=torch.float32
            )
            for what, model in ("PEFT", adapted), ("merged", self.load(self.output / "model")):
                self.expect(f"{name} in {what}", trained, loss_of(model, batch).item(), 1e-5)

            options = {"r": 3, "use_rslora": True, "init_lora_weights": False, "lora_dropout": 0.1}
            config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **options)
            theirs = peft.get_peft_model(self.load(source), config)
            theirs.save_pretrained(self.folder / f"{name} by PEFT")
            self.expect_logits(self.folder / f"{name} by PEFT", theirs, ids)
