"""Uses what the machine has, and installs the rest into .venv."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Sequence
from pathlib import Path

import probe

from .shell import ROOT, VENV, StepError, exclusive, run, say, succeeds

DOCTEST_URL = "https://raw.githubusercontent.com/doctest/doctest/v2.4.12/doctest/doctest.h"
# What the CUDA 13 wheels that torch depends on leave out; torch decides the version.
HEADER_WHEELS = "cuda-toolkit[crt,cccl]"
OLDEST_DOCTEST = (2, 4, 8)
OLDEST_TOOLS = {"meson": (1, 4), "ninja": (1, 10), "cmake": (3, 19)}
PINS = dict(re.findall(r"(?m)^([\w-]+)==(.+)$", (ROOT / "tools/requirements.txt").read_text()))


def site_packages(venv: Path) -> list[Path]:
    return sorted(venv.glob("lib/python3*/site-packages"))


def pip_install(requirements: Sequence[str], venv: Path = VENV) -> None:
    with exclusive(venv):
        if not (venv / "bin/pip").exists():
            say(f"Creating {venv}")
            run(sys.executable, "-m", "venv", venv)
        say(f"Installing {' '.join(requirements)} into {venv}")
        run(venv / "bin/python", "-m", "pip", "install", "--no-compile", *requirements)


def tool(name: str) -> str:
    """Any build tool that is recent enough, but only the pinned checker, as verdicts vary."""
    folders = (VENV / "bin", None, Path(sys.executable).parent)
    for path in filter(None, (shutil.which(name, path=folder) for folder in folders)):
        try:
            version = re.search(r"(\d+)\.(\d+)\.\d+", run(path, "--version", quiet=True))
        except StepError:
            continue
        if version and name in OLDEST_TOOLS:
            if (int(version[1]), int(version[2])) >= OLDEST_TOOLS[name]:
                return path
        elif version and version[0] == PINS[name]:
            return path
    pip_install([f"{name}=={PINS[name]}"])
    return str(VENV / "bin" / name)


def compiler() -> list[str]:
    words = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(words[0]):
        raise StepError(f"No C++ compiler `{words[0]}`. Install GCC 12 or later, or set CXX.")
    return words


@dataclasses.dataclass(frozen=True)
class Libtorch:
    findings: probe.Findings
    python: Path  # runs the tests' scripts; it has torch wherever libtorch came from a wheel
    cuda_paths: list[str]

    @property
    def env(self) -> dict[str, str]:
        path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        return {"PATH": path, "LIBTORCH": self.findings.root}


def with_cuda_headers(root: Path, python: Path, venv: Path) -> Libtorch:
    """Installs the CUDA headers that are missing. Offline, it goes on without them."""

    def look(cuda: str) -> Libtorch:
        paths = [str(p) for p in site_packages(venv) if (p / "nvidia").is_dir()]
        return Libtorch(probe.probe(str(root), cuda, paths), python, paths)

    for _ in ("the runtime", "the other headers"):
        try:
            return look("enabled")
        except probe.ProbeError as error:
            if not error.wheels:
                break
            try:
                pip_install(error.wheels, venv)
            except StepError:
                say("CUDA's headers could not be installed")
                break
    return look("auto")


def libtorch_in(venv: Path, requirement: Sequence[str]) -> Libtorch:
    python = venv / "bin/python"
    if not python.exists() or not probe.python_torch(str(python), os.environ):
        pip_install(requirement, venv)
    return with_cuda_headers(site_packages(venv)[-1] / "torch", python, venv)


def libtorch() -> Libtorch:
    """LIBTORCH, else a libtorch that the probe finds, else the pinned release."""
    try:
        _, root = probe.find_libtorch("", os.environ)
    except probe.ProbeError:
        if os.environ.get("LIBTORCH"):
            raise
        return libtorch_in(VENV, [f"torch=={PINS['torch']}", HEADER_WHEELS])
    owners = [venv / "bin/python" for venv in root.parents if (venv / "pyvenv.cfg").exists()]
    return with_cuda_headers(root, owners[0] if owners else Path(sys.executable), VENV)


def fetch_doctest(header: Path) -> None:
    """From the distribution's package where there is one, which needs no root; else upstream."""
    say(f"Installing doctest into {header.parent}")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run("apt-get", "download", "doctest-dev", cwd=Path(scratch), quiet=True)
            run("dpkg", "--extract", *Path(scratch).glob("*.deb"), scratch, quiet=True)
            header.write_bytes(Path(scratch, "usr/include/doctest/doctest.h").read_bytes())
        except StepError:
            try:
                with urllib.request.urlopen(DOCTEST_URL, timeout=30) as reply:
                    header.write_bytes(reply.read())
            except OSError as error:
                raise StepError(
                    f"doctest is not installed and could not be downloaded ({error}). Install it "
                    "(Debian: doctest-dev), or set DOCTEST to the path of a doctest.h."
                ) from error


def stray_doctest() -> Path | None:
    """A doctest.h that is installed where the compiler does not look, if it is recent enough."""
    for prefix in (sys.prefix, "/usr/local", "/usr/include", "/opt"):
        for header in Path(prefix).rglob("doctest.h"):
            version = re.findall(r"#define DOCTEST_VERSION_[A-Z]+ (\d+)", probe.read(header))
            if tuple(map(int, version)) >= OLDEST_DOCTEST:
                return header
    return None


def doctest_path(cxx: Sequence[str]) -> str:
    """The folder to add for <doctest/doctest.h>; empty if the compiler finds it anyway."""
    named = os.environ.get("DOCTEST")
    include = ["-E", "-xc++", "-include", "doctest/doctest.h", os.devnull]
    if not named and succeeds(*cxx, *include):
        return ""
    if named and not os.path.isfile(named):
        raise StepError(f"DOCTEST is {named}, which is not a file; name doctest.h itself.")
    header = VENV / "include/doctest/doctest.h"
    with exclusive(VENV):
        header.parent.mkdir(parents=True, exist_ok=True)
        if named or not header.exists():
            if copy := named or stray_doctest():
                shutil.copy2(copy, header)
            else:
                fetch_doctest(header)
    return str(header.parents[1])
