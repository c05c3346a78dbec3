"""Uses reprise from outside the checkout in each way that docs/installing.md describes."""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from . import build, setup
from .shell import ROOT, StepError, Word, run, run_all

# What a release holds, as far as its users need it.
RELEASE = ("LICENSE", "meson.build", "meson.options", "conanfile.py")
RELEASE_FOLDERS = ("include", "tools", "tests", "examples")


class Trial:
    """A copy of the working tree and of tests/packaging, in a folder of their own."""

    def __init__(self, directory: Path, gpu: bool) -> None:
        self.directory = directory
        self.source = directory / "reprise"
        self.consumer = directory / "consumer"
        self.arguments = ["--gpu"] if gpu else []
        self.libtorch = setup.libtorch()
        self.cxx = setup.compiler()
        self.meson = setup.tool("meson")
        self.env = {
            **self.libtorch.env,
            **build.fast_linker(self.cxx),
            "CXX": shlex.join(self.cxx),
            "NINJA": setup.tool("ninja"),
        }
        for path in self.libtorch.cuda_paths:
            if Path(path) != Path(self.libtorch.findings.root).parent:
                self.env["CUDA_PATH"] = path  # headers that were installed apart from libtorch
        for folder in RELEASE_FOLDERS:
            shutil.copytree(ROOT / folder, self.source / folder)
        for file in RELEASE:
            shutil.copy(ROOT / file, self.source)
        shutil.copytree(ROOT / "tests/packaging", self.consumer)

    def run(self, *command: Word, cwd: Path | None = None) -> str:
        return run(*command, cwd=cwd or self.directory, env=self.env, quiet=True)

    def run_program(self, program: Path) -> None:
        """With no variable set at all: the program must find its libraries by itself."""
        print(self.run("env", "-i", program, *self.arguments), end="")

    def commit(self) -> None:
        identity = ["-c", "user.name=reprise", "-c", "user.email=reprise@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
            self.run("git", *command, cwd=self.source)

    def configure(self, *options: str) -> Path:
        directory = self.directory / "configured"
        self.run(self.meson, "setup", directory, self.source, "-Dtests=disabled", *options)
        return directory

    def install(self) -> Path:
        prefix = self.directory / "prefix"
        self.run(self.meson, "install", "-C", self.configure(f"--prefix={prefix}", "--libdir=lib"))
        shutil.rmtree(self.source)
        return prefix

    def build_with_wrap(self, wrap: str, *options: str) -> None:
        provides = "\n[provide]\ndependency_names = reprise, libtorch\n"
        (self.consumer / "subprojects").mkdir()
        (self.consumer / "subprojects/reprise.wrap").write_text(wrap + provides)
        directory = self.directory / "build"
        self.run(self.meson, "setup", directory, self.consumer, "--buildtype=plain", *options)
        commands = json.loads((directory / "compile_commands.json").read_text())
        tests = json.loads(self.run(self.meson, "introspect", "--tests", directory))
        if tests or len(commands) != 1 or "-Wextra" in commands[0]["command"]:
            raise StepError(f"The parent got reprise's tests or flags: {tests} {commands}")
        self.run(self.meson, "compile", "-C", directory)
        self.run_program(directory / "consumer")

    def build_by_hand(self, flags: str, clang_flags: str) -> None:
        program = self.directory / "program"
        macros = self.run(*self.cxx, "-dM", "-E", "-xc++", os.devnull)
        clang = re.search(r"__clang_major__ (\d+)", macros)
        words = shlex.split(f"{flags} {clang_flags}" if clang and int(clang[1]) >= 18 else flags)
        self.run(*self.cxx, "-std=c++20", self.consumer / "consumer.cpp", "-o", program, *words)
        self.run_program(program)


def wrap_git(trial: Trial) -> None:
    trial.commit()
    trial.arguments.append("--separate")
    wrap = f"[wrap-git]\nurl = {trial.source.as_uri()}\nrevision = HEAD\n"
    trial.build_with_wrap(wrap, "-Dreprise:separate_compilation=enabled")


def wrap_file(trial: Trial) -> None:
    trial.commit()
    directory = trial.configure()
    trial.run(trial.meson, "dist", "--no-tests", "-C", directory)
    (archive,) = directory.glob("meson-dist/*.tar.xz")
    trial.build_with_wrap(
        f"[wrap-file]\ndirectory = {archive.name.removesuffix('.tar.xz')}\n"
        f"source_url = {archive.as_uri()}\nsource_filename = {archive.name}\n"
        f"source_hash = {hashlib.sha256(archive.read_bytes()).hexdigest()}\n"
    )


def pkg_config(trial: Trial) -> None:
    trial.env["PKG_CONFIG_PATH"] = str(trial.install() / "lib/pkgconfig")
    ask = functools.partial(trial.run, "pkg-config", "reprise")
    trial.build_by_hand(ask("--cflags", "--libs"), ask("--variable=clang_args"))


def cmake(trial: Trial) -> None:
    tool, directory = setup.tool("cmake"), trial.directory / "build"
    prefixes = f"-DCMAKE_PREFIX_PATH={trial.install()};{trial.env.pop('LIBTORCH')}"
    ninja = f"-DCMAKE_MAKE_PROGRAM={trial.env['NINJA']}"
    trial.arguments.append("--separate")
    settings = ["-GNinja", ninja, prefixes, "-DREPRISE_SEPARATE_COMPILATION=ON"]
    trial.run(tool, "-S", trial.consumer, "-B", directory, *settings)
    trial.run(tool, "--build", directory)
    trial.run_program(directory / "consumer")


def conan(trial: Trial) -> None:
    tool = setup.tool("conan")
    trial.env["CONAN_HOME"] = str(trial.directory / "conan")
    trial.run(tool, "profile", "detect")
    settings = ["-s", "compiler.cppstd=20", "-s", "build_type=Debug"]
    settings += ["-o", "reprise/*:separate_compilation=True"]
    trial.arguments.append("--separate")
    configuration = {
        "tools.cmake:cmake_program": setup.tool("cmake"),
        "tools.cmake.cmaketoolchain:extra_variables": {"CMAKE_CXX_FLAGS_DEBUG": "-O0"},
        "user.reprise:test_arguments": " ".join(trial.arguments),
    }
    settings += [f"--conf={key}={value}" for key, value in configuration.items() if value]
    trial.run(tool, "create", trial.source, "--no-remote", *settings)


def plain(trial: Trial) -> None:
    ask = functools.partial(trial.run, sys.executable, trial.source / "tools/probe.py", "--format")
    headers = shlex.quote(f"-I{trial.source / 'include'}")
    trial.build_by_hand(f"{headers} {ask('cflags')} {ask('libs')}", ask("clang-flags"))


ROUTES = {
    "wrap-git": wrap_git,
    "wrap-file": wrap_file,
    "pkg-config": pkg_config,
    "cmake": cmake,
    "conan": conan,
    "plain": plain,
}


def check(options: argparse.Namespace) -> None:
    """Build and run a small program outside the checkout, by each way of installing."""
    if unknown := set(options.routes) - set(ROUTES):
        raise StepError(f"No route {', '.join(unknown)}; the routes are {', '.join(ROUTES)}.")

    def attempt(name: str) -> None:
        with tempfile.TemporaryDirectory(prefix="with a space ") as directory:
            ROUTES[name](Trial(Path(directory), options.gpu))

    run_all({name: functools.partial(attempt, name) for name in options.routes or ROUTES})
