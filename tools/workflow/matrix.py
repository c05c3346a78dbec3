"""The unit tests under other versions, compilers and instrumentation."""

from __future__ import annotations

import argparse
import dataclasses
import os
import shutil
from collections.abc import Sequence

import probe

from . import build, checks, results, setup, testing
from .shell import CACHE, StepError, say

NEWEST = "2.16"
CPU_INDEX = os.environ.get("CPU_TORCH_INDEX", "")  # a pip index with CPU-only wheels


@dataclasses.dataclass(frozen=True)
class Row:
    torch: str = ""  # a release series; empty means the libtorch that `tools/dev test` uses
    pip_args: tuple[str, ...] = (setup.HEADER_WHEELS,)
    compiler: str = ""
    standard: str = "c++20"
    cuda: str = "enabled"  # "disabled" also hides CUDA's headers from the compiler


ROWS = {
    "torch-2.10": Row("2.10", pip_args=()),  # built with CUDA 12.8
    **{f"torch-2.{minor}": Row(f"2.{minor}") for minor in range(12, int(NEWEST[2:]))},
    f"torch-{NEWEST}": Row(NEWEST, standard="c++23"),
    "cpu-only": Row("2.11", pip_args=("--index-url", CPU_INDEX), cuda="auto"),
    "no-cuda-headers": Row(cuda="disabled"),
    **{f"gcc-{release}": Row(compiler=f"g++-{release}") for release in range(12, 16)},
    "clang": Row(compiler="clang++"),
    "clang-c++23": Row(compiler="clang++", standard="c++23"),
}


def unit_options(options: argparse.Namespace, areas: Sequence[str] = ()) -> dict[str, str]:
    """With one job the tests are one translation unit, which a precompiled header only delays."""
    return {**build.test_options(options.jobs, areas), "b_pch": str(options.jobs > 1).lower()}


def libtorch_of(name: str) -> setup.Libtorch:
    row = ROWS[name]
    if not row.torch:
        return setup.libtorch()
    # Outside the checkout, as each takes gigabytes and never changes.
    return setup.libtorch_in(CACHE / name, [f"torch=={row.torch}.*", *row.pip_args])


def run_row(name: str, row: Row, options: argparse.Namespace) -> int:
    libtorch = libtorch_of(name)
    cxx = [row.compiler] if row.compiler else setup.compiler()
    settings = unit_options(options, options.area or ())
    settings |= {"cpp_std": row.standard, "cuda": row.cuda}
    if row.cuda == "disabled":
        settings["cpp_args"] = repr(checks.without_cuda_headers(cxx))
    return testing.build_and_run_unit_tests(build.Build(name, libtorch, settings, cxx), options)


def newest(options: argparse.Namespace) -> int:
    """Run the unit tests on the newest libtorch, as C++23."""
    return run_row(f"torch-{NEWEST}", ROWS[f"torch-{NEWEST}"], options)


def sanitizers(options: argparse.Namespace) -> int:
    """Run the non-GPU tests of the folders that analyse and decide under ASan and UBSan."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    areas = options.area or ["core", "trace", "program", "replay", "capture", "cache"]
    settings = {
        **unit_options(options, areas),
        "b_sanitize": "address,undefined",
        "b_lundef": "false",
    }
    target = build.Build("sanitizers", setup.libtorch(), settings)
    return testing.build_and_run_unit_tests(target, options)


def check(options: argparse.Namespace) -> int:
    """Run the unit tests on other libtorch releases and compilers; each takes minutes."""
    if unknown := set(options.rows) - set(ROWS):
        raise StepError(f"No row {', '.join(unknown)}; the rows are {', '.join(ROWS)}.")
    outcomes = []
    status: results.Status
    for name in options.rows or ROWS:
        row = ROWS[name]
        say(name)
        if row.compiler and not shutil.which(row.compiler):
            status, details = "skipped", f"{row.compiler} is not installed"
        elif "--index-url" in row.pip_args and not CPU_INDEX:
            status, details = "skipped", "CPU_TORCH_INDEX is not set"
        else:
            try:
                status = "failed" if run_row(name, row, options) else "passed"
                details = "see its tests above"
            except (StepError, probe.ProbeError) as error:
                print(error)
                status, details = "failed", "it could not be built; see above"
        outcomes.append(results.Outcome(status, name, details))
    say("Rows of the matrix")
    return results.summarize(outcomes)
