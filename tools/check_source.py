#!/usr/bin/env python3
"""Compiles files of a Meson build, as one translation unit, for their diagnostics alone.

With --fails, each file's first line is `// expect: <sentence>`, and there must be exactly one error
for each, which contains that sentence. A test that accepted any failure would also accept a typo.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

OUTPUT_FLAGS = {"-o": 1, "-MF": 1, "-MQ": 1, "-MD": 0, "-c": 0}


def compile_command(build: Path, source: Path) -> list[str]:
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if (build / entry["file"]).resolve() == source.resolve():
            words, kept = shlex.split(entry["command"]), []
            while words:
                if (word := words.pop(0)) in OUTPUT_FLAGS:
                    del words[: OUTPUT_FLAGS[word]]
                else:
                    kept.append(word)
            return [*kept, "-fsyntax-only", "-fdiagnostics-color=never"]
    sys.exit(f"{source} is not part of the build in {build}; configure it again.")


def objection(sources: Sequence[str], diagnostics: str) -> str | None:
    """What is wrong with how these sources failed, if anything."""
    errors = re.findall(r"(?m)^\S.*?: (?:fatal )?error: (.*)", diagnostics)
    if len(errors) != len(sources):
        return f"expected one error for each of {len(sources)} files, but there were {len(errors)}"
    # Before C++26 a deleted function can give its reason only in the line that compilers quote.
    unclaimed = [diagnostics if "deleted" in error else error for error in errors]
    unclaimed.sort(key=len)
    for source in sources:
        expected = re.match(r"// expect: (.+)", source)
        if not expected:
            return "the first line of each file must be `// expect: <sentence>`"
        sentence = expected[1].strip()
        error = next((text for text in unclaimed if sentence in text), None)
        if error is None:
            return f"no error says `{sentence}`"
        unclaimed.remove(error)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("sources", type=Path, nargs="+")
    parser.add_argument("--fails", action="store_true")
    options = parser.parse_args()
    last, *others = options.sources
    result = subprocess.run(
        [*compile_command(options.build, last), *(f"-include{p.resolve()}" for p in others)],
        cwd=options.build,
        env={**os.environ, "LC_ALL": "C"},
        capture_output=True,
        text=True,
    )
    problem = "the files do not compile" if result.returncode else None
    if options.fails:
        problem = objection([path.read_text() for path in options.sources], result.stderr)
    if problem:
        sys.exit(result.stderr + problem)


if __name__ == "__main__":
    main()
