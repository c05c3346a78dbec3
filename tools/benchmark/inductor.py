"""Inductor as a contender: torch.compile with frozen weights and cudnn.benchmark.

The compiled function is captured by hand, so Python costs no more than the copies and the launch.
"""

import argparse
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
import torch._inductor.lowering  # Fills in `extern_kernels`.
from torch import Tensor, nn
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from torch._inductor.select_algorithm import extern_kernels

from workflow.shell import exclusive

from . import contender, twins
from .catalog import AUTOTUNED, INDUCTOR
from .contender import HandCaptured
from .twins import Tensors

AUTOTUNING = {
    "max_autotune": True,
    "coordinate_descent_tuning": True,
    "precompilation_timeout_seconds": 3600,  # No choice is given up because the cores are busy.
}
MODES: dict[str, dict[str, Any]] = {
    INDUCTOR: {"freezing": True},
    AUTOTUNED: {"freezing": True, **AUTOTUNING},
}
# What an expert would change, having timed both.
FASTER_WITH: dict[tuple[str, str], dict[str, Any]] = {
    ("decode", AUTOTUNED): {"freezing": False},
    ("mobilenet_v3", INDUCTOR): {"layout_optimization": False},  # Slows depthwise convolutions.
}


def compiled(module: nn.Module, options: dict[str, Any]) -> Callable[..., Any]:
    torch._inductor.config.freezing = options["freezing"]  # Dynamo reads it before the options.
    if options.get("max_autotune") and any(isinstance(m, nn.Conv2d) for m in module.modules()):
        # cuDNN's convolutions may use TF32, so the products that stand in for them may too.
        torch.backends.cudnn.fp32_precision = "tf32"
        torch.backends.cuda.matmul.allow_tf32 = True
    function: Callable[..., Any] = torch.compile(module, options=options, dynamic=False)
    return function


def with_head_start(make_events: Callable[[int], object], samples: int) -> object:
    """Holds the GPU for about 2 ms, while the host enqueues the samples of a choice.

    A GPU that waits for the host adds the time of the launch, which a graph does not pay. On a busy
    host cuBLAS and cuDNN would then lose to Triton kernels that are slower but launch sooner.
    """
    events = make_events(samples)
    torch.cuda._sleep(4_000_000)
    return events


class Wrapped(functools.partial[Any]):
    """Calls a wrapper with the original function, and has that function's hash.

    An operator has the hash of its `_op`. With another hash, Inductor would not find its rules for
    the operator, and would give it contiguous operands, which makes a convolution much slower.
    """

    def __hash__(self) -> int:
        return hash(self.args[0])


@contextlib.contextmanager
def wrapping(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends each call of `owner.name` to `wrapper`, with that function as the first argument."""
    with mock.patch.object(owner, name, Wrapped(wrapper, getattr(owner, name))):
        yield


@contextlib.contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Many processes compile at once, but each must be alone on the GPU while it times a choice."""
    thread = threading.local()

    def alone(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(thread, "has_turn", False):  # This very call may be what is being timed.
            return function(*args, **kwargs)
        with exclusive(folder), mock.patch.object(thread, "has_turn", True, create=True):
            result = function(*args, **kwargs)
            torch.cuda.synchronize()
            return result

    def time_choice(timer: Callable[..., Any], choice: Any, *args: Any, **kwargs: Any) -> Any:
        choice()  # A first call may compile for many seconds, which the others need not wait for.
        return alone(timer, choice, *args, **{"benchmark_iters": 25, **kwargs})

    with (
        wrapping(benchmarker, "benchmark_gpu", time_choice),
        wrapping(benchmarker, "get_event_pairs", with_head_start),
        # cuDNN times its algorithms in a convolution's first call.
        wrapping(extern_kernels, "convolution", alone),
        wrapping(torch.ops.aten.convolution_backward.default, "_op", alone),
    ):
        yield


class Inference:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        torch.set_grad_enabled(False)
        module, self.random_inputs = twins.inference(name, "cuda")
        self.compiled = compiled(module, options)

    def body(self, *inputs: Tensor) -> Tensors:
        outputs = self.compiled(*inputs)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

    def results(self, graph: HandCaptured, batch: Tensors) -> list[Tensor]:
        return graph(batch)


class Training:
    """Forward and backward are compiled, and AdamW is libtorch's fused kernel."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        module, self.random_inputs = twins.training(name, "cuda")
        self.compiled = compiled(module, options | {"freezing": False})
        self.initial = {each: each.detach().clone() for each in module.parameters()}
        self.optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True, capturable=True)

    def body(self, *batch: Tensor) -> Tensors:
        self.optimizer.zero_grad()
        loss = self.compiled(*batch)
        loss.backward()
        self.optimizer.step()
        return (loss.detach(),)

    def results(self, graph: HandCaptured, batch: Tensors) -> list[Tensor]:
        """The first losses and their fall, from the state before the warm-up."""
        for parameter, initial in self.initial.items():
            parameter.detach().copy_(initial)
            torch._foreach_zero_(list(self.optimizer.state[parameter].values()))
        losses = torch.stack([graph(batch)[0] for _ in range(64)])
        return [losses, losses - losses[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["inference", "networks", "training"])
    parser.add_argument("workload")
    parser.add_argument("contender", choices=MODES)
    parser.add_argument("folder", type=Path, help="one that all such processes share")
    args = parser.parse_args()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Inductor's compilers inherit it.
    torch.set_num_threads(1)
    # Inductor's workers use torch's ptxas. With Triton's own, this process would miss their cache,
    # and compile every choice again, one by one.
    _set_triton_ptxas_path()

    options = MODES[args.contender] | FASTER_WITH.get((args.workload, args.contender), {})
    subject = (Training if args.part == "training" else Inference)(args.workload, options)
    with torch.device("cuda"):
        batches = contender.seeded_batches(subject.random_inputs)
    # Loads cuBLAS and cuDNN, which is no part of the set-up, and need not wait for a turn.
    square = torch.ones(1, 1, 8, 8, device="cuda")
    torch.conv2d(square @ square, square)
    torch.backends.cudnn.benchmark = True
    start = time.monotonic()
    with taking_turns(args.folder):
        for _ in range(3):
            subject.body(*batches[-1])
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    seconds = time.monotonic() - start
    contender.say({}, answers)

    if not sys.stdin.readline():
        return
    graph = HandCaptured(subject.body, batches[-1])
    results = subject.results(graph, batches[0])
    rotation = itertools.cycle(batches)
    contender.compete(results, lambda: graph(next(rotation)), to=answers, seconds=seconds)


if __name__ == "__main__":
    main()
