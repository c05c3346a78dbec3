#!/usr/bin/env python3
"""Run the benchmarks, print their tables with each target, and write them to one JSON file.

A missed target is a result; only a workload that fails gives a non-zero exit status.
"""

import argparse
import contextlib
import functools
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import bridge
from benchmark import catalog, contest, suites
from benchmark.catalog import AUTOTUNED, CALLABLES, EAGER, INDUCTORS, REAL_SIZES, Workload
from benchmark.real_sizes import schedule
from benchmark.results import Results
from probe import gpu_architectures
from workflow.shell import CORES

TOOLS = Path(__file__).resolve().parent


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """`selection` holds what is to run, and `contenders` who is to be timed.

    `needs_bridge` says whether reprise is to be called from Python.
    """
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help=f"a part ({', '.join(catalog.PARTS)}), or a workload such as inference:bert or bert;"
        " repeatable",
    )
    column = parser.add_mutually_exclusive_group()
    column.add_argument(
        "--inductor",
        "--torch-compile",
        action="store_true",
        help=f"also time Inductor on inference, networks, training and {REAL_SIZES};"
        " it takes minutes to set up",
    )
    column.add_argument(
        "--inductor-only",
        action="store_true",
        help="time Inductor alone, and keep the other columns from the last run",
    )
    parser.add_argument(
        "--tuned",
        action="store_true",
        help=f"on {REAL_SIZES}, also time Inductor with max-autotune; the faster mode counts",
    )
    parser.add_argument(
        "--deadline",
        type=float,
        default=480,
        metavar="SECONDS",
        help=f"the time for {REAL_SIZES}, half of it to load and compile; default: %(default)s",
    )
    parser.add_argument(
        "--profile", action="store_true", help="also print the kernel time by kind of kernel"
    )
    parser.add_argument(
        "--build-dir", type=Path, default=TOOLS.parent / "build/bench", help="Meson's folder"
    )
    parser.add_argument("--json", type=Path, help="default: bench.json in the build folder")
    args = parser.parse_args(arguments)
    try:
        args.selection = catalog.select(args.only)
    except ValueError as error:
        parser.error(str(error))
    args.contenders = {name for each in catalog.WORKLOADS for name in each.contenders}
    if args.inductor_only:
        args.contenders = set(INDUCTORS)
        workloads = [each for each in args.selection.workloads if INDUCTORS[0] in each.contenders]
        if not workloads and not args.selection.real_sizes:
            parser.error(f"Inductor runs only inference, networks, training and {REAL_SIZES}")
        args.selection = catalog.Selection(workloads, [], False, args.selection.real_sizes)
    elif not args.inductor:
        if args.tuned:
            parser.error("--tuned needs --inductor or --inductor-only")
        args.contenders -= set(INDUCTORS)
    args.needs_bridge = bool(args.selection.real_sizes) and not args.inductor_only
    return args


def start_python(module: str, *arguments: str, **defaults: str) -> contest.Process:
    """A contender in tools/benchmark/. `defaults` are for its environment."""
    search_path = [str(TOOLS), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**defaults, **os.environ, "PYTHONPATH": os.pathsep.join(search_path)}
    return contest.Process([sys.executable, "-m", f"benchmark.{module}", *arguments], env)


def start_contender(build: Path, workload: Workload, contender: str) -> contest.Process:
    if contender == CALLABLES:
        return start_python("graphed_callables", workload.name)
    program = build / suites.PROGRAMS / workload.program
    return contest.Process([program, workload.name, contender, build / "models"])


def start_inductors(
    args: argparse.Namespace, stack: contextlib.ExitStack
) -> dict[tuple[Workload, str], contest.Process]:
    """All of them at once, since compiling takes each a minute or more."""
    entries = [
        (workload, name)
        for workload in args.selection.workloads
        for name in workload.contenders
        if name in INDUCTORS and name in args.contenders
    ]
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    # Each would otherwise start a compiler for every core.
    env = {"TORCHINDUCTOR_COMPILE_THREADS": str(math.ceil(CORES * 4 / max(len(entries), 4)))}
    return {
        (workload, name): stack.enter_context(
            start_python("inductor", workload.part, workload.name, name, folder, **env)
        )
        for workload, name in entries
    }


