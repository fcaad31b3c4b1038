"""Transformers in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# Takes a layer's new keys and values, and gives all that it attends to.
Cache = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]


class Shape(NamedTuple):
    width: int
    hidden: int
    layers: int
    heads: int
    vocabulary: int


class Layer(nn.Module):  # type: ignore[misc]
    """A decoder layer like Llama's."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, hidden, self.heads = shape.width, shape.hidden, shape.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        if cache:
            k, v = cache(self, k, v)
        x = x + self.out(attend(q, k, v))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=q.size(2) > 1)
    return mixed.transpose(1, 2).flatten(2)


def decoder(shape: Shape) -> nn.Sequential:
    """A language model with no memory behind it yet."""
    with torch.device("meta"):
        return nn.Sequential(
            nn.Embedding(shape.vocabulary, shape.width),
            *(Layer(shape) for _ in range(shape.layers)),
            nn.Linear(shape.width, shape.vocabulary, bias=False),
        )


def next_token(model: nn.Sequential, tokens: Tensor, cache: Cache) -> Tensor:
    embedding, *layers, head = model
    x = embedding(tokens)
    for layer in layers:
        x = layer(x, cache)
    return head(x[:, -1:]).float().softmax(-1).argmax(-1)


def token_loss(logits: Tensor, tokens: Tensor, reduction: str = "mean") -> Tensor:
    logits = logits.float()
    return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction=reduction)


class VisionTransformer(nn.Module):  # type: ignore[misc]
    """ViT-L/16, with its patches pooled."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            1024, 16, 4096, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.embedding = nn.Linear(3 * 16 * 16, 1024)
        self.encoder = nn.TransformerEncoder(layer, 24, enable_nested_tensor=False)
        self.head = nn.Linear(1024, 1000)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.unfold(1, 16, 16).unfold(2, 16, 16).flatten(3).flatten(1, 2)
        return self.head(self.encoder(self.embedding(patches)).mean(1))
