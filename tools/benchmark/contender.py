"""What the contenders in Python share. contest.py describes the dialogue that they hold."""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TextIO

import torch
from torch import Tensor

from .contest import Message
from .twins import Tensors

Body = Callable[..., Tensors]

LOOP = 32
"""The calls in a sample of `bench::Timing::loop`."""


def seeded_batches(random_inputs: Callable[[], Tensors]) -> list[Tensors]:
    """As `bench::seeded_batches`."""
    torch.manual_seed(1)
    return [random_inputs() for _ in range(7)]


def turn(call: Callable[[], object], budget: float = 0.03, calls: int = 1) -> list[float]:
    """Microseconds per call with a sync after every `calls`, as `bench::turn` takes them."""
    wait = torch.cuda.current_stream().synchronize
    samples: list[float] = []
    each_call = range(calls)
    while len(samples) <= 3 or sum(samples) * calls < budget * 1e6:
        start = time.perf_counter()
        for _ in each_call:
            call()
        wait()
        samples.append(1e6 * (time.perf_counter() - start) / calls)
    return samples[1:]


class HandCaptured:
    """As `bench::HandWritten`, for a body that has been warmed up."""

    stream = functools.cache(torch.cuda.Stream)

    def __init__(self, body: Body, example: Tensors) -> None:
        self.inputs = [each.clone() for each in example]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=HandCaptured.stream()):
            self.outputs = body(*self.inputs)
        torch.cuda.synchronize()
        ways: list[Callable[[Tensors], object]] = [self.copy_each]
        if len(example) > 1:
            ways.append(functools.partial(torch._foreach_copy_, self.inputs))
        self.copy_in = min(
            ways, key=lambda way: statistics.median(turn(lambda: way(example), 0.01))
        )

    def copy_each(self, inputs: Tensors) -> None:
        for buffer, given in zip(self.inputs, inputs, strict=True):
            buffer.copy_(given)

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        self.copy_in(inputs)
        self.graph.replay()
        return [each.clone() for each in self.outputs]


def node_time() -> float:
    """As `bench::node_time`."""

    def chain(x: Tensor, nodes: int = 500) -> Tensors:
        for _ in range(nodes):
            x.add_(1)
        return ()

    x = torch.zeros(1, device="cuda")
    chain(x, 1)
    return statistics.median(turn(HandCaptured(chain, (x,)).graph.replay)) / 500


def kernels_of(call: Callable[[], object], calls: int = 10) -> list[dict[str, Any]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            call()
            torch.cuda.synchronize()
    return [
        {"name": each.key, "launches": each.count / calls, "us": each.device_time_total / calls}
        for each in profile.key_averages()
        if each.device_type == torch.autograd.DeviceType.CUDA
    ]


def fingerprint(tensors: Sequence[Tensor]) -> list[list[float]]:
    """As `bench::fingerprint`."""
    return [each.flatten()[:: each.numel() // 256 | 1].double().tolist() for each in tensors]


def machine() -> Message:
    return {"card": torch.cuda.get_device_name(), "libtorch": torch.__version__.split("+")[0]}


def say(message: Message, to: TextIO = sys.stdout) -> None:
    print(json.dumps(message), file=to, flush=True)


def compete(
    results: Sequence[Tensor],
    call: Callable[[], object],
    calls: int = 1,
    to: TextIO = sys.stdout,
    **facts: float,
) -> None:
    """Reports the facts and `results`, and then obeys until its input ends."""
    say({**machine(), **facts, "fingerprint": fingerprint(results)}, to)
    commands: dict[str, Callable[[], Message]] = {
        "time": lambda: {"samples": turn(call, calls=calls)},
        "probe": lambda: {"node_us": node_time()},
        "profile": lambda: {"kernels": kernels_of(call)},
    }
    for line in sys.stdin:
        say(commands[line.strip()](), to)
