#!/usr/bin/env python3
"""Train a small network on sin(3a) * b for a and b from 0 to 1, and save its weights."""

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
    parser.add_argument("file", help="where the weights go")
    args = parser.parse_args()

    torch.save(dict(train().state_dict()), args.file)  # C++ reads only a plain dict.


if __name__ == "__main__":
    main()
