#!/usr/bin/env python3
"""Checks that each folder of the headers includes only the folders above it.

The order is that of the table under "Layout" in docs/architecture.md.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def faults(headers: Path, order: list[str]) -> list[str]:
    """Describes each include under `headers` that does not keep to the `order` of the folders."""
    found = []
    for path in sorted(headers.glob("*/*.hpp")):
        folder = path.parent.name
        if folder not in order:
            found.append(f"{path}: docs/architecture.md does not list its folder")
            continue
        allowed = order[: order.index(folder) + 1]
        for other in re.findall(r'#include "reprise/(\w+)/', path.read_text()):
            if other not in allowed:
                found.append(f"{path}: includes {other}/, which is not above {folder}/")
    return found


def main() -> int:
    order = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    found = faults(ROOT / "include/reprise", order)
    sys.stderr.writelines(line + "\n" for line in found)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
