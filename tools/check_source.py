#!/usr/bin/env python3
"""Compiles one file of a Meson build for its diagnostics alone.

With --fails, the file's first line is `// expect: <sentence>`, and it must give exactly one error,
which contains that sentence. A test that accepted any failure would also accept a typo.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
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


def objection(source: str, diagnostics: str) -> str | None:
    """What is wrong with how this source failed, if anything."""
    expected = re.match(r"// expect: (.+)", source)
    if not expected:
        return "the first line must be `// expect: <sentence>`"
    errors = re.findall(r"(?m)^\S.*?: (?:fatal )?error: (.*)", diagnostics)
    if len(errors) != 1:
        return f"expected exactly one error, but there were {len(errors)}"
    sentence = expected[1].strip()
    # Before C++26 a deleted function can give its reason only in the line that compilers quote.
    text = diagnostics if "deleted" in errors[0] else errors[0]
    return None if sentence in text else f"the error does not say `{sentence}`"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("--fails", action="store_true")
    options = parser.parse_args()
    result = subprocess.run(
        compile_command(options.build, options.source),
        cwd=options.build,
        env={**os.environ, "LC_ALL": "C"},
        capture_output=True,
        text=True,
    )
    problem = "it does not compile" if result.returncode else None
    if options.fails:
        problem = objection(options.source.read_text(), result.stderr)
    if problem:
        sys.exit(f"{result.stderr}{options.source}: {problem}")


if __name__ == "__main__":
    main()
