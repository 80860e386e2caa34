"""Tiny models of eight families, each of which maps a batch to its loss."""

from dataclasses import dataclass

import torch
import transformers as hf

VOCAB, CLASSES = 97, 5
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
ENCODER = {**LAYERS, "num_attention_heads": 4}
DECODER = {**ENCODER, "num_key_value_heads": 2, "vocab_size": VOCAB, "head_dim": 8}
DYNAMIC = torch.export.Dim.DYNAMIC


class WithLoss(torch.nn.Module):
    """Gives `model` its inputs by name, and the last one as the labels."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs):
        return self.model(**dict(zip((*self.names, "labels"), inputs, strict=True))).loss


def images(batch, _time):
    return [torch.randn(batch, 3, 16, 16), torch.randint(CLASSES, (batch,))]


def tokens(batch, time):
    ids = torch.randint(VOCAB, (batch, time))
    return [ids, ids.clone()]


def padded(batch, time):
    ids, labels = tokens(batch, time)
    return [ids, (torch.arange(time) < torch.randint(2, time + 1, (batch, 1))).long(), labels]


def speech(batch, time):
    return [torch.randn(batch, 8, 20), tokens(batch, time)[0]]


@dataclass
class Family:
    kind: type
    config: hf.PretrainedConfig
    names: tuple
    batch: callable

    def build(self, dropout=0.0):
        config = type(self.config).from_dict(self.config.to_dict())
        for name, value in config.to_dict().items():
            if "dropout" in name and isinstance(value, float | int):
                setattr(config, name, dropout)
        config.use_cache = False
        return WithLoss(self.kind(config), self.names).train()

    def export(self, model):
        example = self.batch(3, 7)
        shapes = [
            {0: DYNAMIC, 1: DYNAMIC}
            if each.dim() == 2 and not each.is_floating_point()
            else {0: DYNAMIC}
            for each in example
        ]
        return torch.export.export(model, (example,), dynamic_shapes=(shapes,))


def seq2seq(**sizes):
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    return {"vocab_size": VOCAB, "d_model": 32, **ids, **sizes}


PIXELS, IDS, MASKED = ("pixel_values",), ("input_ids",), ("input_ids", "attention_mask")
WHISPER = seq2seq(num_mel_bins=8, max_source_positions=10, max_target_positions=32)
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
FAMILIES = {
    "resnet": Family(
        hf.ResNetForImageClassification,
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=CLASSES),
        PIXELS,
        images,
    ),
    "vit": Family(
        hf.ViTForImageClassification,
        hf.ViTConfig(**ENCODER, image_size=16, patch_size=4, num_labels=CLASSES),
        PIXELS,
        images,
    ),
    "bert": Family(hf.BertForMaskedLM, hf.BertConfig(**ENCODER, vocab_size=VOCAB), MASKED, padded),
    "llama": Family(hf.LlamaForCausalLM, hf.LlamaConfig(**DECODER), IDS, tokens),
    "qwen3": Family(
        hf.Qwen3ForCausalLM, hf.Qwen3Config(**DECODER, tie_word_embeddings=True), MASKED, padded
    ),
    "gemma3": Family(
        hf.Gemma3ForCausalLM,
        hf.Gemma3TextConfig(
            **DECODER, sliding_window=4, layer_types=["sliding_attention", "full_attention"]
        ),
        IDS,
        tokens,
    ),
    "t5": Family(
        hf.T5ForConditionalGeneration,
        hf.T5Config(**seq2seq(d_kv=8, d_ff=48, num_layers=2, num_heads=4)),
        MASKED,
        padded,
    ),
    "whisper": Family(
        hf.WhisperForConditionalGeneration,
        hf.WhisperConfig(**WHISPER, begin_suppress_tokens=None),
        ("input_features",),
        speech,
    ),
}
