"""Builds, tests and checks reprise, installing into .venv whatever a command needs and lacks."""

from __future__ import annotations

import argparse
import functools
import shutil
import subprocess
import sys
import time
from collections.abc import Callable

import bench as benchmarks
import probe
from benchmark.suites import PROGRAMS

from . import build, checks, headers, matrix, packages, results, setup, testing
from .shell import ROOT, StepError, run, run_all, say

Command = Callable[[argparse.Namespace], int | None]


def run_example(options: argparse.Namespace) -> int:
    """Build the README's program, or another example, with optimization and run it."""
    # A single file is built sooner by itself.
    alone = {"b_pch": "false", "separate_compilation": "disabled"}
    target = build.Build("run", setup.libtorch(), {**build.OPTIMIZED, **alone})
    if f"examples/{options.example}" not in target.programs("examples"):
        if not (ROOT / f"examples/{options.example}.cpp").exists():
            raise StepError(f"There is no examples/{options.example}.cpp.")
        raise StepError("This example needs nativert, which only libtorch 2.10 and 2.11 have.")
    say(f"Compiling examples/{options.example}.cpp")
    target.compile([f"examples/{options.example}"])
    return subprocess.call([target.directory / "examples" / options.example, *options.rest])


def test(options: argparse.Namespace) -> int:
    """Build the tests and examples, and run the tests."""
    if options.gpu and not probe.gpu_architectures():
        return results.summarize([results.Outcome("failed", "--gpu", "the driver shows no GPU")])
    settings = build.test_options(options.jobs, options.area or (), options.werror)
    settings["cuda"] = "enabled" if options.gpu else "auto"
    if options.prebuilt:
        target = build.Build("prebuilt", setup.libtorch(), settings)
        shutil.copy(options.prebuilt, target.directory / build.UNIT_TESTS)
        return testing.run_tests(target, options, unit_only=True)

    target = build.Build("test", setup.libtorch(), settings)
    targets = ["all", "meson-test-prereq"]
    if not options.area and not options.filter:
        targets += target.programs("examples")
    if options.benchmarks and target.has_cuda:
        targets += target.programs(PROGRAMS)
    with_bridge = (name for name, suites in target.tests().items() if "bridge" in suites)
    if any(testing.is_selected(name, options) for name in with_bridge):
        targets += target.bridge_targets()
    try:
        target.compile(targets, options.jobs)
    except StepError as error:
        return results.summarize([results.Outcome("failed", "the build", str(error))])
    return testing.run_tests(target, options)


def bench(options: argparse.Namespace) -> int:
    """Build the chosen benchmarks with optimization, and hand the arguments to tools/bench.py."""
    chosen = benchmarks.parse(options.rest)
    libtorch = setup.libtorch()
    target = build.Build("bench", libtorch, build.OPTIMIZED)
    if not target.has_cuda:
        raise StepError("The benchmarks need a CUDA libtorch and CUDA's headers.")
    targets = [f"{PROGRAMS}/{name}" for name in chosen.selection.programs]
    if chosen.needs_bridge:
        targets += target.bridge_targets()
    if targets:
        target.compile(targets)
    script = [str(libtorch.python), str(ROOT / "tools/bench.py")]
    return subprocess.call([*script, "--build-dir", str(target.directory), *options.rest])


# The longest stages come first, so that the last ones to finish are short.
RELEASE_STAGES = {
    "test": ["--werror"],
    "newest": ["--jobs=1"],
    "tidy": [],
    "sanitizers": ["--jobs=1"],
    "headers": [],
    "packaging": [],
    "cxx23": [],
    "no-cuda": [],
    "lint": [],
}


def release(_: argparse.Namespace) -> None:
    """Run every check that a release has to pass without a GPU; it takes about half an hour."""
    begin = time.monotonic()
    # pip uses one core, so the other installs the second libtorch meanwhile.
    row = f"torch-{matrix.NEWEST}"
    run_all({"libtorch": setup.libtorch, row: functools.partial(matrix.libtorch_of, row)}, 2)
    outputs = {}

    def stage(name: str) -> None:
        outputs[name] = run(
            sys.executable, ROOT / "tools/dev", name, *RELEASE_STAGES[name], quiet=True
        )

    # Two at a time, because each has stretches that use one core: a download, a precompiled header.
    try:
        run_all({name: functools.partial(stage, name) for name in RELEASE_STAGES}, 2)
    finally:
        for name in sorted(outputs, key=lambda name: name == "test"):
            say(f"Output of {name}")
            print(outputs[name], end="")
        say(f"The checks took {(time.monotonic() - begin) / 60:.1f} minutes")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, action: Command, forwards: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=action.__doc__, description=action.__doc__, add_help=name != "bench"
        )
        command.set_defaults(action=action, forwards=forwards)
        return command

    command = add("run", run_example, forwards=True)
    command.add_argument("example", nargs="?", default="quickstart", help="another example")

    command = add("test", test)
    testing.add_arguments(command)
    command.add_argument("--werror", action="store_true", help="treat warnings as errors")
    command.add_argument("--benchmarks", action="store_true", help="also build the benchmarks")
    command.add_argument(
        "--prebuilt", metavar="PROGRAM", help="build nothing, and run only this copy of unit_tests"
    )

    add("bench", bench, forwards=True)
    add("format", checks.reformat)
    add("release", release)
    add("lint", checks.lint)
    add("tidy", checks.tidy)
    add("headers", headers.check)
    add("cxx23", checks.cxx23)
    add("no-cuda", checks.no_cuda)
    testing.add_arguments(add("sanitizers", matrix.sanitizers))
    testing.add_arguments(add("newest", matrix.newest))

    command = add("packaging", packages.check)
    command.add_argument("routes", nargs="*", help=f"any of: {', '.join(packages.ROUTES)}")
    command.add_argument("--gpu", action="store_true", help="insist that a graph is captured")

    command = add("matrix", matrix.check)
    command.add_argument("rows", nargs="*", help=f"any of: {', '.join(matrix.ROWS)}")
    testing.add_arguments(command)

    options, rest = parser.parse_known_args()
    if rest and not options.forwards:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.rest = rest
    return options


def main() -> int:
    options = parse()
    try:
        return options.action(options) or 0
    except (StepError, probe.ProbeError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
