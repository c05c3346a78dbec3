"""Proves that every header compiles alone, without parsing libtorch once for each.

A header that includes B sees nothing new when B comes first. So a few headers that many others
include are precompiled, which is their own proof, and each other header starts from the largest
of those that it really includes, as the preprocessor reports it.
"""

from __future__ import annotations

import argparse
import functools
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from run_tests import CORES

from . import checks, setup
from .shell import ROOT, run, run_all, sources

# Precompiling costs about this many plain parses, and loading the result this part of one.
PRECOMPILE_COST = 2.0
LOAD_COST = 0.15


def included_files(command: Sequence[str], header: Path) -> set[Path]:
    rule = run(*command, "-M", "-xc++", os.devnull, "-include", header, quiet=True)
    words = re.findall(r"(?:\\ |[^\s\\])+", rule.partition(":")[2])
    return {Path(os.path.normpath(word.replace("\\ ", " "))) for word in words}


def choose_bases(closures: Mapping[Path, set[Path]]) -> dict[Path, Path]:
    """Maps a header to the precompiled one that it starts from, greedily by bytes saved."""
    file_size = functools.cache(os.path.getsize)
    size = {header: sum(map(file_size, files)) for header, files in closures.items()}
    bases: dict[Path, Path] = {}

    def gains(base: Path) -> dict[Path, int]:
        """A base is compiled from scratch, so it gains nothing from another."""
        users = (h for h in closures if base in closures[h] and bases.get(h) != h)
        return {h: size[base] - (size[bases[h]] if h in bases else 0) for h in users}

    def worth(base: Path) -> float:
        saved = sum(gain for gain in gains(base).values() if gain > 0)
        return saved * (1 - LOAD_COST) - size[base] * PRECOMPILE_COST

    while worth(best := max(closures, key=worth)) > 0:
        bases.update({h: best for h, gain in gains(best).items() if gain > 0 or h == best})
    return bases


def check(_: argparse.Namespace) -> None:
    """Compile every header alone."""
    command = [*setup.compiler(), *checks.flags(setup.libtorch().findings)]
    headers = sources(["include"], "*.hpp")
    with ThreadPoolExecutor(CORES) as pool:
        closures = pool.map(functools.partial(included_files, command), headers)
        bases = choose_bases(dict(zip(headers, closures, strict=True)))

    with tempfile.TemporaryDirectory() as scratch:

        def name(header: Path) -> str:
            return str(header.relative_to(ROOT / "include"))

        def includer(header: Path) -> Path:
            return Path(scratch, name(header).replace("/", "-"))

        def compile_alone(header: Path) -> None:
            includer(header).write_text(f'#include "{name(header)}"\n')
            base = bases.get(header)
            if base == header:
                how = ["-xc++-header", "-o", f"{includer(header)}.gch"]
            else:
                first = ["-Winvalid-pch", "-include", str(includer(base))] if base else []
                how = ["-fsyntax-only", *first, "-xc++"]
            run(*command, *how, includer(header), quiet=True)

        on_a_base = [h for h in headers if bases.get(h, h) != h]
        from_scratch = sorted(set(headers) - set(on_a_base), key=lambda h: (h not in bases, h))
        for group in (from_scratch, on_a_base):
            run_all({name(header): functools.partial(compile_alone, header) for header in group})
