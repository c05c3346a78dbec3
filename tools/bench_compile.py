#!/usr/bin/env python3
"""Time torch.compile(mode="reduce-overhead") on the workloads of benchmarks/inference.cpp.

Each is compiled in a process of its own, all at once, and then timed while the others are idle.
As in the C++ benchmark, a sample is one call, a clone of each output and a stream sync.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import export_models

WORKLOADS = ("ensemble", "googlenet", "inception_v3", "decode", "bert", "resnet50", "mobilenet_v3")
Workload = tuple[Callable[..., Any], tuple[Tensor, ...]]


def ensemble(device: str) -> Workload:
    def member() -> nn.Module:
        linears = [nn.Linear(a, b) for a, b in pairwise((384, 256, 192, 160, 1))]
        layers = [each for linear in linears for each in (linear, nn.CELU())]
        return nn.Sequential(*layers[:-1]).to(device).requires_grad_(False)

    members = [member() for _ in range(8)]
    forces = torch.func.grad(lambda x: torch.stack([each(x) for each in members]).mean())
    return forces, (torch.randn(64, 384, device=device),)


def decode(device: str) -> Workload:
    """The twin of benchmarks/decode.hpp."""
    width, heads, head_size, hidden, context, vocabulary = 768, 12, 64, 2048, 256, 32000

    def random(*shape: int, scale: float = 1, mean: float = 0) -> Tensor:
        tensor = torch.randn(shape, device=device, dtype=torch.bfloat16) * scale + mean
        torch._dynamo.mark_static_address(tensor)  # Or it would be copied on every call.
        return tensor

    def matrix(out: int, into: int) -> Tensor:
        return random(out, into, scale=into**-0.5)

    def layer() -> list[Tensor]:
        gains = [random(width, scale=0.3, mean=1) for _ in range(2)]
        attention = [matrix(width, width) for _ in range(4)]
        mlp = [matrix(hidden, width), matrix(hidden, width), matrix(width, hidden)]
        return gains + attention + mlp + [random(1, heads, context, head_size) for _ in range(2)]

    layers = [layer() for _ in range(12)]
    embedding, head = random(vocabulary, width), matrix(vocabulary, width)
    final_gain = random(width, scale=0.3, mean=1)
    slots = torch.arange(context, device=device).unsqueeze(0)
    exponents = torch.arange(0, head_size, 2, device=device) / head_size
    angles = (slots.t() * 10000.0**-exponents).repeat(1, 2)
    cosines, sines = angles.cos().bfloat16(), angles.sin().bfloat16()
    for table in (slots, cosines, sines):
        torch._dynamo.mark_static_address(table)

    def norm(x: Tensor, gain: Tensor) -> Tensor:
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, True) + 1e-5).rsqrt()).bfloat16() * gain

    def step(token: Tensor, position: Tensor) -> Tensor:
        cos, sin = cosines.index_select(0, position), sines.index_select(0, position)
        visible = slots <= position

        def rotary(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

        x = functional.embedding(token, embedding)
        for gain, mlp_gain, query, key, value, out, gate, up, down, keys, values in layers:
            h = norm(x, gain)
            q, k, v = ((h @ w.t()).view(1, heads, 1, head_size) for w in (query, key, value))
            keys.index_copy_(2, position, rotary(k))
            values.index_copy_(2, position, v)
            mixed = functional.scaled_dot_product_attention(rotary(q), keys, values, visible)
            x = x + mixed.reshape(1, width) @ out.t()
            h = norm(x, mlp_gain)
            x = x + (functional.silu(h @ gate.t()) * (h @ up.t())) @ down.t()
        return norm(x, final_gain) @ head.t()

    token = torch.randint(vocabulary, (1,), device=device)
    return step, (token, torch.tensor([context // 2], device=device))


def workload(name: str, device: str) -> Workload:
    if name in export_models.MODELS:
        return export_models.build(name, device), export_models.MODELS[name].example(device)
    return {"ensemble": ensemble, "decode": decode}[name](device)


def work(name: str, parent: Connection) -> None:
    """Sends the seconds that compiling took, waits for its turn, and sends the median latency."""
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    function, inputs = workload(name, "cuda")
    expected = export_models.first(function(*inputs)).float()
    compiled = torch.compile(function, mode="reduce-overhead")
    stream = torch.cuda.current_stream()

    def call() -> list[Tensor]:
        outputs = compiled(*inputs)
        kept = [each.clone() for each in ((outputs,) if isinstance(outputs, Tensor) else outputs)]
        stream.synchronize()
        return kept

    def seconds_of_call() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    compiling = sum(seconds_of_call() for _ in range(5))
    # Fused kernels round differently, most of all in bfloat16.
    error = (call()[0].float() - expected).abs().max() / expected.abs().max()
    if not error < 0.05:
        raise ValueError(f"the compiled {name} is off by {error:.1%} of its largest output")
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        raise ValueError(
            f"torch.compile made no CUDA graph of {name}, so timing it would be unfair"
        )
    parent.send(compiling)
    parent.recv()
    parent.send(1e6 * statistics.median(seconds_of_call() for _ in range(400)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, help="run this workload alone")
    parser.add_argument("--json", type=Path, help="also write the table to this file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print("skipped: this benchmark needs a CUDA device")
        return 77

    context = multiprocessing.get_context("spawn")
    workers = {}
    for name in [args.only] if args.only else WORKLOADS:
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(name, theirs))
        process.start()
        theirs.close()  # So that a worker's death ends the wait for it.
        workers[name] = process, ours

    def receive(name: str) -> float | None:
        try:
            return float(workers[name][1].recv())
        except EOFError:
            return None

    compiling = {name: receive(name) for name in workers}
    title, rows, failures = "torch.compile latency, us", [], []
    print(f"{title:36}{'torch.compile':>15}{'compiling, s':>14}")
    for name, (process, pipe) in workers.items():
        if compiling[name] is not None:
            pipe.send("go")
        latency = receive(name)
        process.join()
        if latency is None:
            failures.append(f"torch.compile of {name}: see its traceback above")
        else:
            print(f"{name:36}{latency:15.0f}{compiling[name]:14.0f}", flush=True)
            rows.append({"name": name, "workload": name, "figures": [latency, compiling[name]]})
    if args.json:
        table = {"title": title, "columns": ["torch.compile", "compiling, s"], "rows": rows}
        args.json.write_text(json.dumps({"tables": [table], "failures": failures}))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
