"""Times the contenders of one workload, each in a process of its own.

In a shared process one contender can slow the others. Each process answers a line on its standard
input with one line of JSON, or with {"failure": reason}, and leaves the GPU idle in between:

    at its start   {}, once it has loaded the workload
    prepare        {"card", "libtorch", "fingerprint", other facts}, once it has made its graph
    time           {"samples": [figure, ...]}
    probe          {"node_us": the time of a node in a chain of tiny kernels}
    profile        {"kernels": [{"name", "launches", "us"}, ...]}
"""

import contextlib
import json
import math
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

Message = dict[str, Any]
Fingerprint = Sequence[Sequence[float | None]]

ROUNDS = 9
# Fused kernels round differently, most of all in bfloat16.
TOLERANCE = 0.05


class ContenderError(Exception):
    """A contender could not start, failed or gave wrong results."""


class Process:
    """A contender. Used as a context manager, it does not outlive the block.

    A deadline is a value of time.monotonic(). A process that has not answered by then is killed.
    """

    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipe = subprocess.PIPE
        self.child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self.log, env=env, text=True
        )
        self.loaded = False
        self.overdue = False

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(BrokenPipeError), self.log, self.child:
            self.child.kill()

    def wait_until_loaded(self, deadline: float | None = None) -> None:
        if not self.loaded:
            self.receive(deadline)
            self.loaded = True

    def ask(self, command: str, deadline: float | None = None) -> Message:
        assert self.child.stdin
        with contextlib.suppress(BrokenPipeError):  # `receive` finds the reason.
            print(command, file=self.child.stdin, flush=True)
        return self.receive(deadline)

    def receive(self, deadline: float | None) -> Message:
        assert self.child.stdout
        with contextlib.nullcontext() if deadline is None else self.killed_at(deadline):
            for line in self.child.stdout:
                if line.startswith("{"):  # Libraries print here too.
                    return accepted(line)
            raise self.ending(self.child.wait())

    @contextlib.contextmanager
    def killed_at(self, deadline: float) -> Iterator[None]:
        def kill() -> None:
            self.overdue = True
            self.child.kill()

        timer = threading.Timer(deadline - time.monotonic(), kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def finish(self) -> None:
        """Ends the process, which may have a last check to make."""
        rest, _ = self.child.communicate()
        for line in rest.splitlines():
            if line.startswith("{"):
                accepted(line)
        if self.child.returncode != 0:
            raise self.ending(self.child.returncode)

    def ending(self, status: int) -> ContenderError:
        self.log.seek(0)
        cause = "its process did not answer in time" if self.overdue else f"exit status {status}"
        return ContenderError(f"{cause}\n{self.log.read()[-2000:]}".strip())


def wait_for(processes: Mapping[str, Process], deadline: float | None = None) -> None:
    """Waits until each has loaded its workload or has failed, and says when that happens."""
    if not processes:
        return
    print(f"Waiting for {len(processes)} processes to load and compile", flush=True)
    start = time.monotonic()
    pool = ThreadPoolExecutor(len(processes))
    waits = {
        pool.submit(process.wait_until_loaded, deadline): name
        for name, process in processes.items()
    }
    pool.shutdown(wait=False)
    for done in as_completed(waits):
        outcome = done.exception() or "ready"  # A failure shows again in its contest.
        print(f"{time.monotonic() - start:5.0f} s  {waits[done]}: {outcome}", flush=True)


def accepted(line: str) -> Message:
    message: Message = json.loads(line)
    if "failure" in message:
        raise ContenderError(message["failure"])
    return message


def disagreement(found: Fingerprint, expected: Fingerprint) -> str | None:
    """How two contenders' results differ, each relative to its largest value, if they do."""
    if list(map(len, found)) != list(map(len, expected)):
        return "its results have other shapes"
    for index, parts in enumerate(zip(found, expected, strict=True)):
        ours, theirs = ([x for x in part if x is not None and math.isfinite(x)] for part in parts)
        if not len(ours) == len(theirs) == len(parts[0]):
            return f"result {index} is not finite"
        scale = max(map(abs, theirs))
        error = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        if not error < TOLERANCE * scale:
            return f"result {index} is off by {error:.3g} where values reach {scale:.3g}"
    return None


def compete(
    processes: Mapping[str, Process],
    timed: Collection[str],
    afterwards: Callable[[str], Sequence[str]],
) -> tuple[dict[str, Message], dict[str, str]]:
    """Gives each contender's facts, with its median as "figure" if it is timed, and the failures.

    The first process has the results that the others must match. `afterwards` gives further
    commands for each, whose answers join its facts; they come last, as profiling slows a process.
    """
    facts: dict[str, Message] = {name: {} for name in processes}
    failures = {}

    @contextlib.contextmanager
    def dropping_if_failed(name: str) -> Iterator[Process]:
        try:
            yield processes[name]
        except ContenderError as error:
            failures[name] = str(error)
            del facts[name]

    for name in list(facts):
        with dropping_if_failed(name) as process:
            process.wait_until_loaded()
    reference = next(iter(processes))
    expected = None
    for name in list(facts):
        with dropping_if_failed(name) as process:
            facts[name] = process.ask("prepare")
            found = facts[name].pop("fingerprint")
            expected = found if name == reference else expected
            if expected is None:
                raise ContenderError(f"there are no results of {reference} to compare with")
            if problem := disagreement(found, expected):
                raise ContenderError(problem)

    samples: dict[str, list[float]] = {name: [] for name in timed}
    for number in range(ROUNDS):
        for name in [name for name in facts if name in timed][:: -1 if number % 2 else 1]:
            with dropping_if_failed(name) as process:
                samples[name] += process.ask("time")["samples"]
    for name in list(facts):
        with dropping_if_failed(name) as process:
            for command in afterwards(name):
                facts[name] |= process.ask(command)
            process.finish()
            if name in timed:
                facts[name]["figure"] = statistics.median(samples[name])
    return facts, failures
