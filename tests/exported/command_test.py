"""`tessera train` on a .pt2 file: command_test.py TESSERA EXPORTS"""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
from small_models import Language

TEXT = b"the quick brown fox\njumps over the lazy dog\n" * 20
LENGTH, BATCH, STEPS = 8, 4, 3
CONFIG = {
    "train_batch_size": BATCH,
    "gradient_clipping": 0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "eps": 1e-6, "weight_decay": 0.01}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "activation_checkpointing": {},
}


def read_fp32_weights(path):
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    header.pop("__metadata__")
    values = torch.frombuffer(bytearray(raw[start:]), dtype=torch.float32)
    return {
        name: values[slice(*(offset // 4 for offset in entry["data_offsets"]))].view(entry["shape"])
        for name, entry in header.items()
    }


def loss_in_step(model, step):
    ids = torch.tensor(list(TEXT[step * BATCH * LENGTH :][: BATCH * LENGTH + 1]))
    logits = model(ids[:-1].view(BATCH, LENGTH))
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[1:])


class Train(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        (self.folder / "text").write_bytes(TEXT)
        (self.folder / "ds.json").write_text(json.dumps(CONFIG))

    def train(self, model, *flags, length=LENGTH):
        command = [TESSERA, "train", "--config", "ds.json", "--data", "text", "--output", "out"]
        command += ["--model", model, "--seq-len", length, "--steps", STEPS, "--no-shuffle", *flags]
        return subprocess.run(
            [str(word) for word in command],
            cwd=self.folder,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            timeout=120,
        )

    def test_follows_python_and_its_weights_go_back(self):
        flags = ("--ranks", 2, "--eval-data", "text", "--sample", 3)
        result = self.train(EXPORTS / "language.pt2", *flags)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("evaluation loss", result.stdout)
        lines = (self.folder / "out/metrics.jsonl").read_text().splitlines()

        torch.manual_seed(0)
        model = Language(dropout=0.0)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-6)
        for step in range(STEPS):
            loss = loss_in_step(model, step)
            self.assertAlmostEqual(json.loads(lines[step])["loss"], loss.item(), delta=1e-5)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.manual_seed(0)
        back = Language(dropout=0.0)
        back.load_state_dict(read_fp32_weights(self.folder / "out/model/model.safetensors"))
        torch.testing.assert_close(loss_in_step(back, STEPS), loss_in_step(model, STEPS))

    def test_refuses_what_does_not_suit_before_it_writes(self):
        language = EXPORTS / "language.pt2"
        (self.folder / "text.pt2").write_bytes(TEXT)
        for result, message in (
            (self.train(language, length=65), "must be at most 64"),
            (self.train(language, "--no-dropout"), "export the model without dropout"),
            (self.train(EXPORTS / "wide.pt2"), "is no model that maps int64 tokens"),
            (self.train("text.pt2"), "is no zip archive"),
            (self.train("gpt", "--eval-model", language), "give such a --model"),
        ):
            self.assertEqual(result.returncode, 2, result.stderr)
            self.assertIn(message, result.stderr)
        self.assertFalse((self.folder / "out").exists())


if __name__ == "__main__":
    TESSERA, EXPORTS = (Path(path).resolve() for path in sys.argv[1:3])
    unittest.main(argv=sys.argv[:1] + sys.argv[3:])
