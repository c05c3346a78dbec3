#!/usr/bin/env python3
"""Runs PyTorch's own test inputs, for about 800 operators and modules, through reprise.

A few samples of an operator share one body, each with a pointwise operator before and after it.
The body is captured on one set of values and then called on others: drawn with another seed, and
sprinkled with inf, NaN and -0 where that is harmless. Every call is compared with an eager one.

Exits with 1 if a result is wrong, a process crashes or hangs, an operator is left unfinished, too
few operators replay, or reprise drops a kernel that expected_drops.py does not list. Exits with 77
where there is no GPU, no bridge or no database of samples.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import random
import re
import sys
import time
import warnings
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tools"))

import bridge  # noqa: E402
from needs_gpu import SKIP_STATUS  # noqa: E402
from probe import gpu_architectures  # noqa: E402
from verdicts import LEAST_SHARE, MODES, Summary  # noqa: E402
from workers import Pool  # noqa: E402
from workflow.shell import CORES  # noqa: E402

SECONDS_UNTIL_HUNG = 45


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="try names that contain this"
    )
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="default: both")
    parser.add_argument(
        "--workers", type=int, default=min(max(CORES - 2, 2), 14), help="default: %(default)s"
    )
    parser.add_argument("--seed", type=int, default=1, help="decides the samples and their order")
    parser.add_argument(
        "--deadline", type=float, default=840, metavar="SECONDS", help="default: %(default)s"
    )
    parser.add_argument(
        "--details",
        type=Path,
        default=os.devnull,
        metavar="FILE",
        help="write every result here, with its notes and faults, as a line of JSON",
    )
    parser.add_argument(
        "--build-dir",
        type=Path,
        default=ROOT / "build/test",
        help="Meson's folder, which has the bridge unless PYTHONPATH does",
    )
    parser.add_argument(
        "--cpu",
        action="store_true",
        help="use CPU tensors, on which nothing replays; this tests the script alone",
    )
    return parser.parse_args()


def skip(reason: str) -> NoReturn:
    print(f"skipped: {reason}")
    sys.exit(SKIP_STATUS)


def has_gpu() -> bool:
    """Asks in another process, as forks of one that has started CUDA cannot use the GPU."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return bool(pool.apply(gpu_architectures))


def main() -> int:
    options = parse()
    start = time.monotonic()
    device = "cpu" if options.cpu else "cuda"
    if not options.cpu and not has_gpu():
        skip("there is no GPU")
    if not (module := bridge.find(options.build_dir)):
        skip(f"{bridge.MODULE} is neither on PYTHONPATH nor built in {options.build_dir}")

    # The libraries read these as they are loaded, and each worker is to use one core.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    warnings.simplefilter("ignore")
    try:
        import database
    except ModuleNotFoundError as error:
        skip(f"PyTorch's samples need {error.name}, which {sys.executable} lacks")
    from trial import Trials

    names = [name for name in database.names_for(device) if options.only.search(name)]
    random.Random(options.seed).shuffle(names)
    names.sort(key=database.is_module)
    print(f"Trying {len(names)} operators and modules with {module}", flush=True)

    trials = Trials(options.modes, options.seed, device)
    pool = Pool(trials, names, options.workers, SECONDS_UNTIL_HUNG)
    results = []
    with options.details.open("w") as details:
        for result in pool.results(start + options.deadline):
            results.append(result)
            record = {"kind": result.kind, "seed": options.seed, **dataclasses.asdict(result)}
            print(json.dumps(record), file=details, flush=True)

    summary = Summary(names, options.modes, results, 0 if options.cpu else LEAST_SHARE)
    print(summary)
    print(f"{'Passed' if summary.passed else 'Failed'} in {time.monotonic() - start:.0f} s")
    return 0 if summary.passed else 1


if __name__ == "__main__":
    sys.exit(main())
