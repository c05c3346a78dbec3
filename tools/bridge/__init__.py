"""Finds the module that bridge.cpp makes. `bridge.bodies` is the interface to it."""

import importlib.util
import sys
from pathlib import Path

MODULE = "reprise_bridge"
TARGET = "bridge"
"""The Ninja target that builds the module."""
FOLDER = "tools/bridge"
"""Where the module then lies, within the build folder."""


def find(build: Path | None = None) -> str | None:
    """The module's file, if there is one. After this call it can be imported.

    A module on PYTHONPATH comes before the one in the Meson folder `build`.
    """
    if build is not None and str(build / FOLDER) not in sys.path:
        sys.path.append(str(build / FOLDER))
    spec = importlib.util.find_spec(MODULE)
    return spec.origin if spec else None
