"""make_models.py FOLDER: writes the models and data that the check of `tessera train` uses."""

import json
import struct
import sys
from itertools import accumulate
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

VOCAB, WIDTH, HEAD = 256, 128, 64


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(VOCAB, WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        x = self.tokens(ids) + torch.arange(ids.shape[1]).sin()[:, None]
        parts = self.qkv(x).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
        return self.head(self.norm(x + mixed.transpose(1, 2).flatten(2)))


def write_qwen(folder):
    config = {"model_type": "qwen3", "vocab_size": VOCAB, "hidden_size": WIDTH, "head_dim": HEAD}
    config |= {"intermediate_size": WIDTH, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    layer = {f"mlp.{name}_proj": [WIDTH, WIDTH] for name in ("gate", "up", "down")}
    layer |= {f"self_attn.{name}_proj": [WIDTH if name in "qo" else HEAD, WIDTH] for name in "qkvo"}
    layer |= {"self_attn.q_norm": [HEAD], "self_attn.k_norm": [HEAD]}
    layer |= {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH]}
    shapes = {
        "model.embed_tokens": [VOCAB, WIDTH],
        "lm_head": [VOCAB, WIDTH],
        "model.norm": [WIDTH],
    }
    shapes |= {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    header, data = {}, b""
    for name, shape in shapes.items():
        values = (0.1 * torch.randn(shape) + (len(shape) == 1)).flatten().tolist()
        offsets = [len(data), len(data) + 4 * len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))


def write_records(path, text):
    """Each line is a record, whose first two bytes are not trained on."""
    lines = [line[:60] for line in text.splitlines() if len(line) > 4]
    entries = [byte | (at < 2) << 31 for line in lines for at, byte in enumerate(line)]
    ends = list(accumulate(map(len, lines)))
    header = struct.pack("<8sIIQQ", b"\x89TOKENS\n", 2, VOCAB, len(entries), len(ends))
    path.write_bytes(header + struct.pack(f"<{len(entries)}I{len(ends)}Q", *entries, *ends))


def main(folder):
    torch.manual_seed(0)
    text = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    (folder / "text").write_bytes(text)
    write_records(folder / "records", text)
    write_qwen(folder / "qwen")
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    program = torch.export.export(Decoder(), (torch.ones(3, 7).long(),), dynamic_shapes=sizes)
    torch.export.save(program, folder / "decoder.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
