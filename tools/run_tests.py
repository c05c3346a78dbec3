#!/usr/bin/env python3
"""Runs a doctest program's cases in parallel, and survives those that crash or hang.

Cases in the suites "gpu" and "gpu-isolated" are skipped where there is no GPU. An isolated case
gets a process of its own, with the variable set that its description "env NAME=value" gives.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import fnmatch
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Protocol
from xml.etree import ElementTree

from probe import gpu_architectures

CORES = len(os.sched_getaffinity(0))
GPU_PROCESSES = 8
SKIP_STATUS = 77
GIST_LINES = 4  # of a failure, repeated in the summary; all of it is printed when it happens
MEMCHECK_FILES = ("*staging*_test.cpp", "*/kernel/*")
MEMCHECK_ARGS = ("--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "86")
MEMCHECK_SLOWDOWN = 3
EXPANDABLE_FILES = "*/graph/*"
EXPANDABLE_ENV = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: str  # passed, failed or skipped
    name: str
    seconds: float = 0.0
    details: str = ""


class Job(Protocol):
    @property
    def title(self) -> str: ...
    @property
    def needs_gpu(self) -> bool: ...
    @property
    def timeout(self) -> float: ...
    @property
    def names(self) -> list[str]: ...
    def run(self) -> Iterator[Outcome]: ...


running: set[int] = set()
interrupted = threading.Event()


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


@contextlib.contextmanager
def started(
    command: Sequence[str], env: Mapping[str, str], log: IO[bytes], cwd: str | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """A process in its own group, all of which ends with the block."""
    if interrupted.is_set():
        raise KeyboardInterrupt
    with subprocess.Popen(
        command,
        # Tests run side by side, and idle OpenMP threads spin.
        env={"OMP_NUM_THREADS": "1", **os.environ, **env},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    ) as process:
        running.add(process.pid)
        try:
            yield process
        finally:
            kill_group(process.pid)
            running.discard(process.pid)


def contents(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace").rstrip()


def describe_exit(status: int) -> str:
    if status < 0:
        return f"the process was ended by {signal.Signals(-status).name}"
    return f"the process exited with status {status}"


@dataclasses.dataclass(frozen=True)
class Command:
    """A test that is a whole process: status 0 passes, 77 skips."""

    title: str
    command: Sequence[str]
    timeout: float
    needs_gpu: bool = False
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    cwd: str | None = None

    @property
    def names(self) -> list[str]:
        return [self.title]

    def run(self) -> Iterator[Outcome]:
        begin = time.monotonic()
        with tempfile.TemporaryFile() as log:
            try:
                with started(self.command, self.env, log, self.cwd) as process:
                    code = process.wait(self.timeout)
                status = {0: "passed", SKIP_STATUS: "skipped"}.get(code, "failed")
                ending = describe_exit(code) if status == "failed" else ""
            except (subprocess.TimeoutExpired, OSError) as error:
                status, ending = "failed", str(error)
            details = f"{contents(log)}\n{ending}".strip()
        yield Outcome(status, self.title, time.monotonic() - begin, details)


@dataclasses.dataclass(frozen=True)
class Unlisted:
    """Stands for the cases of a program that does not even start."""

    title: str
    reason: str
    timeout: float = 0
    needs_gpu: bool = False

    @property
    def names(self) -> list[str]:
        return [self.title]

    def run(self) -> Iterator[Outcome]:
        yield Outcome("failed", self.title, details=self.reason)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    file: str
    line: str
    suite: str
    description: str

    @property
    def short_file(self) -> str:
        return "/".join(Path(self.file).parts[-2:])


def list_cases(binary: str) -> list[Case]:
    # Unlike --list-test-cases, the report of a run that skips everything has the descriptions.
    with tempfile.NamedTemporaryFile() as report:
        command = [binary, "--reporters=xml", "--test-case-exclude=*", f"--out={report.name}"]
        subprocess.run(command, check=True, timeout=120)
        suites = ElementTree.parse(report.name).iter("TestSuite")
    return [
        Case(
            case.attrib["name"],
            case.attrib["filename"],
            case.attrib["line"],
            suite.get("name", ""),
            case.get("description", ""),
        )
        for suite in suites
        for case in suite.iter("TestCase")
    ]


def complaints(element: ElementTree.Element) -> Iterator[str]:
    """doctest's XML for one case, as text."""
    for child in element:
        text = {part.tag: (part.text or "").strip() for part in child}
        if child.tag == "SubCase":
            yield from (f"[{child.get('name')}] {line}" for line in complaints(child))
        elif child.tag == "Exception":
            kind = "crashed" if child.get("crash") == "true" else "threw"
            yield f"{kind}: {(child.text or '').strip()}"
        elif child.tag in ("Expression", "Message"):
            subject = text.get("Original") or text.get("Text", "")
            yield f"{child.get('filename')}:{child.get('line')}: {child.get('type')}( {subject} )"
            for part in child:
                if part.tag not in ("Original", "Text"):
                    yield f"  {part.tag.lower()}: {(part.text or '').strip()}"


