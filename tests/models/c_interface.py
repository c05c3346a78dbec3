"""Builds examples/c_interface as a user's project, and runs one of its callers."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
import user_project

SKIPPED = 77


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to build; kept for the next run")
    parser.add_argument("libtorch", help="the folder with libtorch's include/ and lib/")
    parser.add_argument("caller", choices=["c_caller", "fortran_caller"])
    args = parser.parse_args()

    if not importlib.util.find_spec("torch"):
        print(f"skipped: {sys.executable} lacks torch")
        return SKIPPED
    caller = user_project.build("c_interface", args.folder, args.libtorch) / args.caller
    if args.caller == "fortran_caller" and not caller.exists():
        print("skipped: Meson has found no Fortran compiler")
        return SKIPPED

    import torch

    model = args.folder / "surrogate.pt"
    subprocess.run([sys.executable, args.folder / "source/train.py", model], check=True)
    printed = subprocess.check_output([caller, model], text=True)
    replays = 50 if torch.cuda.is_available() else 0
    assert f"0 wrong values, {replays} replays in 50 calls" in printed, printed

    failed = subprocess.run([caller, args.folder / "missing.pt"], capture_output=True, text=True)
    assert failed.returncode == 1 and "missing.pt" in failed.stderr, failed
    return 0


if __name__ == "__main__":
    sys.exit(main())
