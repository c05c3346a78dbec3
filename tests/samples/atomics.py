"""Tells which samples add in no fixed order, so that their last places vary from run to run."""

import re
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

WITH_OWN_ATOMICS = re.compile(
    r"""index_add | index_reduce | index_put | index_copy | scatter | ^put | _unsafe_masked
    | bincount | hist | cumsum | cumulative | grid_sampl | interpolate | upsample | [Ee]mbedding
    | unpool | max_pool3d | MaxPool3d | [aA]daptive | conv_transpose | ConvTranspose
    | ctc | CTC | NLLLoss | nll_loss | [cC]ross_?[eE]ntropy
    | ReflectionPad | ReplicationPad | pad\.reflect | pad\.replicate
    """,
    re.VERBOSE,
)
"""The names of the operators and modules whose own kernels add atomically."""

ATOMIC_SUMS = {"scatter_add", "index_add"}
"""Other operators are made of these, as the backward passes of `gather` and `cummin` are."""


class AtomicSumFinder(TorchDispatchMode):
    """Watches the operators that run while it is entered, those of a backward pass included."""

    found = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.found |= operator.overloadpacket.__name__.removesuffix("_") in ATOMIC_SUMS
        return operator(*args, **(kwargs or {}))


def adds_atomically(name: str, run_eagerly: Callable[[], object]) -> bool:
    """Repeating the run cannot show this, since a small sum usually comes in the same order."""
    if WITH_OWN_ATOMICS.search(name):
        return True
    with AtomicSumFinder() as finder:
        run_eagerly()
    return finder.found
