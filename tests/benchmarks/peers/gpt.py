"""integrations/models/gpt.cpp, operator for operator. The same seed gives the same weights."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def random_weight(rows, columns):
    return torch.empty(rows, columns).normal_(0, 0.02)


class Projection(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(random_weight(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).view(x.size(0), x.size(1), -1)


class Block(nn.Module):
    def __init__(self, width, heads, recompute):
        super().__init__()
        self.heads, self.recompute = heads, recompute
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = Projection(width, 3 * width)
        self.out = Projection(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = Projection(width, 4 * width)
        self.down = Projection(4 * width, width)

    def attend(self, x):
        parts = self.qkv(x).view(x.size(0), x.size(1), 3, self.heads, -1).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))

    def forward(self, x):
        if self.recompute:
            return checkpoint(self.compute, x, use_reentrant=False)
        return self.compute(x)

    def compute(self, x):
        x = x + self.attend(self.attention_norm(x))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self, job):
        super().__init__()
        # The root owns the tied weight, so sharding peers gather it once for both of its uses.
        self.token_embedding = nn.Parameter(random_weight(job.vocab, job.width))
        self.position_embedding = nn.Parameter(random_weight(job.seq_len, job.width))
        self.blocks = nn.ModuleList(
            Block(job.width, job.heads, job.recompute) for _ in range(job.layers)
        )
        self.norm = nn.LayerNorm(job.width)

    def forward(self, tokens, targets):
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x = functional.embedding(tokens, self.token_embedding)
        x = x + functional.embedding(positions, self.position_embedding)
        for block in self.blocks:
            x = block(x)
        logits = functional.linear(self.norm(x), self.token_embedding)
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
