"""Exports the programs of programs_test.cpp. The arguments are a folder and a device.

NAME.pt2 is a program, and NAME.pt holds some calls of the Python module with their results.
"""

import sys
import warnings
from pathlib import Path

warnings.simplefilter("ignore")

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.export import Dim  # noqa: E402
from torch.nn import functional  # noqa: E402

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 32)
        self.project = nn.Linear(32, 96)
        self.rest = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU())

    def forward(self, ids, mask):
        x = self.embedding(ids)
        heads = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, mask[:, None, None].bool())
        states = self.rest(x + mixed.transpose(1, 2).flatten(2))
        states.exp()  # As in most real models, some result is never read.
        return (states * mask[..., None]).sum(1), states


class Average(nn.Module):
    """Updates one buffer in place, and assigns to another."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.total.add_(x.tanh())
        self.count = self.count + 1
        return self.total / self.count


class Recurrent(nn.Module):
    """On a GPU, the weights of an LSTM are views of one buffer."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8)
        shared = torch.randn(16, device=DEVICE)
        self.scale, self.shift = nn.Parameter(shared[:8]), nn.Parameter(shared[8:])

    def forward(self, x):
        return self.lstm(x)[0] * self.scale + self.shift


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return self.linear(x).float().sin()


class Branching(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos() * 3, (x,)).tanh()


class Named(nn.Module):
    def forward(self, x, *, shift):
        return {"sum": (x + shift).relu(), "product": (x * shift).relu()}


class WithWeightsAsInputs(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.models = [model]  # A list keeps the weights out of the file.

    def forward(self, x, weights):
        return torch.func.functional_call(self.models[0], weights, (x,))


class GrowingCache(nn.Module):
    def forward(self, x, past):
        keys = torch.cat([past, x])
        return (x @ keys.T).softmax(-1) @ keys, keys


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def tokens(rows, length):
    ids = torch.randint(100, (rows, length), device=DEVICE)
    return ids, (torch.arange(length, device=DEVICE) <= ids[:, :1] % length).long()


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


@torch.no_grad()
def save(name, model, calls, decompose=False, prune=True, **options):
    """The first of `calls` is also the example. Each call is a tuple of arguments."""
    model.to(DEVICE).eval()
    for weight in (*model.parameters(), *model.buffers()):
        weight.data = weight.data.clone()
    program = torch.export.export(model, calls[0], **options)
    program = program.run_decompositions({}) if decompose else program
    if prune:
        program.graph.eliminate_dead_code()
    torch.export.save(program, FOLDER / f"{name}.pt2")

    def flat(tree):
        return [each.clone() for each in torch.utils._pytree.tree_leaves(tree)]

    keywords = options.get("kwargs", {})
    records = [(flat((call, keywords)), flat(model(*call, **keywords))) for call in calls]
    torch.save(records, FOLDER / f"{name}.pt")


torch.manual_seed(0)
SHAPE = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
for dtype in ("float32", "float16", "bfloat16"):
    requests = [tokens(*shape) for shape in ((3, 5), (1, 1), (4, 16), (1, 9), (2, 16), (4, 8))]
    save(dtype, Encoder().to(getattr(torch, dtype)), requests, dynamic_shapes=(SHAPE, SHAPE))
save("unpruned", Encoder(), requests, prune=False, dynamic_shapes=(SHAPE, SHAPE))
save("average", Average(), [(random(8),) for _ in range(12)])
save("recurrent", Recurrent(), [(random(5, 2, 8),) for _ in range(8)])
save("autocast", Mixed(), [(random(4, 8),) for _ in range(8)], decompose=True)
save("branching", Branching(), [(random(4, 8).abs() * sign,) for sign in (1, -1) * 10])
save("named", Named(), [(random(8),) for _ in range(8)], kwargs={"shift": random(8)})
for name in ("old", "new"):
    save(name, mlp(), [(random(4, 8),) for _ in range(8)])
versions = [dict(mlp().to(DEVICE).state_dict()) for _ in range(8)]
save("functional", WithWeightsAsInputs(mlp().to(DEVICE)), [(random(4, 8), w) for w in versions])
PAST = (None, {0: Dim.DYNAMIC})
save("growing", GrowingCache(), [(random(1, 8), random(3, 8))], dynamic_shapes=PAST)
