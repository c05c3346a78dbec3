"""Loads all workloads side by side, and then times them one after another, alone on the GPU.

Each mode of Inductor has a process of its own. The hand-written graph and reprise share one, as
the models are too large to be held once for every contender. So a command names its contender:

    at its start   {}, once it has loaded the workload, and compiled it if it is Inductor's
    prepare NAME   {"card", "libtorch", "distance" from eager's result, other facts}
    time NAME      {"samples": [figure, ...]}
    profile NAME   {"kernels": [{"name", "launches", "us"}, ...]}
"""

import contextlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from .. import contest
from ..catalog import AUTOTUNED, FAST, HAND, INDUCTOR, INDUCTORS, REPRISE, Workload
from ..contest import ContenderError, Message, Process
from ..results import Results

Start = Callable[[Workload, str], Process]
"""Starts the process that has this contender."""

LARGEST_DISTANCE = {HAND: 0.01, REPRISE: 0.01, FAST: 0.1, INDUCTOR: 0.1, AUTOTUNED: 0.1}
"""Of a result from eager's, relative to its norm. Some contenders are free to round otherwise."""
SECONDS_UNTIL_HUNG = 120


def run(
    workloads: Sequence[Workload],
    contenders: Collection[str],
    start: Start,
    results: Results,
    seconds: float,
    profile: bool = False,
) -> None:
    """Half of the `seconds` is for loading. Whatever is not done in time counts as a failure."""
    begin = time.monotonic()
    with contextlib.ExitStack() as everything:
        entries = []
        loading: dict[Process, str] = {}
        for workload in installed(workloads, results):
            stack = everything.enter_context(contextlib.ExitStack())
            processes = start_processes(workload, contenders, start, stack)
            entries.append((workload, processes, stack))
            # A shared process goes by the name of its first contender.
            for name, process in processes.items():
                loading.setdefault(process, f"{workload.key}: {name}")
        contest.wait_for({name: each for each, name in loading.items()}, begin + seconds / 2)

        for workload, processes, stack in entries:
            with stack:
                facts, failures = measure(processes, begin + seconds, profile)
            results.add_contest(workload, facts, failures)
            print(f"{time.monotonic() - begin:5.0f} s  {workload.key}")
            print(*progress(facts, failures), sep="\n", flush=True)


def installed(workloads: Sequence[Workload], results: Results) -> list[Workload]:
    """Reports the others as skipped."""
    found = []
    for workload in workloads:
        if workload.package and not importlib.util.find_spec(workload.package):
            results.skipped.append(f"{workload.key}, for want of {workload.package}")
        else:
            found.append(workload)
    return found


def start_processes(
    workload: Workload, contenders: Collection[str], start: Start, stack: contextlib.ExitStack
) -> dict[str, Process]:
    """The process of each contender, in the order in which they are timed."""
    processes = {}
    shared = None
    for name in (name for name in workload.contenders if name in contenders):
        if name in INDUCTORS:
            processes[name] = stack.enter_context(start(workload, name))
        else:
            shared = shared or stack.enter_context(start(workload, name))
            processes[name] = shared
    return processes


def measure(
    processes: Mapping[str, Process], deadline: float, profile: bool
) -> tuple[dict[str, Message], dict[str, str]]:
    """Gives each contender's facts, with its median as "figure", and the failures.

    A contender is timed before the next one is prepared, so reprise cannot have slowed the
    hand-written graph. Profiles come last, as profiling slows a process.
    """

    def ask(command: str, name: str) -> Message:
        now = time.monotonic()
        if now >= deadline:
            raise ContenderError("the deadline passed before its turn")
        processes[name].wait_until_loaded()
        return processes[name].ask(f"{command} {name}", min(deadline, now + SECONDS_UNTIL_HUNG))

    facts = {}
    failures = {}
    for name in processes:
        try:
            found = ask("prepare", name)
            if not found["distance"] < LARGEST_DISTANCE[name]:
                problem = f"its result is off by {found['distance']:.3g} of eager's norm"
                raise ContenderError("\n".join([problem, *found.get("notes", ())]))
            facts[name] = found | {"figure": statistics.median(ask("time", name)["samples"])}
        except ContenderError as error:
            failures[name] = str(error)
    for name in list(facts) if profile else ():
        try:
            facts[name] |= ask("profile", name)
        except ContenderError as error:
            failures[name] = str(error)
            del facts[name]
    return facts, failures


def progress(facts: Mapping[str, Message], failures: Mapping[str, str]) -> list[str]:
    """One workload's figures and reprise's notes, to be shown as soon as they are known."""
    lines = []
    for name, each in facts.items():
        set_up = f", set up in {each['seconds']:.1f} s" if "seconds" in each else ""
        lines.append(f"  {name}: {each['figure']:,.0f} us, off by {each['distance']:.0e}{set_up}")
        lines += [f"    note: {note}" for note in each.get("notes", ())]
    return lines + [f"  {name}: FAILED: {reason}" for name, reason in failures.items()]
