"""Exports of transformers' models against their training in Python. Run it with ./dev models."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from architectures import DECODER, FAMILIES, VOCAB, WithLoss
from safetensors.torch import load_file
from support import download, write_tokens
from test_transformers import BIN, CONFIG, LENGTH, Case, batch_of, lines_of, loss_of

sys.path.append(str(Path(__file__).parents[1] / "exported"))
import export_model  # noqa: E402
from oracle import record_run  # noqa: E402


class Architectures(Case):
    def record(self, name, family, model, rate=1e-3):
        torch.export.save(family.export(model), self.folder / f"{name}.pt2")
        if name in ("whisper",):  # Its code draws a number for each layer, in training only.
            torch.export.save(family.export(model.eval()), self.folder / f"{name}.eval.pt2")
        record_run(self.folder / f"{name}.pt2", model, family.batch, loss_of=model, rate=rate)

    def follow(self, models):
        command = [BIN / "exported_test", "--ranks", "2", "--gtest_filter=AnExport.FollowsPython"]
        environment = {**os.environ, "TESSERA_RUNS": str(self.folder)}
        self.assertEqual(subprocess.run(command, env=environment, timeout=1500).returncode, 0)
        for name, model in models.items():
            model.load_state_dict(load_file(self.folder / f"{name}.safetensors"), strict=True)

    def test_eight_tiny_ones_follow_python(self):
        torch.manual_seed(0)
        models = {name: family.build(dropout=0.1) for name, family in FAMILIES.items()}
        for name, model in models.items():
            self.record(name, FAMILIES[name], model)
        self.follow(models)

    def test_distilgpt2_follows_python(self):
        torch.manual_seed(0)
        folder = download("distilbert/distilgpt2")
        inner = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False)
        model = WithLoss(inner, ("input_ids",)).train()
        self.record("distilgpt2", FAMILIES["llama"], model, rate=2e-5)
        self.follow({"distilgpt2": model})


class TheScript(Case):
    def export(self, *flags):
        """Returns the exit status, and all that it has printed."""
        arguments = ["--model", self.folder / "source", "--output", self.folder / "m.pt2", *flags]
        said = io.StringIO()
        with (
            mock.patch("sys.argv", ["export_model.py", *map(str, arguments)]),
            contextlib.redirect_stdout(said),
            contextlib.redirect_stderr(said),
        ):
            return export_model.main(), said.getvalue()

    def write_source(self, kind, **keys):
        torch.manual_seed(0)
        ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
        config = transformers.AutoConfig.for_model(kind, **{**DECODER, **ids, **keys})
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(
            self.folder / "source"
        )
        write_tokens(self.tokens, VOCAB, torch.randint(VOCAB, (8 * LENGTH + 1,)).tolist())

    def train_export(self, said):
        self.tessera(
            *("train", "--config", self.folder / "ds.json", "--data", self.tokens, "--no-shuffle"),
            *("--seq-len", LENGTH, "--output", self.output, "--steps", 3, "--ranks", 2),
            *("--eval-data", self.tokens, *said.split("Train it with ")[1].split()),
        )
        return [line["loss"] for line in lines_of(self.output / "metrics.jsonl") if "loss" in line]

    def check(self, kind, **keys):
        self.write_source(kind, **keys)
        status, said = self.export("--no-dropout")
        self.assertEqual(status, 0, said)
        losses = self.train_export(said)
        model = self.load(self.folder / "source")
        optimizer = torch.optim.AdamW(model.parameters(), **CONFIG["optimizer"]["params"])
        for step in range(3):
            loss = loss_of(model, batch_of(self.tokens, step))
            self.expect(f"{kind}, step {step}", losses[step], loss.item(), 1e-5)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CONFIG["gradient_clipping"])
            optimizer.step()
            optimizer.zero_grad()
        model.load_state_dict(load_file(self.output / "model/model.safetensors"), strict=True)
        return said

    def test_gemma_keeps_the_mask_of_its_window_alone(self):
        layers = ["sliding_attention", "full_attention"]
        said = self.check(
            "gemma3_text", sliding_window=4, layer_types=layers, initializer_range=0.3
        )
        self.assertNotIn("--eval-model", said)
        graph = torch.export.load(self.folder / "m.pt2").graph
        attention = torch.ops.aten.scaled_dot_product_attention.default
        calls = graph.find_nodes(op="call_function", target=attention)
        self.assertEqual([call.args[3] is None for call in calls], [False, True])

    def test_phi3(self):
        self.check("phi3", resid_pdrop=0.1)

    def test_phi3_with_longrope_changes_a_buffer(self):
        factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
        rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
        sizes = {"original_max_position_embeddings": 24, "max_position_embeddings": 96}
        self.assertIn("--eval-model", self.check("phi3", rope_parameters=rope, **sizes))

    def test_a_mixture_of_experts_needs_bf16(self):
        self.write_source("mixtral", num_local_experts=4)
        self.assertIn("pass --dtype bf16", self.export()[1])
        status, said = self.export("--dtype", "bf16")
        self.assertEqual(status, 0, said)
        expected = loss_of(self.load(self.folder / "source"), batch_of(self.tokens, 0)).item()
        self.expect("mixtral", self.train_export(said)[0], expected, 0.05)

    def test_a_branch_on_the_mode_gets_a_second_export(self):
        self.write_source("llama")
        usual = transformers.models.llama.modeling_llama.LlamaMLP.forward

        def forward(module, x):
            return usual(module, x) * (9 if module.training else 1)

        with mock.patch.object(
            transformers.models.llama.modeling_llama.LlamaMLP, "forward", forward
        ):
            status, said = self.export()
        self.assertEqual(status, 0, said)
        self.assertIn("--eval-model", said)
        self.train_export(said)

    def test_bf16_from_a_private_folder(self):
        self.write_source("llama", attention_dropout=0.1)
        (self.folder / "source/model.safetensors").chmod(0o600)
        status, said = self.export("--dtype", "bf16")
        self.assertEqual((self.folder / "m.pt2").stat().st_mode & 0o777, 0o600)
        self.assertEqual(status, 0, said)
        self.assertNotIn("--eval-model", said)
        expected = loss_of(self.load(self.folder / "source"), batch_of(self.tokens, 0)).item()
        self.expect("bf16", self.train_export(said)[0], expected, 0.05)

    def test_refuses_a_lost_backward_and_a_folder_without_a_whole_model(self):
        class Reversed(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x.clone())
            backward = staticmethod(lambda _, gradient: -gradient)

        self.write_source("llama")
        kind = transformers.models.llama.modeling_llama.LlamaMLP
        usual = kind.forward
        with mock.patch.object(kind, "forward", lambda module, x: Reversed.apply(usual(module, x))):
            status, said = self.export()
        self.assertEqual(status, 2)
        self.assertIn("differs from Python in the gradient of", said)
        config = self.folder / "source/config.json"
        config.write_text(json.dumps({**json.loads(config.read_text()), "num_hidden_layers": 3}))
        self.assertIn("lacks the weight", self.export()[1])
        self.assertFalse((self.folder / "m.pt2").exists())
