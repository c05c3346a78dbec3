#!/usr/bin/env python3
"""Runs a test that needs a GPU, or reports it as skipped where there is none.

Usage: needs_gpu.py PROGRAM [ARGUMENT...]

Many such programs would otherwise run on the CPU and pass. If REPRISE_TEST_REQUIRE_GPU is set, a
skip is a failure, whether the GPU is missing or the program skips itself.
"""

import os
import signal
import subprocess
import sys

from probe import gpu_architectures

SKIP_STATUS = 77


def main() -> int:
    if gpu_architectures():
        status = subprocess.call(sys.argv[1:])
    else:
        print("skipped: there is no GPU")
        status = SKIP_STATUS
    if status == SKIP_STATUS and os.environ.get("REPRISE_TEST_REQUIRE_GPU"):
        sys.exit("This test may not be skipped, because REPRISE_TEST_REQUIRE_GPU is set.")
    if status < 0:
        sys.exit(f"The program was ended by {signal.Signals(-status).name}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
