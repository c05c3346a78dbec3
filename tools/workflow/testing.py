"""Translates the options of `tools/dev test` into a call of `meson test`."""

from __future__ import annotations

import argparse
import fnmatch
import glob
import os
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from . import results
from .build import UNIT_TESTS, Build
from .shell import CORES, StepError, run

GPU_PROCESSES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other option goes to `meson test`."
    parser.set_defaults(forwards=True)
    parser.add_argument("--gpu", action="store_true", help="count a skipped GPU test as a failure")
    parser.add_argument(
        "--sanitize",
        action="store_true",
        help="also run the staging and kernel tests under compute-sanitizer",
    )
    parser.add_argument(
        "--filter",
        action="append",
        default=[],
        help='run tests whose "area/file.cpp: name" contains this; * is a wildcard; repeatable',
    )
    parser.add_argument(
        "--exclude", action="append", default=[], help="leave out tests that match this"
    )
    parser.add_argument(
        "--area", action="append", help="build only this folder of tests/; repeatable"
    )
    parser.add_argument("-j", "--jobs", type=int, default=CORES, help="processes at once")


def is_selected(name: str, options: argparse.Namespace) -> bool:
    def matches(patterns: list[str]) -> bool:
        return any(fnmatch.fnmatch(name, f"*{pattern}*") for pattern in patterns)

    return matches(options.filter or [""]) and not matches(options.exclude)


def unit_test_processes(program: Path, options: argparse.Namespace) -> dict[str, set[str]]:
    """The Meson tests that have a selected case, each with the doctest suites of those cases."""
    listing = run(program, "--list-test-cases", "--reporters=xml", quiet=True)
    processes = defaultdict(set)
    for case in ElementTree.fromstring(listing).iter("TestCase"):
        file = "/".join(Path(case.attrib["filename"]).parts[-2:])
        name, suite = case.attrib["name"], case.get("testsuite", "")
        if is_selected(f"{file}: {name}", options):
            process = f"{file} - {name.replace(':', '_')}" if suite == "gpu-isolated" else file
            processes[process].add(suite)
    return processes


def selected_tests(build: Build, options: argparse.Namespace, unit_only: bool) -> list[str]:
    """The names of the Meson tests to run. Within each, unit_tests picks the cases itself."""
    tests = build.tests()
    others = [] if unit_only else [name for name in tests if "unit" not in tests[name]]
    names = [name for name in others if is_selected(name, options)]
    if not any("unit" in suites for suites in tests.values()):
        return names

    # Meson refuses a name that it does not know, so no case can be left out unnoticed.
    processes = unit_test_processes(build.directory / UNIT_TESTS, options)
    names += processes
    if not build.has_gpu():
        return names

    if options.sanitize and not any("memcheck" in suites for suites in tests.values()):
        raise StepError("--sanitize needs compute-sanitizer on PATH, and tests for it to run.")
    on_gpu = [name for name, suites in processes.items() if suites & {"gpu", "gpu-isolated"}]
    variants = ["expandable", "memcheck"] if options.sanitize else ["expandable"]
    second_runs = (f"{name} [{variant}]" for name in on_gpu for variant in variants)
    return names + [name for name in second_runs if name in tests]


def run_tests(build: Build, options: argparse.Namespace, unit_only: bool = False) -> int:
    """Runs tests that are already built, and prints how many cases passed."""
    names = [glob.escape(name) for name in selected_tests(build, options, unit_only)]
    if not names:
        return results.summarize([])

    setup = "sanitize" if options.sanitize else "default"
    jobs = min(options.jobs, GPU_PROCESSES) if build.has_gpu() else options.jobs
    # The tests of one run share a kernel store. An earlier one could hide a change of a check.
    store = (build.directory / "kernel-store").resolve()
    shutil.rmtree(store, ignore_errors=True)
    env = {
        **os.environ,
        **build.env,
        "REPRISE_CACHE": str(store),
        "REPRISE_TEST_REQUIRE_GPU": "1" if options.gpu else "",
        "REPRISE_TEST_FILTER": "\n".join(options.filter),
        "REPRISE_TEST_EXCLUDE": "\n".join(options.exclude),
    }
    log = build.directory / f"meson-logs/testlog-{setup}.json"
    log.unlink(missing_ok=True)
    command = [build.meson, "test", "--no-rebuild", "--print-errorlogs", f"--setup={setup}"]
    command += [f"--num-processes={jobs}", *options.rest, "--", *names]
    status = subprocess.call(command, cwd=build.directory, env=env)
    return max(results.summarize(results.read(log)), status) if log.exists() else status


def build_and_run_unit_tests(build: Build, options: argparse.Namespace) -> int:
    build.compile([UNIT_TESTS], options.jobs)
    return run_tests(build, options, unit_only=True)
