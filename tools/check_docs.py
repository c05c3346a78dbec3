#!/usr/bin/env python3
"""Checks the code blocks and the links of the README, the changelog and docs/.

Every block of C++ or Python is an excerpt of a file that is compiled or run. The line before such
a block is `<!-- from: path/to/file.cpp -->`, and the block's lines appear in that file one after
another, indentation aside. Every relative link leads to a file, and to a heading if it names one.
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
BLOCK = re.compile(
    r"(?ms)^(?:[ ]*<!-- from: (\S+) -->\n)?[ ]*```(?:cpp|c\+\+|python)\n(.*?)^[ ]*```"
)
ANY_BLOCK = re.compile(r"(?ms)^[ ]*```.*?^[ ]*```")
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)\s]+))?\)")


def unindented(text: str) -> str:
    return "".join(f"\n{line.strip()}" for line in text.splitlines()) + "\n"


def prose(page: Path) -> str:
    return ANY_BLOCK.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """The names by which a link can refer to the headings of a page."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose(page)))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def block_problems(root: Path, page: Path) -> Iterator[str]:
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


def link_problems(root: Path, page: Path) -> Iterator[str]:
    for file, anchor in LINK.findall(prose(page)):
        target = page.parent / file if file else page
        if not target.exists():
            yield f"{page.relative_to(root)}: there is no file {file}"
        elif anchor and anchor not in anchors(target):
            yield f"{page.relative_to(root)}: {target.name} has no heading #{anchor}"


def problems(root: Path) -> Iterator[str]:
    for page in sorted([*root.glob("*.md"), *root.glob("docs/**/*.md")]):
        yield from block_problems(root, page)
        yield from link_problems(root, page)


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(__file__).resolve().parents[1])) or None)
