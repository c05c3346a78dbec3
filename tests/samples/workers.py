"""A pool of processes that survives those that crash or hang, and finds out who is to blame.

A worker says which stage it enters: eager code, or reprise in one of its modes. If the worker is
lost in eager code, the operator is skipped, since PyTorch itself cannot run its samples. If it is
lost in reprise, the operator has crashed or hung. Either way a new worker takes its place, because
a failed kernel leaves the CUDA context unusable.
"""

import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Protocol

from verdicts import Kind, Result, Verdict

EAGER_STAGE = "eager"
MOST_FAILED_STARTS = 30


class Job(Protocol):
    modes: Sequence[str]

    def start(self) -> None:
        """Runs once in each worker."""

    def results(self, name: str, enter: Callable[[str], None]) -> Iterator[Result]:
        """Tries one operator. It calls `enter` with EAGER_STAGE or a mode as it goes."""


def work(job: Job, pipe: Connection, log: str) -> None:
    """A worker's life. It sends stages, results, and None when it wants the next name."""
    os.dup2(os.open(log, os.O_WRONLY), 2)
    try:
        job.start()
        pipe.send(None)
        while name := pipe.recv():
            for result in job.results(name, pipe.send):
                pipe.send(result)
            pipe.send(None)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(3)  # Destructors might hang on a broken CUDA context.
    os._exit(0)


class Worker:
    """The pool's end of one process."""

    def __init__(self, job: Job, start_method: str) -> None:
        self.name: str | None = None
        self.stage: str | None = None
        self.last_heard = time.monotonic()
        self.log = tempfile.NamedTemporaryFile("w+", errors="replace")  # noqa: SIM115
        context = multiprocessing.get_context(start_method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(job, theirs, self.log.name))
        self.process.start()
        theirs.close()

    def end(self, patience: float = 0) -> str:
        """Gives the exit status and the last words. `patience` is the time to exit by itself."""
        self.process.join(patience)
        self.process.kill()
        self.process.join(5)
        with self.log, self.pipe:
            return f"status {self.process.exitcode}: {self.log.read()[-900:].strip()}"


class Pool:
    """A worker counts as hung after `patience` seconds without a message."""

    def __init__(self, job: Job, names: Sequence[str], size: int, patience: float) -> None:
        self.job = job
        self.waiting = deque(names)
        self.size = size
        self.patience = patience
        self.workers: list[Worker] = []
        self.dismissed: list[Worker] = []
        self.failed_starts = 0

    def results(self, deadline: float) -> Iterator[Result]:
        """Gives results as they come, until all are there or time.monotonic() is at `deadline`."""
        try:
            for _ in range(min(self.size, len(self.waiting))):
                self.start_worker()
            while self.workers and time.monotonic() < deadline:
                ready = multiprocessing.connection.wait([each.pipe for each in self.workers], 0.3)
                for worker in list(self.workers):
                    if worker.pipe in ready:
                        yield from self.hear(worker)
                    elif time.monotonic() - worker.last_heard > self.patience:
                        yield from self.replace(worker, Kind.HUNG, worker.end())
        finally:
            for worker in self.workers + self.dismissed:
                worker.end()

    def start_worker(self) -> None:
        # A fork cannot use the GPU if an import has started CUDA. A spawned process always can.
        self.workers.append(Worker(self.job, "spawn" if self.failed_starts else "fork"))

    def hear(self, worker: Worker) -> Iterator[Result]:
        try:
            message = worker.pipe.recv()
            if message is None:
                self.assign(worker)
        except (EOFError, OSError):
            yield from self.replace(worker, Kind.CRASHED, worker.end(patience=2))
            return
        worker.last_heard = time.monotonic()
        if isinstance(message, str):
            worker.stage = message
        elif isinstance(message, Result):
            yield message

    def assign(self, worker: Worker) -> None:
        worker.name = self.waiting.popleft() if self.waiting else None
        worker.stage = None
        worker.pipe.send(worker.name)
        if worker.name is None:
            self.workers.remove(worker)
            self.dismissed.append(worker)

    def replace(self, worker: Worker, kind: Kind, ending: str) -> Iterator[Result]:
        """Starts another worker for one that has ended, and gives the results of its operator."""
        self.workers.remove(worker)
        if worker.name is None:
            if not self.failed_starts:
                print(f"A worker did not start: {ending}", flush=True)
            self.failed_starts += 1
        elif worker.stage == EAGER_STAGE:
            yield Result(worker.name, "", [Verdict(Kind.SKIPPED, f"eager {kind.value}, {ending}")])
        else:
            modes = self.job.modes
            for mode in modes[modes.index(worker.stage) if worker.stage else 0 :]:
                yield Result(worker.name, mode, [Verdict(kind, ending)])
        if self.waiting and self.failed_starts < MOST_FAILED_STARTS:
            self.start_worker()
