#!/usr/bin/env python3
"""Export real architectures and run each through the torchscript or the aoti example.

On a GPU each must be captured with no false alarm and equal eager; without one, `check` must find
no obstacle. Exits with 77 where Python lacks the packages that define the models.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXPORTER = Path(__file__).resolve().parents[2] / "tools" / "export_models.py"
MODELS = [
    "mlp_aoti",
    "bert",
    "resnet50",
    "googlenet",
    "inception_v3",
    "mobilenet_v3",
    "densenet",
    "efficientnet",
    "shufflenet",
    "convnext",
    "vit",
    "gpt2",
    "llama",
    "t5",
]


def run(name, examples, folder):
    """The exit status and output of the example, or of the export if that failed."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([sys.executable, EXPORTER, folder, name], check=False, **options)
    if done.returncode == 0:
        if name.endswith("_aoti"):
            command = [examples / "aoti", folder / f"{name}.pt2"]
        else:
            inputs = (folder / f"{name}.inputs").read_text().split()
            command = [examples / "torchscript", folder / f"{name}.pt", *inputs]
        done = subprocess.run(command, check=False, **options)
    return done.returncode, done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path, help="the folder of the example programs")
    parser.add_argument("names", nargs="*", default=MODELS, help="default: every model")
    parser.add_argument("--models", type=Path, help="default: `models` beside the examples' folder")
    args = parser.parse_args()
    examples = args.examples.resolve()
    folder = args.models or examples.parent / "models"

    for package in ("torch", "torchvision", "transformers"):
        if importlib.util.find_spec(package) is None:
            print(f"skipped: {sys.executable} has no {package}")
            return 77

    failed = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = {name: pool.submit(run, name, examples, folder) for name in args.names}
        for name, job in jobs.items():
            status, output = job.result()
            verdict = f"FAILED with status {status}" if status else "passed"
            print(f"== {name}: {verdict}\n{output}", flush=True)
            if status:
                failed.append(name)
    print(f"{len(jobs) - len(failed)} of {len(jobs)} models passed", *failed, sep="\n  failed: ")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
