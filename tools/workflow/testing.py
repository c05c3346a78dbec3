"""Translates the options of `tools/dev test` into a call of `meson test`."""

from __future__ import annotations

import argparse
import fnmatch
import glob
import os
import subprocess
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
    parser.add_argument("-j", "--jobs", type=int, default=CORES, help="processes at once")


def is_selected(name: str, options: argparse.Namespace) -> bool:
    def matches(patterns: list[str]) -> bool:
        return any(fnmatch.fnmatch(name, f"*{pattern}*") for pattern in patterns)

    return matches(options.filter or [""]) and not matches(options.exclude)


def files_with_selected_cases(program: Path, options: argparse.Namespace) -> set[str]:
    """Each file is given as "area/file.cpp"."""
    listing = run(program, "--list-test-cases", "--reporters=xml", quiet=True)
    files = set()
    for case in ElementTree.fromstring(listing).iter("TestCase"):
        file = "/".join(Path(case.attrib["filename"]).parts[-2:])
        if is_selected(f"{file}: {case.attrib['name']}", options):
            files.add(file)
    return files


def run_tests(build: Build, options: argparse.Namespace, unit_only: bool = False) -> int:
    """Runs tests that are already built, and prints how many cases passed."""
    has_gpu = build.has_gpu()
    tests = build.tests()
    if options.sanitize and not any("memcheck" in suites for suites in tests.values()):
        raise StepError("--sanitize needs compute-sanitizer on PATH, and tests for it to run.")

    has_unit_tests = any("unit" in suites for suites in tests.values())
    program = build.directory / UNIT_TESTS
    files = files_with_selected_cases(program, options) if has_unit_tests else set()

    def is_wanted(name: str, suites: set[str]) -> bool:
        if "unit" not in suites:
            return not unit_only and is_selected(name, options)
        if "expandable" in suites and not has_gpu:
            return False
        if "memcheck" in suites and not options.sanitize:
            return False
        # The name starts with the file. The program itself picks the cases within that file.
        return name.split()[0] in files

    names = [glob.escape(name) for name, suites in tests.items() if is_wanted(name, suites)]
    if not names:
        return results.summarize([])

    setup = "sanitize" if options.sanitize else "default"
    jobs = min(options.jobs, GPU_PROCESSES) if has_gpu else options.jobs
    env = {
        **os.environ,
        **build.env,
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
