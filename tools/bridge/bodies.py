"""`reprise::graphed` for a body that is written in Python.

For example:

    net = Graphed(lambda x: [model(x)], fast=True, freeze=True)
    (y,) = net(x)
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from . import MODULE

# `bridge.find` must have found it. It is imported after torch, whose libraries it needs.
native = importlib.import_module(MODULE)


@dataclass(frozen=True)
class Report:
    """A part of `reprise::Report`. The defaults stand for a body that has no graph."""

    text: str = ""
    """The whole report, as C++ prints it."""
    notes: Sequence[str] = ()
    fused: bool = False
    fast: bool = False
    breaks: bool = False


class Graphed:
    """The body takes tensors and returns a list of them.

    The body must not refer to this object: Python cannot collect a cycle that passes through C++.
    A `recheck` of None leaves that option at reprise's default.
    """

    def __init__(
        self,
        body: Callable[..., Sequence[Tensor]],
        *,
        fast: bool = False,
        freeze: bool = False,
        recheck: int | None = None,
    ) -> None:
        self.native = native.Graphed(body, fast, freeze, recheck)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """An error of reprise's is a RuntimeError whose text starts with the error's code."""
        results: list[Tensor] = self.native(inputs)
        return results

    def report(self) -> Report:
        """The report of the graph that was used last."""
        return Report(**self.native.report())

    def stats(self) -> dict[str, int]:
        """Some counters of `reprise::GraphedStats`, by name."""
        counters: dict[str, int] = self.native.stats()
        return counters
