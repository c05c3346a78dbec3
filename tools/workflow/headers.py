"""Proves that every header compiles alone, without parsing libtorch once for each.

A header that includes B sees nothing new when B comes first. So a few headers that many others
include, ours or libtorch's, are precompiled, and each other header starts from the largest of those
that it really includes, as the preprocessor reports it.

Most of the remaining time would go into the templates that libtorch leaves to be instantiated at
the end of a file. Only the public headers get that far; the compiler is stopped after the others.
"""

from __future__ import annotations

import argparse
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import checks, setup
from .shell import CORES, ROOT, StepError, run, run_all, sources

# Precompiling costs about this many plain parses, and loading the result this part of one.
PRECOMPILE_COST = 1.5
LOAD_COST = 0.15
# Not those of torch/csrc/distributed, which differ between releases.
LARGE = re.compile(r"(ATen/(?!ops/)|torch/(?!csrc/distributed/)).*")
END = "the header has been parsed"


def included_files(command: Sequence[str], name: str) -> set[Path]:
    rule = run(*command, "-M", "-xc++", os.devnull, "-include", name, quiet=True)
    words = re.findall(r"(?:\\ |[^\s\\])+", rule.partition(":")[2])
    return {Path(os.path.normpath(word.replace("\\ ", " "))) for word in words}


def closures_of(command: Sequence[str], headers: Sequence[str]) -> dict[str, set[Path]]:
    """The files that each header reads, and each large one of libtorch's that they name.

    Preprocessing libtorch takes a second or two, so it is done for each of those and not for
    each of ours.
    """
    blind = [word for word in command if not word.startswith("-isystem")] + ["-nostdinc", "-MG"]
    listed = {name: included_files(blind, name) for name in headers}
    large = {str(f) for files in listed.values() for f in files if LARGE.fullmatch(str(f))}
    with ThreadPoolExecutor(CORES) as pool:
        found = pool.map(functools.partial(included_files, command), large)
        closures = dict(zip(large, found, strict=True))
    return closures | {
        name: {f for each in files for f in closures.get(str(each), {each}) if f.is_absolute()}
        for name, files in listed.items()
    }


def choose_bases(headers: Sequence[str], closures: Mapping[str, set[Path]]) -> dict[str, str]:
    """Maps a header to the precompiled one that it starts from, greedily by bytes saved."""
    file_size = functools.cache(os.path.getsize)
    size = {name: sum(map(file_size, files)) for name, files in closures.items()}
    users = {base: [h for h in headers if closures[base] <= closures[h]] for base in closures}
    bases: dict[str, str] = {}

    def gains(base: str) -> dict[str, int]:
        """A base is compiled from scratch, so it gains nothing from another."""
        free = (h for h in users[base] if h not in bases.values())
        return {h: gain for h in free if (gain := size[base] - size.get(bases.get(h, ""), 0)) > 0}

    def worth(base: str) -> float:
        return sum(gains(base).values()) * (1 - LOAD_COST) - size[base] * PRECOMPILE_COST

    while worth(best := max(closures, key=worth)) > 0:
        bases |= dict.fromkeys(gains(best), best)
    return bases


def parse_only(command: Sequence[str], file: Path) -> None:
    """Ends the file with an error, which has to be the first."""
    file.write_text(f'{file.read_text()}static_assert(false, "{END}");\n')
    result = subprocess.run([*command, "-Wfatal-errors", file], capture_output=True, text=True)
    errors = re.findall(r"(?m)^\S.*?error: (.*)", result.stderr)
    if not errors or END not in errors[0]:
        raise StepError(result.stderr)


def check(_: argparse.Namespace) -> None:
    """Compile every header alone."""
    command = [*setup.compiler(), *checks.flags(setup.libtorch().findings)]
    headers = [str(path.relative_to(ROOT / "include")) for path in sources(["include"], "*.hpp")]
    headers.remove("reprise/impl.hpp")  # It needs the macro, and is checked below.
    bases = choose_bases(headers, closures_of(command, headers))
    precompiled = sorted(set(bases.values()))

    with tempfile.TemporaryDirectory() as scratch:

        def includer(name: str) -> Path:
            return Path(scratch, name.replace("/", "-"))

        def compile_alone(name: str) -> None:
            includer(name).write_text(f"#include <{name}>\n")
            if name in precompiled:
                how = ["-xc++-header", "-o", f"{includer(name)}.gch"]
            else:
                first = ["-include", str(includer(bases[name]))] if name in bases else []
                how = ["-fsyntax-only", "-Winvalid-pch", *first, "-xc++"]
            if name in precompiled or name.count("/") == 1:
                run(*command, *how, includer(name), quiet=True)
            else:
                parse_only([*command, *how], includer(name))

        for group in (precompiled, [name for name in headers if name not in precompiled]):
            run_all({name: functools.partial(compile_alone, name) for name in group})

        def compile_separately(name: str) -> None:
            file = includer(f"separate/{name}.cpp")
            file.write_text(f"#include <reprise/{name}.hpp>\n")
            parse_only([*command, checks.SEPARATE, "-fsyntax-only"], file)

        shells = ("impl", "train", "reprise", "kernel")
        run_all({f"{n}.hpp, separately": functools.partial(compile_separately, n) for n in shells})