class Report:
    """doctest's XML report, read while it is being written."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.parser: ElementTree.XMLPullParser[ElementTree.Element]
        self.parser = ElementTree.XMLPullParser(["start", "end"])
        self.open_case: ElementTree.Element | None = None

    def finished_cases(self) -> Iterator[ElementTree.Element]:
        self.parser.feed(self.file.read())
        # A crash may tear the report; what is left unfinished is then blamed for it.
        with contextlib.suppress(ElementTree.ParseError):
            for event in self.parser.read_events():
                element = event[-1]
                if isinstance(element, ElementTree.Element) and element.tag == "TestCase":
                    self.open_case = element if event[0] == "start" else None
                    if event[0] == "end" and element.get("skipped") != "true":
                        yield element


@dataclasses.dataclass(frozen=True)
class Batch:
    """Cases of one file and suite. They share a process until one of them fails."""

    binary: str
    cases: Sequence[Case]
    timeout: float
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    wrapper: Sequence[str] = ()
    variant: str = ""

    @property
    def title(self) -> str:
        first = self.cases[0]
        return self.label(first) if len(self.cases) == 1 else first.short_file + self.variant

    @property
    def needs_gpu(self) -> bool:
        return self.cases[0].suite in ("gpu", "gpu-isolated")

    @property
    def names(self) -> list[str]:
        return [self.label(case) for case in self.cases]

    def label(self, case: Case) -> str:
        return f"{case.short_file}: {case.name}{self.variant}"

    def command(self, cases: Sequence[Case], report: str) -> list[str]:
        def pattern(text: str) -> str:
            return re.sub(r"[,*\\]", "?", text)

        suite = cases[0].suite
        return [
            *self.wrapper,
            self.binary,
            "--reporters=xml",
            f"--out={report}",
            "--duration=true",
            "--case-sensitive=true",
            "--no-breaks=true",
            f"--source-file={pattern(cases[0].file)}",
            f"--test-suite={pattern(suite)}" if suite else "--test-suite-exclude=?*",
            "--test-case=" + ",".join(pattern(case.name) for case in cases),
        ]

    def run(self) -> Iterator[Outcome]:
        pending = list(self.cases)
        while pending:
            yield from self.run_one_process(pending)

    def run_one_process(self, pending: list[Case]) -> list[Outcome]:
        """Takes at least one case out of `pending`. A failure ends the process, since it may have
        left a capture open or the CUDA context broken."""
        passed: list[Outcome] = []
        with tempfile.NamedTemporaryFile() as xml, tempfile.TemporaryFile() as log:
            report = Report(xml)

            def take(element: ElementTree.Element | None) -> Case | None:
                key = None if element is None else (element.get("name"), element.get("line"))
                case = next((c for c in pending if (c.name, c.line) == key), None)
                if case:
                    pending.remove(case)
                return case

            def failure(name: str, *lines: str) -> list[Outcome]:
                if passed:
                    lines += (f"(the same process had just passed {passed[-1].name})",)
                details = "\n".join(filter(None, [*lines, contents(log)]))
                return [*passed, Outcome("failed", name, time.monotonic() - since, details)]

            with started(self.command(pending, xml.name), self.env, log) as process:
                since = time.monotonic()
                code = None
                while code is None and time.monotonic() - since < self.timeout:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        code = process.wait(0.05)
                    for element in report.finished_cases():
                        totals = element.find("OverallResultsAsserts")
                        if totals is None or not (case := take(element)):
                            continue
                        if totals.get("test_case_success") != "true":
                            kill_group(process.pid)
                            return failure(self.label(case), *complaints(element))
                        seconds = float(totals.get("duration", 0))
                        passed.append(Outcome("passed", self.label(case), seconds))
                        since = time.monotonic()

            if code == 0 and not pending:
                return passed
            ending = f"no result after {self.timeout:g} s" if code is None else describe_exit(code)
            if not pending:
                return failure(f"{self.title}: after its last case", ending)
            so_far = [] if report.open_case is None else complaints(report.open_case)
            return failure(self.label(take(report.open_case) or pending.pop(0)), *so_far, ending)


def selected(name: str, options: argparse.Namespace) -> bool:
    def matches(patterns: Sequence[str]) -> bool:
        return any(fnmatch.fnmatch(name, f"*{pattern}*") for pattern in patterns)

    return matches(options.filter or [""]) and not matches(options.exclude or [])


def sanitizer() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if found := shutil.which("compute-sanitizer") or shutil.which(toolkit / "compute-sanitizer"):
        return str(found)
    sys.exit(f"--sanitize needs compute-sanitizer, which is neither on PATH nor in {toolkit}.")


def doctest_jobs(binary: str, options: argparse.Namespace, has_gpu: bool) -> list[Job]:
    try:
        listed = list_cases(binary)
    except (OSError, subprocess.SubprocessError, ElementTree.ParseError) as error:
        return [Unlisted(binary, str(error))]
    groups: dict[object, list[Case]] = defaultdict(list)
    for case in listed:
        if selected(f"{case.short_file}: {case.name}", options):
            groups[case if case.suite == "gpu-isolated" else (case.file, case.suite)].append(case)

    jobs: list[Job] = []
    for cases in groups.values():
        first = cases[0]
        setting = re.fullmatch(r"env (\w+)=(.*)", first.description)
        env = {setting[1]: setting[2]} if setting and first.suite == "gpu-isolated" else {}
        batch = Batch(binary, cases, options.timeout, env)
        jobs.append(batch)
        path = "/" + first.file
        if has_gpu and first.suite == "gpu" and fnmatch.fnmatch(path, EXPANDABLE_FILES):
            jobs.append(dataclasses.replace(batch, env=EXPANDABLE_ENV, variant=" [expandable]"))
        memcheck = any(fnmatch.fnmatch(path, pattern) for pattern in MEMCHECK_FILES)
        if options.sanitize and batch.needs_gpu and memcheck:
            wrapper = [sanitizer(), *MEMCHECK_ARGS] if has_gpu else []
            timeout = options.timeout * MEMCHECK_SLOWDOWN
            jobs.insert(0, Batch(binary, cases, timeout, env, wrapper, " [memcheck]"))
    return jobs


def run_jobs(jobs: Sequence[Job], options: argparse.Namespace, has_gpu: bool) -> list[Outcome]:
    gpu_slots = threading.Semaphore(GPU_PROCESSES)

    def run(job: Job) -> list[Outcome]:
        if job.needs_gpu and not has_gpu:
            status = "failed" if options.gpu else "skipped"
            return [Outcome(status, name, details="no GPU") for name in job.names]
        with gpu_slots if job.needs_gpu else contextlib.nullcontext():
            begin = time.monotonic()
            outcomes = list(job.run())
        worst = min((o.status for o in outcomes), key=["failed", "skipped", "passed"].index)
        count = f"{len(outcomes)} cases, " if len(outcomes) > 1 else ""
        line = f"{worst:7} {job.title} ({count}{time.monotonic() - begin:.1f} s)\n"
        failures = (
            f"\nFAILED: {o.name}\n{o.details}\n\n" for o in outcomes if o.status == "failed"
        )
        print(line + "".join(failures), end="", flush=True)
        return outcomes

    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            return [outcome for outcomes in pool.map(run, jobs) for outcome in outcomes]
        except KeyboardInterrupt:
            interrupted.set()
            for leader in list(running):
                kill_group(leader)
            raise


def summarize(outcomes: Sequence[Outcome]) -> int:
    """Lists what did not pass, prints the closing line, and gives the exit status."""
    if slow := sorted((o for o in outcomes if o.seconds >= 1), key=lambda o: -o.seconds)[:5]:
        print("\nSlowest:", *(f"{o.seconds:6.1f} s  {o.name}" for o in slow), sep="\n")
    without_gpu = [o for o in outcomes if o.details == "no GPU"]
    for outcome in outcomes:
        if outcome.status != "passed" and outcome not in without_gpu:
            gist = outcome.details.splitlines()[:GIST_LINES]
            print(f"\n{outcome.status.upper()}: {outcome.name}", *gist, sep="\n  ")
    if without_gpu:
        print(f"\nNo GPU was found: {len(without_gpu)} GPU tests {without_gpu[0].status}.")
    if not outcomes:
        print("No test matches the filter.")
    count = Counter(outcome.status for outcome in outcomes)
    print(f"\n{count['passed']} passed, {count['failed']} failed, {count['skipped']} skipped")
    return 1 if count["failed"] or not outcomes else 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", action="store_true", help="count a missing GPU as a failure")
    parser.add_argument(
        "--sanitize",
        action="store_true",
        help="also run the staging and kernel tests under compute-sanitizer",
    )
    parser.add_argument(
        "--filter",
        action="append",
        help='run tests whose "area/file.cpp: name" contains this; * is a wildcard; repeatable',
    )
    parser.add_argument("--exclude", action="append", help="leave out tests that match this")
    parser.add_argument("--timeout", type=float, default=120, help="seconds allowed for one test")
    parser.add_argument("-j", "--jobs", type=int, default=CORES, help="processes at once")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=os.path.abspath, nargs="+")
    add_arguments(parser)
    options = parser.parse_args()
    has_gpu = bool(gpu_architectures())
    jobs = [job for binary in options.binary for job in doctest_jobs(binary, options, has_gpu)]
    return summarize(run_jobs(jobs, options, has_gpu))


if __name__ == "__main__":
    sys.exit(main())
