"""The models that exported_test loads. Unless it says otherwise, each returns its loss."""

import torch
from torch import nn
from torch.nn import functional

VOCAB, WIDTH = 256, 16


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3)
        )
        self.head = nn.Linear(4, 1)

    def forward(self, signal, target):
        return functional.mse_loss(self.head(self.body(signal).tanh().mean(2)), target)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = Convolutional().body
        self.lstm = nn.LSTM(4, 5, batch_first=True)

    def forward(self, signal, target):
        states, _ = self.lstm(self.front(signal).transpose(1, 2))
        if self.training:
            states = states * 2
        return (states[:, -1, :1] - target + torch.ones(1, device="cpu")).square().mean()


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.dropout = dropout

    def forward(self, x):
        batch, time, _ = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, time, 6, -1).transpose(1, 2).chunk(3, 1)
        rate = self.dropout if self.training else 0.0
        y = functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        return x + y.transpose(1, 2).reshape(batch * time, -1).view_as(x)


class Language(nn.Module):
    """Returns the logits."""

    def __init__(self, dropout=0.1):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = nn.init.normal_(self.embedding.weight, std=0.2)
        self.gain = nn.Parameter(torch.full((WIDTH,), 0.9), requires_grad=False)
        self.register_buffer("rates", torch.rand(WIDTH), persistent=False)
        self.offset = torch.rand(WIDTH)

    def forward(self, tokens):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            times = torch.arange(tokens.shape[1], device=tokens.device)
            waves = (times[:, None].float() @ self.rates[None].float() + self.offset).sin()
        x = self.embedding(tokens)
        x = x * self.gain + waves.to(x.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class LanguageLoss(Language):
    def forward(self, tokens):
        half = (tokens.shape[1] + 1) // 2
        logits = super().forward(tokens)[:, :half] / (tokens.shape[1] * 0.1)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flip(1)[:, :half].flatten())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(2, 1), nn.Linear(2, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, signal, target):
        x = signal.mean(2)
        if self.training:
            self.calls += 1
            x = x + torch.randn_like(x)
        y = torch.cond(
            target.sum() > 0, lambda x: self.left(x), lambda x: self.right(x).sin(), (x,)
        )
        with torch.no_grad():
            level = self.left(x).abs()
        return (y + level - target).square().mean() / (1 + self.calls)


class Nested(nn.Module):
    """Takes and returns more than tensors."""

    def forward(self, pair, scale, *, named):
        total = pair[0] + pair[1][::2] * scale
        return {"total": total, "rest": (None, named["x"].add_(1), total.shape[0] * 2)}


class Wide(nn.Module):
    """Its layers are large enough to be deferred."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(300, 300), nn.GELU(), nn.GELU(), nn.GELU()) for _ in range(3))
        )

    def forward(self, x):
        return self.layers(x).mean()


class Rounding(nn.Linear):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, gradient):
            return gradient

    def forward(self, x):
        return self.StraightThrough.apply(super().forward(x)).sum()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def reverse(x):
    return Reverse.apply(x)


class Reversing(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return reverse(y).sum()


class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.empty_like(x).bernoulli_(0.5) if self.training else x


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x):
        return x - (self.mean.lerp_(x, 0.1) if self.training else self.mean)


class Redundant(Convolutional):
    """Has a module under two names, and one that it never calls."""

    def __init__(self):
        super().__init__()
        self.same, self.unused = self.body, nn.Linear(2, 2)


@torch.library.custom_op("elsewhere::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


class Foreign(nn.Module):
    def forward(self, x):
        return twice(x)
