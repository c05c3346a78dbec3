"""The inference and training workloads of programs/, in Python, for Inductor to compile.

Each draws its random numbers in the order of its C++ twin, so the two must give the same results.
Weights are parameters of a module, since only those can be frozen.
"""

import importlib
import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

import export_models

Tensors = tuple[Tensor, ...]
Twin = tuple[nn.Module, Callable[[], Tensors]]
"""A module, and what draws its inputs. The device is torch's default one."""


def random_weight(out: int, into: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(torch.randn(out, into, dtype=dtype) / math.sqrt(into), requires_grad=False)


def random_bias(size: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(size) / 10, requires_grad=False)


class Ensemble(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.members = nn.ModuleList(nn.Sequential() for _ in range(8))
        for into, out in pairwise((384, 256, 192, 160, 1)):
            for member in self.members:
                linear = nn.Linear(into, out, device="meta")
                linear.weight, linear.bias = random_weight(out, into), random_bias(out)
                member.extend([linear, nn.CELU()] if out > 1 else [linear])

    def energy(self, features: Tensor) -> Tensor:
        return torch.stack([member(features) for member in self.members]).mean()

    def forward(self, features: Tensor) -> Tensor:
        return torch.func.grad(self.energy)(features)


WIDTH, HEADS, HEAD_SIZE, HIDDEN, CONTEXT, VOCABULARY = 768, 12, 64, 2048, 256, 32000


def random_gain() -> nn.Parameter:
    return nn.Parameter(torch.rand(WIDTH, dtype=torch.bfloat16) + 0.5, requires_grad=False)


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.pow(2).mean(-1, True) + 1e-5).rsqrt()).bfloat16() * gain


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_gain = random_gain()
        self.query, self.key, self.value, self.out = (
            random_weight(WIDTH, WIDTH, torch.bfloat16) for _ in range(4)
        )
        self.mlp_gain = random_gain()
        self.gate, self.up = (random_weight(HIDDEN, WIDTH, torch.bfloat16) for _ in range(2))
        self.down = random_weight(WIDTH, HIDDEN, torch.bfloat16)
        for name in ("key_cache", "value_cache"):
            cache = torch.randn(1, HEADS, CONTEXT, HEAD_SIZE, dtype=torch.bfloat16)
            self.register_buffer(name, cache)

    def forward(
        self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, visible: Tensor
    ) -> Tensor:
        def rotary(head: Tensor) -> Tensor:
            first, second = head.chunk(2, -1)
            return head * cos + torch.cat([-second, first], -1) * sin

        h = rms_norm(x, self.attention_gain)
        query, key, value = (
            functional.linear(h, weight).view(1, HEADS, 1, HEAD_SIZE)
            for weight in (self.query, self.key, self.value)
        )
        self.key_cache.index_copy_(2, position, rotary(key))
        self.value_cache.index_copy_(2, position, value)
        mixed = functional.scaled_dot_product_attention(
            rotary(query), self.key_cache, self.value_cache, visible
        )
        x = x + functional.linear(mixed.reshape(1, WIDTH), self.out)
        h = rms_norm(x, self.mlp_gain)
        gated = functional.silu(functional.linear(h, self.gate)) * functional.linear(h, self.up)
        return x + functional.linear(gated, self.down)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(12))
        self.register_buffer("embedding", torch.randn(VOCABULARY, WIDTH, dtype=torch.bfloat16))
        self.final_gain = random_gain()
        self.head = random_weight(VOCABULARY, WIDTH, torch.bfloat16)
        self.register_buffer("slots", torch.arange(CONTEXT).unsqueeze(0))
        exponents = torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE
        angles = (self.slots.t() * 10000.0**-exponents).repeat(1, 2)
        self.register_buffer("cos", angles.cos().bfloat16())
        self.register_buffer("sin", angles.sin().bfloat16())

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        cos, sin = self.cos.index_select(0, position), self.sin.index_select(0, position)
        visible = self.slots <= position
        x = functional.embedding(token, self.embedding)
        for layer in self.layers:
            x = layer(x, position, cos, sin, visible)
        return functional.linear(rms_norm(x, self.final_gain), self.head)


class RecurrentCell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.from_input, self.from_state = random_weight(1024, 256), random_weight(1024, 256)
        self.bias = random_bias(1024)

    def forward(self, steps: Tensor) -> Tensor:
        h = c = steps.new_zeros(16, 256)
        for projected in functional.linear(steps, self.from_input, self.bias).unbind():
            gates = (projected + functional.linear(h, self.from_state)).chunk(4, 1)
            c = gates[1].sigmoid() * c + gates[0].sigmoid() * gates[2].tanh()
            h = gates[3].sigmoid() * c.tanh()
        return h


class Stencil(nn.Module):
    def forward(self, u: Tensor) -> Tensor:
        for _ in range(20):
            u = u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
        return u


def normal(*shapes: tuple[int, ...]) -> Callable[[], Tensors]:
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def inference(name: str, device: str) -> Twin:
    if name in export_models.MODELS:
        return export_models.build(name, device), lambda: export_models.MODELS[name].example(device)
    twins: dict[str, tuple[type[nn.Module], Callable[[], Tensors]]] = {
        "ensemble": (Ensemble, normal((64, 384))),
        "decode": (Decoder, lambda: (torch.randint(VOCABULARY, (1,)), torch.full((1,), 128))),
        "recurrent": (RecurrentCell, normal((32, 16, 256))),
        "stencil": (Stencil, normal((256, 256))),
    }
    make, inputs = twins[name]
    torch.manual_seed(0)
    with torch.device(device):
        return make().eval(), inputs


class Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        criterion = functional.mse_loss if y.is_floating_point() else functional.cross_entropy
        return criterion(self.model(x), y)


def images_and_labels() -> Tensors:
    return torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))


def draw_weights(model: nn.Module) -> None:
    """As `bench::draw_weights`."""
    torch.manual_seed(0)
    for key, parameter in model.named_parameters():
        data = parameter.detach()
        if data.dim() > 1:
            data.normal_(0, 1 / math.sqrt(data[0].numel()))
        if key.endswith("bias"):
            data.zero_()


def training(name: str, device: str) -> Twin:
    """The module gives the loss."""
    if name == "mlp":
        model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(256, 256), nn.GELU())))
        inputs = normal((64, 256), (64, 256))
    elif name == "transformer":
        model = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024) for _ in range(4)))
        inputs = normal((64, 8, 256), (64, 8, 256))
    else:
        model = getattr(importlib.import_module("torchvision.models"), name)()
        inputs = images_and_labels
    model.to(device)
    draw_weights(model)
    return Loss(model), inputs
