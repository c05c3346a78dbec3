"""One decode step of a Llama-style model with random weights, in bfloat16."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 2048


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads


def random_weight(out: int, into: int) -> nn.Parameter:
    return nn.Parameter((torch.randn(out, into) * into**-0.5).bfloat16(), requires_grad=False)


class LayerWeights(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        key_width = shape.key_heads * shape.head_size
        self.query = random_weight(shape.width, shape.width)
        self.key = random_weight(key_width, shape.width)
        self.value = random_weight(key_width, shape.width)
        self.out = random_weight(shape.width, shape.width)
        self.gate = random_weight(shape.hidden, shape.width)
        self.up = random_weight(shape.hidden, shape.width)
        self.down = random_weight(shape.width, shape.hidden)
        self.attention_gain = nn.Parameter(torch.ones(shape.width).bfloat16())
        self.mlp_gain = nn.Parameter(torch.ones(shape.width).bfloat16())


class Weights(nn.Module):
    """They are parameters of a module, since Inductor freezes only those."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = random_weight(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(LayerWeights(shape) for _ in range(shape.layers))


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)
    return normed.to(x.dtype) * gain


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding."""
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def decode_step(shape: Shape, batch: int) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from tokens and their position to logits. It writes that position of its caches.

    So calls with the same inputs give the same results, however many came before.
    """
    weights = Weights(shape)
    cache_size = (batch, shape.key_heads, CONTEXT, shape.head_size)
    caches = [[torch.randn(cache_size).bfloat16() for _ in range(2)] for _ in weights.layers]
    positions = torch.arange(CONTEXT)
    frequencies = 1e4 ** -torch.linspace(0, 1, shape.head_size // 2)
    angles = torch.outer(positions, frequencies).repeat(1, 2)
    cosines = angles.cos().bfloat16()
    sines = angles.sin().bfloat16()

    def heads(x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight).view(batch, 1, -1, shape.head_size).transpose(1, 2)

    def step(tokens: Tensor, position: Tensor) -> Tensor:
        x = functional.embedding(tokens, weights.embedding)
        visible = (positions <= position).view(1, 1, 1, -1)
        cos = cosines[position]
        sin = sines[position]
        for index, layer in enumerate(weights.layers):
            keys, values = caches[index]
            normed = rms_norm(x, layer.attention_gain)
            query = heads(normed, layer.query)
            key = heads(normed, layer.key)
            value = heads(normed, layer.value)
            keys.index_copy_(2, position, rotated(key, cos, sin))
            values.index_copy_(2, position, value)
            attended = functional.scaled_dot_product_attention(
                rotated(query, cos, sin), keys, values, visible, enable_gqa=True
            )
            x = x + functional.linear(attended.transpose(1, 2).flatten(2), layer.out)
            normed = rms_norm(x, layer.mlp_gain)
            gate = functional.silu(functional.linear(normed, layer.gate))
            x = x + functional.linear(gate * functional.linear(normed, layer.up), layer.down)
        return functional.linear(rms_norm(x, weights.layers[0].attention_gain), weights.embedding)

    return step
