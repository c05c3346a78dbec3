"""Builds an example that is a Meson project of its own, as a user would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def build(example, folder, libtorch):
    """Copies examples/EXAMPLE into `folder`, with reprise as a subproject. Gives the build folder.

    A second call with the same folder builds only what has changed.
    """
    meson = shutil.which("meson", path=SEARCH_PATH) or sys.exit("meson is not on PATH")
    source, built = folder / "source", folder / "build"
    shutil.copytree(ROOT / "examples" / example, source, dirs_exist_ok=True)
    subproject = source / "subprojects/reprise"
    shutil.rmtree(subproject, ignore_errors=True)
    for name in ("include", "tools"):
        shutil.copytree(ROOT / name, subproject / name)
    for name in ("meson.build", "meson.options"):
        shutil.copy2(ROOT / name, subproject)

    steps = [[meson, "compile", "-C", built]]
    if not (built / "build.ninja").exists():
        options = ["--force-fallback-for=reprise", f"-Dreprise:libtorch={libtorch}"]
        options += ["--optimization=0", "-Ddebug=false"]  # Both make the build quicker.
        steps.insert(0, [meson, "setup", built, source, *options])
    # The outer build may use a compiler or flags that nvcc does not accept.
    outer = ("CXX", "CXXFLAGS", "LDFLAGS")
    env = {name: value for name, value in os.environ.items() if name not in outer}
    for step in steps:
        subprocess.run(step, check=True, env={**env, "PATH": SEARCH_PATH})
    return built
