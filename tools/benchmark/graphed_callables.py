"""torch.cuda.make_graphed_callables as a contender, on the models of programs/block.cpp."""

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import contender, twins
from .twins import Tensors

FEATURES, WIDTH, HEADS, HIDDEN, TARGETS = 64, 256, 4, 1024, 16
BATCH_SHAPES = {"mlp_block": (64,), "encoder_block": (8, 64)}


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.project(x).unflatten(2, (3, HEADS, WIDTH // HEADS)).permute(2, 0, 3, 1, 4)
        query, key, value = qkv.unbind()
        scores = query @ key.transpose(2, 3) / math.sqrt(WIDTH // HEADS)
        x = self.first_norm(x + self.mix((scores.softmax(3) @ value).transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.down(functional.gelu(self.up(x))))


def model_named(name: str) -> nn.Sequential:
    """The input layer, the block and the head."""
    if name == "encoder_block":
        block = nn.Sequential(EncoderLayer(), EncoderLayer())
    else:
        block = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(WIDTH, WIDTH), nn.GELU())))
    model = nn.Sequential(nn.Linear(FEATURES, WIDTH), block, nn.Linear(WIDTH, TARGETS))
    twins.draw_weights(model)
    return model


def first_losses(step: Callable[[Tensors], Tensor], batches: Sequence[Tensors]) -> list[Tensor]:
    """As `bench::first_losses`."""
    laps = torch.stack([step(batch) for _ in range(9) for batch in batches]).view(9, -1)
    return [laps, laps.diff(dim=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=BATCH_SHAPES)
    workload = parser.parse_args().workload
    torch.set_num_threads(1)
    shape = BATCH_SHAPES[workload]
    with torch.device("cuda"):
        model = model_named(workload)
        batches = contender.seeded_batches(twins.normal((*shape, FEATURES), (*shape, TARGETS)))
    stem, block, head = model
    example = stem(batches[0][0]).detach().requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    torch.cuda.synchronize()
    contender.say({})

    if not sys.stdin.readline():
        return
    graphed = torch.cuda.make_graphed_callables(block, (example,))

    def step(batch: Tensors) -> Tensor:
        optimizer.zero_grad()
        loss = functional.mse_loss(head(graphed(stem(batch[0]))), batch[1])
        loss.backward()
        optimizer.step()
        return loss.detach()

    results = first_losses(step, batches) + [each.grad for each in model.parameters()]
    rotation = itertools.cycle(batches)
    contender.compete(results, lambda: step(next(rotation)), calls=contender.LOOP)


if __name__ == "__main__":
    main()
