"""tessera's models against those of `transformers`, in fp32. Run it with ./dev models."""

import copy
import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import torch
import transformers
from support import IGNORED, download, make_tokens, read_tokens, write_tokens

BIN = Path(os.environ["TESSERA_BIN"])
LENGTH, BATCH, STEPS, RATE = 32, 2, 20, 2e-5
CONFIG = {
    "train_batch_size": BATCH,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": RATE, "eps": 1e-6, "weight_decay": 0.01}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu"},
    },
}

# Weights this large make the loss depend on attention, and so on RoPE.
TINY = {"vocab_size": 97, "initializer_range": 0.3}
GPT2 = {**TINY, "model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
LLAMA = {
    **TINY,
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
LONG = {**LLAMA, "max_position_embeddings": 256, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", **SCALED}
VARIANTS = {
    "gpt2 untied": {
        **GPT2,
        "tie_word_embeddings": False,
        "n_inner": 40,
        "activation_function": "gelu",
    },
    "gpt2 scales": {
        **GPT2,
        "scale_attn_weights": False,
        "scale_attn_by_inverse_layer_idx": True,
        "activation_function": "quick_gelu",
    },
    "llama biases": {
        **LLAMA,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 10,
        "pad_token_id": 5,
    },
    "rope linear": {**LLAMA, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "rope dynamic": {
        **LLAMA,
        "max_position_embeddings": 16,
        "rope_scaling": {"rope_type": "dynamic", "factor": 3.0},
    },
    "rope llama3": {
        **LONG,
        "rope_scaling": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **SCALED,
        },
    },
    "rope yarn": {**LONG, "rope_parameters": YARN},
    "rope yarn options": {
        **LONG,
        "rope_parameters": {
            **YARN,
            "beta_fast": 4.0,
            "truncate": False,
            "mscale": 2.0,
            "mscale_all_dim": 1.0,
        },
    },
    "mistral window": {**LLAMA, "model_type": "mistral", "sliding_window": 5},
    "ministral": {
        **LLAMA,
        "model_type": "ministral",
        "head_dim": 16,
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "qwen3": {**LLAMA, "model_type": "qwen3", "attention_bias": True, "tie_word_embeddings": True},
    "qwen2 window": {
        **LLAMA,
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
}

NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
SUMS = [
    {
        "prompt": f"Question: what is {NUMBERS[a]} plus {NUMBERS[b]}?\nAnswer:",
        "completion": f" Adding {NUMBERS[b]} to {NUMBERS[a]} gives {NUMBERS[a + b]}, or {a + b}.",
    }
    for a in range(7)
    for b in range(7)
] * 2


def batch_of(tokens, step, batch=BATCH):
    """The inputs and targets of a step, counted from 0."""
    ids, targets = (torch.tensor(each) for each in read_tokens(tokens))
    first, count = step * batch * LENGTH, batch * LENGTH
    return (
        ids[first : first + count].view(batch, LENGTH),
        targets[first + 1 : first + 1 + count].view(batch, LENGTH),
    )


def loss_of(model, batch):
    logits = model(batch[0], use_cache=False).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, batch[1].flatten(), ignore_index=IGNORED)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.output = self.folder / "run"
        self.tokens = self.folder / "train.tokens"
        (self.folder / "ds.json").write_text(json.dumps(CONFIG))

    def tessera(self, *arguments):
        command = [str(each) for each in (BIN / "tessera", *arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=1500)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)

    def train(self, model, *arguments):
        """Returns the metrics of each step."""
        self.tessera(
            *("train", "--config", self.folder / "ds.json", "--model", model),
            *("--data", self.tokens, "--seq-len", LENGTH, "--output", self.output),
            *("--no-shuffle", "--no-dropout", *arguments),
        )
        return lines_of(self.output / "metrics.jsonl")

    def load(self, folder):
        """In evaluation mode, which has no dropout."""
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        if folder == self.output / "model":
            self.assertFalse(any(report.values()), report)
        return model.eval()

    def save_random(self, name, settings):
        """In bf16 and in several files, with config.json as `settings` spell it."""
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
        model = transformers.AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.data += 0.2 * torch.randn_like(weight)
        model.to(torch.bfloat16).save_pretrained(self.folder / name, max_shard_size="30KB")
        (self.folder / name / "config.json").write_text(json.dumps(settings))
        return self.folder / name

    def expect(self, what, ours, theirs, tolerance):
        print(
            f"  {what}: {ours:.6f} against {theirs:.6f}, off by {abs(ours - theirs):.1e}",
            flush=True,
        )
        self.assertLessEqual(abs(ours - theirs), tolerance, what)


class RealModels(Case):
    def check(self, name):
        print(f"\n{name}")
        source = download(name)
        records = self.folder / "sums.jsonl"
        records.write_text("".join(json.dumps(record) + "\n" for record in SUMS))
        self.assertEqual(make_tokens("--model", source, "--output", self.tokens, records), (0, ""))
        ids, targets = read_tokens(self.tokens)
        vocab = transformers.AutoConfig.from_pretrained(source).vocab_size
        # In format 1 the records run on, which is how `batch_of` cuts them.
        masked = [each + 2**31 * (mark == IGNORED) for each, mark in zip(ids, targets, strict=True)]
        write_tokens(self.tokens, vocab, masked)
        ids = ids[-1 - BATCH * LENGTH :]
        held_out = write_tokens(self.folder / "eval.tokens", vocab, ids)
        ours = self.train(source, "--steps", STEPS, "--ranks", 2, "--eval-data", held_out)

        model = self.load(source)
        optimizer = torch.optim.AdamW(
            model.parameters(), RATE, eps=1e-6, weight_decay=0.01, fused=True
        )
        theirs = []
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = loss_of(model, batch_of(self.tokens, step))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            theirs.append(loss.item())
        self.assertEqual(len(ours), STEPS)
        self.expect("first loss", ours[0]["loss"], theirs[0], 1e-4)
        self.expect("last loss", ours[-1]["loss"], theirs[-1], 1e-3)
        worst = max(range(STEPS), key=lambda step: abs(ours[step]["loss"] - theirs[step]))
        self.expect(f"furthest loss, at step {worst + 1}", ours[worst]["loss"], theirs[worst], 1e-3)

        batch = batch_of(held_out, 0)
        exported = loss_of(self.load(self.output / "model"), batch).item()
        evaluated = lines_of(self.output / "eval.jsonl")[-1]["loss"]
        self.expect("evaluation, and the export in transformers", evaluated, exported, 1e-4)
        self.expect("the export, and PyTorch's model", exported, loss_of(model, batch).item(), 1e-3)
        before, after = map(
            transformers.AutoTokenizer.from_pretrained, (source, self.output / "model")
        )
        self.assertEqual(after.encode(SUMS[0]["prompt"]), before.encode(SUMS[0]["prompt"]))
        self.assertEqual(after.chat_template, before.chat_template)

    def test_gpt2(self):
        self.check("distilbert/distilgpt2")

    def test_llama(self):
        self.check("HuggingFaceTB/SmolLM2-135M-Instruct")


class TinyModels(Case):
    def write_data(self, sequences):
        torch.manual_seed(0)
        write_tokens(self.tokens, 97, torch.randint(97, (sequences * LENGTH + 1,)).tolist())

    def test_variants(self):
        self.write_data(BATCH)
        batch = batch_of(self.tokens, 0)
        for name, settings in VARIANTS.items():
            with self.subTest(name):
                print(f"\n{name}")
                self.output = self.folder / f"{name} run"
                source = self.save_random(name, settings)
                ours = self.train(source, "--steps", 1, "--set", "optimizer.params.lr=0")[0]
                model = self.load(source)
                loss = loss_of(model, batch)
                loss.backward()
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
                self.expect("first loss", ours["loss"], loss.item(), 1e-4)
                self.expect("gradient norm", ours["grad_norm"], norm, 1e-4 * norm)
                self.assertEqual(loss_of(self.load(self.output / "model"), batch), loss)

    def test_builtin_gpt(self):
        print("\nthe built-in GPT")
        self.write_data(BATCH)
        self.train(
            *("gpt:layers=2,width=32,heads=4,vocab=97", "--steps", 5, "--export"),
            *("--eval-data", self.tokens, "--set", "optimizer.params.lr=0.01"),
        )
        exported = loss_of(self.load(self.output / "model"), batch_of(self.tokens, 0)).item()
        evaluated = lines_of(self.output / "eval.jsonl")[-1]["loss"]
        self.expect("evaluation, and the export in transformers", evaluated, exported, 1e-4)

    def test_lora(self):
        # Every step takes all the data, so step 6 has the loss of what 5 steps export.
        self.write_data(8)
        batch = batch_of(self.tokens, 0, 8)
        for name, settings in {"gpt2": GPT2, "llama": LLAMA}.items():
            print(f"\nLoRA on {name}")
            without_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
            source = self.save_random(name, {**settings, **without_dropout})
            for steps in (6, 5):
                self.output = self.folder / f"{name}{steps}"
                self.tessera(
                    *("launch", "--ranks", 2, "--", BIN / "example_lora", source, self.tokens),
                    *("--steps", steps, "--learning-rate", 0.01, "--output", self.output),
                )
            ours = [line["loss"] for line in lines_of(self.folder / f"{name}6/metrics.jsonl")]
            self.assertLess(ours[5], ours[0] - 0.1)
            self.expect("first loss", ours[0], loss_of(self.load(source), batch).item(), 1e-4)
            exported = loss_of(self.load(self.output / "model"), batch).item()
            self.expect("with adapters, and the merged export", ours[5], exported, 1e-4)
