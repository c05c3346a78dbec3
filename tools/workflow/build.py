"""Meson builds under build/."""

from __future__ import annotations

import json
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import bridge
import probe

from . import setup
from .shell import BUILD, CORES, ROOT, run, say, succeeds

UNIT_TESTS = "tests/unit_tests"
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
            "python": str(libtorch.python),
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

    def compile(self, targets: Sequence[str], jobs: int = CORES) -> None:
        run(self.ninja, "-C", self.directory, f"-j{jobs}", "-k0", *targets, env=self.env)

    def introspect(self, subject: str) -> Any:
        return json.loads(run(self.meson, "introspect", f"--{subject}", self.directory, quiet=True))

    def tests(self) -> dict[str, set[str]]:
        """The name of each Meson test, with its suites."""
        return {
            test["name"]: {suite.partition(":")[2] for suite in test["suite"]}
            for test in self.introspect("tests")
        }

    def has_gpu(self) -> bool:
        return self.has_cuda and bool(probe.gpu_architectures())

    def programs(self, folder: str) -> list[str]:
        """The targets for the .cpp files of a folder, less those that this libtorch cannot have."""
        declared = {target["name"] for target in self.introspect("targets")}
        names = (source.stem for source in sorted((ROOT / folder).glob("*.cpp")))
        return [f"{folder}/{name}" for name in names if name in declared]

    def bridge_targets(self) -> list[str]:
        """The Python bridge, unless there is no GPU, it cannot be built, or PYTHONPATH has it."""
        declared = any(target["name"] == bridge.MODULE for target in self.introspect("targets"))
        return [bridge.TARGET] if declared and self.has_gpu() and not bridge.find() else []


def test_options(jobs: int, areas: Sequence[str] = (), werror: bool = True) -> dict[str, str]:
    return {
        **UNOPTIMIZED,
        "tests": "enabled",
        "test_areas": repr(list(areas)),
        "test_groups": str(jobs),
        "werror": str(werror).lower(),
    }
