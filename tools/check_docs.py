#!/usr/bin/env python3
"""Checks that every C++ block in the README and docs/ is an excerpt of a compiled file.

The line before a block is `<!-- from: path/to/file.cpp -->`, and the block's lines appear in that
file one after another, indentation aside.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

COMPILED_FOLDERS = (
    "include/",
    "tests/",
    "examples/",
    "tools/benchmark/programs/",
    "docs/snippets/",
)
BLOCK = re.compile(r"(?ms)^(?:[ ]*<!-- from: (\S+) -->\n)?[ ]*```(?:cpp|c\+\+)\n(.*?)^[ ]*```")


def unindented(text: str) -> str:
    return "".join(f"\n{line.strip()}" for line in text.splitlines()) + "\n"


def problems(root: Path) -> Iterator[str]:
    for page in [*root.glob("README.md"), *sorted(root.glob("docs/**/*.md"))]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            where, origin = f"{page.relative_to(root)}:{line}", block[1]
            if not origin:
                yield f"{where}: put `<!-- from: path/to/file.cpp -->` just before this block"
            elif not origin.startswith(COMPILED_FOLDERS) or not (root / origin).is_file():
                yield f"{where}: {origin} is not a file in {', '.join(COMPILED_FOLDERS)}"
            elif unindented(block[2]) not in unindented((root / origin).read_text()):
                yield f"{where}: this block is no longer an excerpt of {origin}"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(__file__).resolve().parents[1])) or None)
