"""Imports PyTorch's databases of test inputs, `op_db` and `module_db`, without starting CUDA.

The import takes many seconds, so it is done once and the workers are forked afterwards. A fork
cannot use the GPU if its parent has started CUDA.
"""

import importlib.util
import sys
import types
import unittest
from typing import Any
from unittest import mock

import torch

# PyTorch asks numba whether there is a GPU, and that starts CUDA.
sys.modules["numba"] = None

if importlib.util.find_spec("expecttest") is None:
    # PyTorch derives its TestCase from this package's, but the samples use neither class.
    sys.modules["expecttest"] = types.ModuleType("expecttest")
    sys.modules["expecttest"].TestCase = unittest.TestCase

with mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0):
    from torch.testing._internal import common_methods_invocations, common_modules
    from torch.testing._internal.opinfo import core

# PyTorch's wrapper seeds the generators inside a random operator. Here the calls are seeded.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

MODULE_SUFFIX = ":module"
ENTRIES: dict[str, Any] = {
    **{info.full_name: info for info in common_methods_invocations.op_db},
    **{info.name + MODULE_SUFFIX: info for info in common_modules.module_db},
}
"""Each operator's OpInfo and each module's ModuleInfo, by name."""


def names_for(device: str) -> list[str]:
    return [name for name in ENTRIES if device == "cuda" or not name.startswith("jiterator")]


def is_module(name: str) -> bool:
    return name.endswith(MODULE_SUFFIX)


def is_pointwise_or_reduction(name: str) -> bool:
    classes = (core.UnaryUfuncInfo, core.BinaryUfuncInfo, core.ReductionOpInfo)
    return isinstance(ENTRIES[name], classes)
