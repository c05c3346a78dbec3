"""Meson builds under build/, and their tests."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import bridge
import probe
import run_tests

from . import setup
from .shell import BUILD, ROOT, StepError, run, say, succeeds

LONGEST_TEST = 900  # seconds, for a test to which Meson gives no limit
UNOPTIMIZED = {"debug": "false", "optimization": "0"}
OPTIMIZED = {"debug": "false", "optimization": "2", "b_ndebug": "true", "tests": "disabled"}


def fast_linker(cxx: Sequence[str]) -> dict[str, str]:
    """GNU ld takes seconds to read libtorch's symbols, for every program."""
    linkers = (name for name in ("mold", "lld", "gold") if shutil.which(f"ld.{name}"))
    usable = (name for name in linkers if succeeds(*cxx, f"-fuse-ld={name}", "-Wl,--version"))
    linker = os.environ.get("CXX_LD") or next(usable, None)
    return {"CXX_LD": linker} if linker else {}


class Build:
    """A configured build folder. It is kept between runs, so only what changed is rebuilt."""

    def __init__(
        self,
        name: str,
        libtorch: setup.Libtorch,
        options: Mapping[str, str],
        cxx: Sequence[str] = (),
    ) -> None:
        self.directory = BUILD / name
        self.meson, self.ninja = setup.tool("meson"), setup.tool("ninja")
        # Naming the compiler also keeps Meson from adding ccache, which gains nothing on top of a
        # precompiled header and preprocesses libtorch for every file.
        cxx = cxx or setup.compiler()
        toolchain = {"CXX": shlex.join(cxx), **fast_linker(cxx)}
        self.env = {**libtorch.env, **toolchain, "NINJA": self.ninja}
        options = {
            "libtorch": libtorch.findings.root,
            "toolkits": repr(libtorch.cuda_paths),
            **options,
        }
        if options.get("tests") == "enabled":
            options["doctest_path"] = setup.doctest_path(cxx)

        # Meson reads the compiler from the environment only once.
        record = self.directory / "toolchain.json"
        if not record.exists() or json.loads(record.read_text()) != toolchain:
            shutil.rmtree(self.directory, ignore_errors=True)
        found = libtorch.findings
        self.has_cuda = found.has_cuda and options.get("cuda") != "disabled"
        say(f"Configuring build/{name} with libtorch {found.version} in {found.root}")
        if not found.has_cuda:
            say(f"No CUDA graphs: {found.no_cuda_reason}")
        settings = [f"-D{key}={value}" for key, value in options.items()]
        command = [self.meson, "setup", "--reconfigure", str(self.directory), *settings]
        run(*command, env=self.env, quiet=True)
        record.write_text(json.dumps(toolchain))

    def compile(self, targets: Sequence[str], jobs: int = run_tests.CORES) -> None:
        run(self.ninja, "-C", self.directory, f"-j{jobs}", "-k0", *targets, env=self.env)

    def introspect(self, subject: str) -> Any:
        return json.loads(run(self.meson, "introspect", f"--{subject}", self.directory, quiet=True))

    def unbuilt_programs(self) -> set[Path]:
        """After a failed build these are missing or, worse, left from an earlier one."""

        def is_current(path: Path) -> bool:
            plan = run(
                self.ninja, "-nC", self.directory, path.relative_to(self.directory), quiet=True
            )
            return "no work to do" in plan

        targets = (t for t in self.introspect("targets") if t["type"] == "executable")
        return {path for t in targets if not is_current(path := Path(t["filename"][0]))}

    def has_gpu(self) -> bool:
        return self.has_cuda and bool(probe.gpu_architectures())

    def bridge_targets(self) -> list[str]:
        """The Python bridge, unless there is no GPU, it cannot be built, or PYTHONPATH has it."""
        declared = any(target["name"] == bridge.MODULE for target in self.introspect("targets"))
        return [bridge.TARGET] if declared and self.has_gpu() and not bridge.find() else []

    def unit_test(self, options: argparse.Namespace, use_gpu: bool = True) -> int:
        """Builds and runs only the doctest program."""
        self.compile(["tests/unit_tests"], options.jobs)
        has_gpu = use_gpu and self.has_gpu()
        jobs = run_tests.doctest_jobs(str(self.directory / "tests/unit_tests"), options, has_gpu)
        return run_tests.summarize(run_tests.run_jobs(jobs, options, has_gpu))

    def test(self, options: argparse.Namespace, programs: Sequence[str] = ()) -> int:
        """Builds and runs the tests. What fails to build is a failure, and the rest still runs."""
        outcomes = []
        stale: set[Path] = set()
        targets = ["all", "meson-test-prereq", *programs]
        with_bridge = (test for test in self.introspect("tests") if "bridge" in suites_of(test))
        if any(run_tests.selected(test["name"], options) for test in with_bridge):
            targets += self.bridge_targets()
        try:
            self.compile(targets, options.jobs)
        except StepError as error:
            outcomes.append(run_tests.Outcome("failed", "the build", details=str(error)))
            stale = self.unbuilt_programs()

        has_gpu = self.has_gpu()
        os.environ.update(self.env)
        together: list[run_tests.Job] = []
        alone: list[run_tests.Job] = []
        for test in self.introspect("tests"):
            suites = suites_of(test)
            if stale.intersection(self.directory / word for word in test["cmd"]):
                outcomes.append(run_tests.Outcome("failed", test["name"], details="not built"))
            elif "doctest" in suites:
                together += run_tests.doctest_jobs(
                    str(self.directory / test["cmd"][-1]), options, has_gpu
                )
            elif run_tests.selected(test["name"], options):
                job = run_tests.Command(
                    test["name"],
                    test["cmd"],
                    max(test["timeout"] or LONGEST_TEST, options.timeout),
                    needs_gpu="gpu" in suites,
                    env=test["env"],
                    cwd=test["workdir"] or str(self.directory),
                )
                (together if test["is_parallel"] else alone).append(job)

        # The longest allowed start first.
        together.sort(key=lambda job: -job.timeout)
        outcomes += run_tests.run_jobs(together, options, has_gpu)
        for single in alone:
            outcomes += run_tests.run_jobs([single], options, has_gpu)
        return run_tests.summarize(outcomes)


def suites_of(test: Mapping[str, Any]) -> set[str]:
    return {suite.partition(":")[2] for suite in test["suite"]}


def programs(folder: str) -> list[str]:
    return [f"{folder}/{source.stem}" for source in sorted((ROOT / folder).glob("*.cpp"))]


def test_options(jobs: int, areas: Sequence[str] = (), werror: bool = True) -> dict[str, str]:
    return {
        **UNOPTIMIZED,
        "tests": "enabled",
        "test_areas": repr(list(areas)),
        "test_groups": str(jobs),
        "werror": str(werror).lower(),
    }
