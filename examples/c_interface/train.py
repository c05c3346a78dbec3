#!/usr/bin/env python3
"""Train a small network on sin(3a) * b for a and b from 0 to 1, and export it for surrogate.cpp.

The file is for the GPU if there is one, and for the CPU otherwise.
"""

import argparse

import torch
from torch import nn


def train() -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    steps = 1500
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        x = torch.rand(256, 2) * 1.2 - 0.1
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), torch.sin(3 * x[:, :1]) * x[:, 1:]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="where the model goes; the name ends in .pt2")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, example = train().to(device), torch.rand(8, 2, device=device)
    with torch.no_grad():
        shape = {0: torch.export.Dim.DYNAMIC}
        program = torch.export.export(model, (example,), dynamic_shapes=(shape,))
    torch.export.save(program, args.file)


if __name__ == "__main__":
    main()
