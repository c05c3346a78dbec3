"""Checks that read the sources without building them."""

from __future__ import annotations

import argparse
import functools
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import probe
from benchmark.suites import PROGRAMS

from . import setup
from .shell import BUILD, ROOT, Word, run, run_all, sources

CPP_FOLDERS = ("include", "tests", "examples", "docs", "tools")
PYTHON_SETTINGS = "tools/pyproject.toml"
WARNINGS = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")
SEPARATE = "-DREPRISE_SEPARATE_COMPILATION"
INCLUDES_AND_CONDITIONS = re.compile(
    r"(?m)^\s*#\s*(?:include|if|ifdef|ifndef|elif|else|endif)\b(?:.*\\\n)*.*"
)


def flags(findings: probe.Findings, standard: str = "c++20") -> list[str]:
    folders = [f"-I{ROOT / 'include'}", f"-I{ROOT / 'tests'}"]
    return [f"-std={standard}", *WARNINGS, *folders, *findings.compile_args]


def units(name: str, benchmarks: bool = True) -> dict[str, list[Word]]:
    """Two translation units that hold all the project's code, so that libtorch is parsed twice
    and not fifty times. One has separate compilation and one has not. Gives the compiler
    arguments for each."""
    directory = BUILD / name
    directory.mkdir(parents=True, exist_ok=True)

    tests = directory / "tests.cpp"
    tests.write_text("".join(f'#include "{p}"\n' for p in sources(["tests"], "*_test.cpp")))

    # Each program goes into a namespace. Its includes come first, so inside they do nothing.
    headers = sorted((ROOT / "include/reprise").glob("*.hpp"))
    lines = [f'#include "{header}"' for header in headers if header.name != "impl.hpp"]
    folders = ["examples", PROGRAMS] if benchmarks else ["examples"]
    files = [file for folder in folders for file in (ROOT / folder).glob("*.cpp")]
    for file in sorted(files):
        lines += INCLUDES_AND_CONDITIONS.findall(file.read_text())
    for file in sorted(files):
        lines += [f"namespace {file.parent.name}_{file.stem} {{", f'#include "{file}"', "}"]
    programs = directory / "programs.cpp"
    programs.write_text("\n".join(lines) + "\n")

    doctest = [f"-isystem{path}" for path in [setup.doctest_path(setup.compiler())] if path]
    local = [f"-iquote{ROOT / folder}" for folder in folders]
    return {
        "tests": [tests, SEPARATE, "-include", ROOT / "tools/impl.cpp", *doctest],
        # Only the global main() may end without a return.
        "headers, examples and benchmarks": [programs, *local, "-Wno-return-type"],
    }


def parse(parts: Mapping[str, Sequence[Word]], arguments: Sequence[str]) -> None:
    command = functools.partial(run, *setup.compiler(), "-fsyntax-only", *arguments, quiet=True)
    run_all({title: functools.partial(command, *unit) for title, unit in parts.items()})


def cxx23(_: argparse.Namespace) -> None:
    """Compile headers, examples, benchmarks and the bridge as C++23, with warnings as errors."""
    parts = units("cxx23")
    del parts["tests"]  # The `newest` stage builds and runs them as C++23.
    libtorch = setup.libtorch()
    parse(parts, [*flags(libtorch.findings, "c++23"), *with_bridge(libtorch)])


def with_bridge(libtorch: setup.Libtorch) -> list[str]:
    """The arguments that add the Python bridge to a translation unit, if its headers are there."""
    code = "import sysconfig; print(sysconfig.get_path('include'))"
    python_headers = Path(run(libtorch.python, "-c", code, quiet=True).strip())
    needed = [python_headers / "Python.h", Path(libtorch.findings.root, "lib/libtorch_python.so")]
    if not all(path.exists() for path in needed):
        return []
    return [f"-isystem{python_headers}", f"-include{ROOT / 'tools/bridge/bridge.cpp'}"]


def without_cuda_headers(cxx: Sequence[str]) -> list[str]:
    """The compiler's own search path, less any folder into which CUDA's headers were linked."""
    command = [*cxx, "-E", "-v", "-xc++", os.devnull]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    search_path = log.partition("<...> search starts here:")[2].partition("End of search list")[0]
    folders = [Path(line.strip()) for line in search_path.strip().splitlines()]
    kept = [
        f for f in folders if not (f / "cuda_runtime_api.h").exists() or (f / "stdio.h").exists()
    ]
    return ["-nostdinc", *(f"-idirafter{folder}" for folder in kept)]


def no_cuda(_: argparse.Namespace) -> None:
    """Compile everything with no CUDA header in reach."""
    findings = probe.probe(setup.libtorch().findings.root, "disabled")
    arguments = [*flags(findings), *without_cuda_headers(setup.compiler())]
    parse(units("no-cuda", benchmarks=False), arguments)  # They time a hand-written graph.


def tidy(_: argparse.Namespace) -> None:
    """Run clang-tidy, with Clang's own warnings, on headers, tests, examples and benchmarks."""
    tool = [setup.tool("clang-tidy"), "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    # doctest's macros use __COUNTER__, which Clang counts as an extension.
    arguments = [*flags(setup.libtorch().findings), "-Wno-c2y-extensions"]
    steps = {
        title: functools.partial(run, *tool, file, "--", *arguments, *extra, quiet=True)
        for title, (file, *extra) in units("tidy").items()
    }
    run_all(steps)


def cpp_files() -> list[Path]:
    return [path.relative_to(ROOT) for path in sources(CPP_FOLDERS, "*.hpp", "*.cpp", "*.cu")]


def reformat(_: argparse.Namespace) -> None:
    """Format all C++ and Python in place."""
    run(setup.tool("clang-format"), "-i", *cpp_files())
    run(setup.tool("ruff"), "format", "--config", PYTHON_SETTINGS)


def lint(_: argparse.Namespace) -> None:
    """Check formatting, and run ruff on all Python and mypy on all of it but the tests."""
    ruff = setup.tool("ruff")
    commands: dict[str, list[Word]] = {
        "clang-format": [setup.tool("clang-format"), "--dry-run", "--Werror", *cpp_files()],
        "ruff format": [ruff, "format", "--check", "--config", PYTHON_SETTINGS],
        "ruff check": [ruff, "check", "--config", PYTHON_SETTINGS],
        "mypy": [setup.tool("mypy"), "--config-file", PYTHON_SETTINGS],
    }
    run_all({name: functools.partial(run, *words, quiet=True) for name, words in commands.items()})
