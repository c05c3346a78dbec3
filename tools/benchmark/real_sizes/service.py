"""What the two kinds of process share. schedule.py describes the dialogue that they hold."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from .. import contender
from ..contender import HandCaptured
from ..contest import Message
from . import models

SECONDS_OF_TIMING = 0.3


@dataclass(frozen=True)
class Prepared:
    """A contender that is ready to be timed."""

    call: Callable[[], Sequence[Tensor]]
    facts: Message = field(default_factory=dict)


def parser_with_workload(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=models.MODELS)
    parser.add_argument("folder", type=Path, help="one that all such processes share")
    return parser


def load(workload: str) -> models.Model:
    """Sets the process up, and builds the model on the GPU."""
    torch.set_num_threads(1)
    # A second stream would slow every graph, so all work goes to the one that can be captured.
    torch.cuda.set_stream(HandCaptured.stream())
    model = models.build(workload, "cuda")
    # Loads cuBLAS and cuDNN now, so that no other process has to wait for that.
    square = torch.ones(1, 1, 8, 8, device="cuda")
    torch.conv2d(square @ square, square)
    torch.backends.cudnn.benchmark = True
    return model


def captured_by_hand(model: models.Model, **facts: float) -> Prepared:
    """The model must have been warmed up."""
    graph = HandCaptured(lambda *inputs: tuple(model.body(*inputs)), model.inputs)
    return Prepared(lambda: graph(model.inputs), facts)


def distance(found: Tensor, eager: Tensor) -> float:
    """The norm of the difference, relative to that of eager's result."""
    if found.shape != eager.shape:
        raise ValueError(f"its result has shape {list(found.shape)}, not {list(eager.shape)}")
    return float((found.float() - eager.float()).norm() / eager.float().norm())


class Service:
    """Make it first: from then on, whatever libraries print goes to the standard error."""

    def __init__(self) -> None:
        self.answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self.prepared: dict[str, Prepared] = {}

    def run(self, prepare: Callable[[str], Prepared], eager: Tensor) -> None:
        """Says that the workload is loaded, and then obeys until its input ends."""

        def facts_of(name: str) -> Message:
            prepared = self.prepared[name] = prepare(name)
            (result,) = prepared.call()
            return {**contender.machine(), **prepared.facts, "distance": distance(result, eager)}

        def samples_of(name: str) -> Message:
            return {"samples": contender.turn(self.prepared[name].call, SECONDS_OF_TIMING)}

        def kernels_of(name: str) -> Message:
            return {"kernels": contender.kernels_of(self.prepared[name].call)}

        commands = {"prepare": facts_of, "time": samples_of, "profile": kernels_of}
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        contender.say({}, self.answers)
        for line in sys.stdin:
            command, _, name = line.strip().partition(" ")
            try:
                answer = commands[command](name)
            except Exception:  # The process's other contenders may still work.
                answer = {"failure": traceback.format_exc()[-2000:].strip()}
            contender.say(answer, self.answers)
