#!/usr/bin/env python3
"""The generate example, whose path is the argument, against transformers on a small random GPT-2.

Nothing is downloaded. Exits with 77 where Python lacks transformers.
"""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

if not all(importlib.util.find_spec(package) for package in ("torch", "transformers")):
    print(f"skipped: {sys.executable} lacks torch or transformers")
    sys.exit(77)

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tools"))
from generate_text import Request, check, export

MISTAKES = [
    ("5 0 1 1 1 0", "too few arguments"),
    ("5 0 1.5 1 1 0 7", "`1.5` is not a number"),
    ("5 0 1 1 0 0 7", "must be positive"),
    ("5 0 1 1 1 0 300", "ids from 0 to 299"),
    ("100 0 1 1 1 0 7", "cannot add 100 tokens to 1"),
]

torch.manual_seed(0)
shape = {"n_layer": 2, "n_embd": 48, "n_head": 3, "vocab_size": 300, "n_positions": 100}
config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **shape)
model = transformers.GPT2LMHeadModel(config).requires_grad_(False).eval()
for name, weight in model.named_parameters():  # With the usual ones, it repeats one token.
    weight.normal_(std=0.02 if name.endswith("bias") else 0.5)

with tempfile.TemporaryDirectory() as folder:
    example = [sys.argv[1], Path(folder, "weights.pt")]
    export(model, example[1])
    passed = check(model, example, [Request([7], 40, 0), Request(range(1, 71), 30, 0)])
    passed &= check(model, [*example, "--one-launch"], [Request([7], 40, 0)])
    for words, message in MISTAKES:
        done = subprocess.run([*example, *words.split()], capture_output=True, text=True)
        if done.returncode != 2 or message not in done.stderr:
            print(f"{words}: expected {message!r}, got status {done.returncode}:\n{done.stderr}")
            passed = False
sys.exit(0 if passed else 1)
