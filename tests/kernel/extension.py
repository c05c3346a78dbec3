"""Builds examples/extension with nvcc, as a user's project with reprise as a subproject."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SKIPPED = 77


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to build; kept for the next run")
    parser.add_argument("libtorch", help="the folder with libtorch's include/ and lib/")
    parser.add_argument("cuda_version", help="libtorch's, such as 13.0")
    parser.add_argument("--run", action="store_true", help="also run it, which needs a GPU")
    args = parser.parse_args()

    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    nvcc, meson = (shutil.which(name, path=search) for name in ("nvcc", "meson"))
    release = f"release {args.cuda_version.split('.')[0]}."
    if not nvcc or release not in subprocess.check_output([nvcc, "--version"], text=True):
        print(f"skipped: no nvcc of CUDA {args.cuda_version}'s major release is on PATH")
        return SKIPPED
    if not meson:
        sys.exit("meson is not on PATH")

    source, build = args.folder / "source", args.folder / "build"
    shutil.copytree(ROOT / "examples/extension", source, dirs_exist_ok=True)
    subproject = source / "subprojects/reprise"
    shutil.rmtree(subproject, ignore_errors=True)
    for name in ("include", "tools"):
        shutil.copytree(ROOT / name, subproject / name)
    for name in ("meson.build", "meson.options"):
        shutil.copy2(ROOT / name, subproject)

    steps = [[meson, "compile", "-C", build]]
    if not (build / "build.ninja").exists():
        options = ["--force-fallback-for=reprise", f"-Dreprise:libtorch={args.libtorch}"]
        options += ["--optimization=0", "-Ddebug=false"]  # Both make the build quicker.
        steps.insert(0, [meson, "setup", build, source, *options])
    # The outer build may use a compiler or flags that nvcc does not accept.
    outer = ("CXX", "CXXFLAGS", "LDFLAGS")
    env = {name: value for name, value in os.environ.items() if name not in outer}
    for step in steps:
        subprocess.run(step, check=True, env={**env, "PATH": search})
    return subprocess.run([build / "detect"], check=False).returncode if args.run else 0


if __name__ == "__main__":
    sys.exit(main())
