"""Builds examples/extension with nvcc, as a user's project with reprise as a subproject."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
import user_project

SKIPPED = 77


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to build; kept for the next run")
    parser.add_argument("libtorch", help="the folder with libtorch's include/ and lib/")
    parser.add_argument("cuda_version", help="libtorch's, such as 13.0")
    parser.add_argument("--run", action="store_true", help="also run it, which needs a GPU")
    args = parser.parse_args()

    nvcc = shutil.which("nvcc", path=user_project.SEARCH_PATH)
    release = f"release {args.cuda_version.split('.')[0]}."
    if not nvcc or release not in subprocess.check_output([nvcc, "--version"], text=True):
        print(f"skipped: no nvcc of CUDA {args.cuda_version}'s major release is on PATH")
        return SKIPPED

    build = user_project.build("extension", args.folder, args.libtorch)
    return subprocess.run([build / "detect"], check=False).returncode if args.run else 0


if __name__ == "__main__":
    sys.exit(main())
