#!/usr/bin/env python3
"""Run the benchmarks one after another, print their tables and merge them into one JSON file.

A missed target is listed at the end; only a workload that fails gives a non-zero exit status.
"""

import argparse
import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probe import gpu_architectures

ROOT = Path(__file__).resolve().parents[1]
PARTS = (
    "overhead",
    "serving",
    "inference",
    "cost",
    "training",
    "kernels",
    "kernels_cupy",
    "compile_time",
)
TRACED = ("googlenet", "inception_v3", "bert", "resnet50", "mobilenet_v3")
COMPILE_TIME_TARGET = 1.5
SKIP_STATUS = 77

Results = dict[str, Any]


def run(name: str, command: Sequence[str | Path]) -> Results:
    """Runs a program that takes `--json FILE`, and gives what it wrote there."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        try:
            status = subprocess.run([*command, "--json", path], check=False).returncode
        except OSError as error:
            return {"failures": [f"{name}: {error}"]}
        results: Results = json.loads(path.read_text()) if path.exists() else {}
    if status == SKIP_STATUS:
        results["skipped"] = [name]
    elif status != 0 and not results.get("failures"):
        results["failures"] = [f"{name}: exit status {status}"]
    return results


def inference(build: Path, only: list[str], torch_compile: bool) -> Results:
    models = build / "models"
    if traced := [name for name in TRACED if not only or name in only]:
        # A model that could not be exported shows below, as a failed workload.
        exporter = ROOT / "tools/export_models.py"
        subprocess.run([sys.executable, exporter, models, *traced], check=False)
    program = build / "benchmarks/inference"
    results = run("inference", [program, "--models", models, "--dot", build / "graphs", *only])
    if torch_compile:
        print(flush=True)
        merge(
            results, run("torch.compile", [sys.executable, ROOT / "tools/bench_compile.py", *only])
        )
        compare_with_torch_compile(results)
    return results


def compare_with_torch_compile(results: Results) -> None:
    def column(name: str) -> dict[str, tuple[str, float]]:
        return {
            row["workload"]: (row["name"], row["figures"][table["columns"].index(name)])
            for table in results.get("tables", [])
            if "latency" in table["title"] and name in table["columns"]
            for row in table["rows"]
        }

    theirs = column("torch.compile")
    print(f"\n{'Latency, us':36}{'torch.compile':>15}{'reprise':>10}{'speed-up':>10}")
    for workload, (name, ours) in column("reprise").items():
        if workload in theirs:
            other = theirs[workload][1]
            print(f"{name:36}{other:15.0f}{ours:10.0f}{other / ours:10.2f}")


def compile_time(build: Path) -> Results:
    """CPU seconds for one capture by hand and one with reprise: -O2, no precompiled header."""
    entries = json.loads((build / "compile_commands.json").read_text())
    entry = next(each for each in entries if each["file"].endswith("benchmarks/overhead.cpp"))
    words = shlex.split(entry["command"])
    words = words[1:] if Path(words[0]).name in ("ccache", "sccache") else words
    command = [words[0], "-O2", "-c", "-o", os.devnull]
    for previous, word in itertools.pairwise(words):
        if word.startswith(("-I", "-isystem", "-D", "-std=")) or previous == "-isystem":
            command.append(word)

    sources = [ROOT / "benchmarks/compile_time" / n for n in ("by_hand.cpp", "with_reprise.cpp")]
    compilers = [subprocess.Popen([*command, each], cwd=entry["directory"]) for each in sources]
    endings = [os.wait4(compiler.pid, 0) for compiler in compilers]
    if any(status != 0 for _, status, _ in endings):
        return {"failures": ["compile_time: a file did not compile"]}
    by_hand, ours = (usage.ru_utime + usage.ru_stime for _, _, usage in endings)

    title, name, ratio = "Compile time at -O2, s", "<torch/torch.h> and one capture", ours / by_hand
    met = ratio <= COMPILE_TIME_TARGET
    target = f"<= {COMPILE_TIME_TARGET}"
    print(f"{title:36}{'hand-written':>14}{'reprise':>10}{'ratio':>10}")
    print(f"{name:36}{by_hand:14.1f}{ours:10.1f}{ratio:10.2f}", end="")
    print(f"   target {target}: {'met' if met else 'MISSED'}")
    row = {"name": name, "figures": [by_hand, ours, ratio], "target": target, "met": met}
    columns = ["hand-written", "reprise", "ratio"]
    return {"tables": [{"title": title, "columns": columns, "rows": [row]}]}


def measure(part: str, workload: str, args: argparse.Namespace) -> Results:
    build = args.build_dir.resolve()
    only = ["--only", workload] if workload else []
    if part == "compile_time":
        return compile_time(build)
    if not gpu_architectures():
        print("skipped: no GPU")
        return {"skipped": [part]}
    if part == "inference":
        return inference(build, only, args.torch_compile)
    if part == "kernels_cupy":
        return run(part, [sys.executable, ROOT / "benchmarks/kernels_cupy.py"])
    return run(part, [build / "benchmarks" / part, *only])


def merge(results: Results, more: Results) -> None:
    for key, value in more.items():
        if isinstance(value, list):
            results.setdefault(key, []).extend(value)
        else:
            results.setdefault(key, value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build", help="Meson's folder")
    parser.add_argument(
        "--only",
        action="append",
        metavar="PART[:WORKLOAD]",
        help=f"one of {', '.join(PARTS)}, such as inference:bert; repeatable",
    )
    parser.add_argument(
        "--torch-compile",
        action="store_true",
        help="also time torch.compile on the inference workloads, which takes minutes",
    )
    parser.add_argument("--json", type=Path, help="default: bench.json in the build folder")
    args = parser.parse_args()
    chosen = [each.partition(":") for each in args.only or PARTS]
    for part, _, _ in chosen:
        if part not in PARTS:
            parser.error(f"there is no benchmark {part}; choose from {', '.join(PARTS)}")
    if not (args.build_dir / "compile_commands.json").exists():
        parser.error(f"{args.build_dir} is not a build folder; tools/dev bench makes one")

    path = args.json or args.build_dir / "bench.json"
    results: Results = {"tables": [], "failures": [], "skipped": []}
    for part, _, workload in chosen:
        print(f"\n== {part}", flush=True)
        merge(results, measure(part, workload, args))
        path.write_text(
            json.dumps(results, indent=1) + "\n"
        )  # An interrupted run keeps its results.

    rows = [(t["title"], row) for t in results["tables"] for row in t["rows"] if "target" in row]
    print(f"\n{sum(row['met'] for _, row in rows)} of {len(rows)} targets met; results in {path}")
    for title, row in rows:
        if not row["met"]:
            print(f"missed: {title}: {row['name']}: {row['figures'][-1]}, target {row['target']}")
    for name in results["skipped"]:
        print(f"skipped: {name}")
    for failure in results["failures"]:
        print(f"FAILED: {failure}")
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