def last_commands(workload: Workload, profile: bool, contender: str) -> list[str]:
    commands = [] if workload.program == "serving" else ["probe"]  # A server has many streams.
    if profile and contender != EAGER:  # Its kernels are those of the hand-written graph.
        commands.append("profile")
    return commands


def run_contests(args: argparse.Namespace, results: Results) -> None:
    build, workloads = args.build_dir, args.selection.workloads
    with contextlib.ExitStack() as stack:
        inductors = start_inductors(args, stack)
        if traced := [each.name for each in workloads if each.traced]:
            export_models(build / "models", traced)
        contest.wait_for(
            {f"{each.key}: {name}": process for (each, name), process in inductors.items()}
        )

        for workload in workloads:
            print(f"Timing {workload.key}", flush=True)
            timed = [name for name in workload.contenders if name in args.contenders]
            with contextlib.ExitStack() as own:
                processes = {
                    name: inductors.get((workload, name))
                    or own.enter_context(start_contender(build, workload, name))
                    for name in dict.fromkeys([EAGER, *timed])
                }
                afterwards = functools.partial(last_commands, workload, args.profile)
                results.add_contest(workload, *contest.compete(processes, timed, afterwards))


def run_real_sizes(args: argparse.Namespace, results: Results) -> None:
    contenders = args.contenders if args.tuned else args.contenders - {AUTOTUNED}
    with tempfile.TemporaryDirectory() as folder:

        def start(workload: Workload, contender: str) -> contest.Process:
            if contender in INDUCTORS:
                module, last = "real_sizes.compiled", contender
            else:
                module, last = "real_sizes.graphs", str(args.build_dir)
            # There are more processes than cores, and idle OpenMP threads spin.
            return start_python(module, workload.name, folder, last, OMP_NUM_THREADS="1")

        workloads = args.selection.real_sizes
        schedule.run(workloads, contenders, start, results, args.deadline, args.profile)


def export_models(folder: Path, names: Sequence[str]) -> None:
    """A model that could not be exported shows later, as a failed workload."""
    subprocess.run([sys.executable, TOOLS / "export_models.py", folder, *names], check=False)


def main() -> int:
    args = parse()
    selection: catalog.Selection = args.selection
    programs = [args.build_dir / suites.PROGRAMS / name for name in selection.programs]
    needed = [args.build_dir / "compile_commands.json"] * selection.compile_time
    has_gpu = bool(gpu_architectures())
    for path in needed + programs * has_gpu:
        if not path.exists():
            sys.exit(f"{path} is missing; tools/dev bench builds it")
    results = Results(args.json or args.build_dir / "bench.json")

    if has_gpu:
        run_contests(args, results)
        for part, workload in selection.suites:
            print(f"Running {part}", flush=True)
            command: list[str | Path] = [args.build_dir / suites.PROGRAMS / part]
            if part in catalog.SUITE_MODELS:
                os.environ["MODELS"] = str(args.build_dir / "models")
                export_models(args.build_dir / "models", catalog.SUITE_MODELS[part])
            if part == "kernels_cupy":
                command = [sys.executable, suites.ROOT / suites.PROGRAMS / "kernels_cupy.py"]
            results.add_suite(part, suites.run(command + [workload] * bool(workload)))
        if args.needs_bridge and not bridge.find(args.build_dir):
            results.skipped.append(f"{REAL_SIZES}, for want of the module {bridge.MODULE}")
        else:
            run_real_sizes(args, results)
    else:
        parts = [each.part for each in selection.workloads + selection.real_sizes]
        parts += [part for part, _ in selection.suites]
        results.skipped += [f"{part}, for want of a GPU" for part in dict.fromkeys(parts)]
    if selection.compile_time:
        print("Running compile_time", flush=True)
        results.add_suite("compile_time", suites.compile_time(args.build_dir))

    results.save()
    print(f"\n{results}")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
