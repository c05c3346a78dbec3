#!/usr/bin/env python3
"""The torchscript example, whose path is the argument, names what is wrong with a command line."""

import subprocess
import sys

CASES = [
    ([], "at least one shape"),
    (["absent.pt", "1x3"], "there is no file absent.pt"),
    ([__file__, "1x3"], "cannot be loaded as TorchScript"),
    ([__file__, "1x"], "`` is not a positive integer"),
    ([__file__, "1x-3"], "`-3` is not a positive integer"),
    ([__file__, "1,3"], "`1,3` is not a positive integer"),
    ([__file__, "1x3:real"], "`real` is not a dtype"),
    ([__file__, "1x3:float32:5"], "too many parts"),
]

failures = 0
for arguments, message in CASES:
    done = subprocess.run([sys.argv[1], *arguments], capture_output=True, text=True, check=False)
    if done.returncode != 2 or message not in done.stderr:
        print(f"{arguments}: expected {message!r}, got status {done.returncode}:\n{done.stderr}")
        failures += 1
sys.exit(1 if failures else 0)
