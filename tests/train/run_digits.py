"""Runs the train_digits example on scikit-learn's digits: run_digits.py PROGRAM RANKS."""

import gzip
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

SKIPPED = 77


def torchrun(ranks: int) -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--no-python",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def main() -> int:
    program, ranks = str(Path(sys.argv[1]).resolve()), int(sys.argv[2])
    sklearn = importlib.util.find_spec("sklearn")
    if sklearn is None or sklearn.origin is None:
        print("skipped: scikit-learn, which holds the digits, is not installed")
        return SKIPPED
    if ranks > 1 and importlib.util.find_spec("torch") is None:
        print("skipped: this Python has no torchrun")
        return SKIPPED
    packed = Path(sklearn.origin).parent / "datasets/data/digits.csv.gz"
    with tempfile.TemporaryDirectory() as folder:
        digits = Path(folder) / "digits.csv"
        digits.write_bytes(gzip.decompress(packed.read_bytes()))
        command = [*(torchrun(ranks) if ranks > 1 else []), program, str(digits)]
        settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        return subprocess.run(command, env=os.environ | settings, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
