"""Running programs, and stopping with a message when one fails."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shlex
import subprocess
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
VENV = ROOT / ".venv"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reprise"

Word = str | Path


class StepError(Exception):
    """A step failed; the message is all that the user needs to see."""


def say(message: str) -> None:
    print(f"== {message}", flush=True)


def run(*command: Word, cwd: Path = ROOT, env: Mapping[str, str] = {}, quiet: bool = False) -> str:
    """With `quiet` the output is returned, and shown only as part of a failure."""
    words = list(map(str, command))
    try:
        result = subprocess.run(
            words, cwd=cwd, env={**os.environ, **env}, capture_output=quiet, text=True
        )
    except OSError as error:
        raise StepError(f"{words[0]} could not be started: {error.strerror}") from error
    if result.returncode != 0:
        output = result.stdout + result.stderr if quiet else ""
        shown = textwrap.shorten(shlex.join(words), 1500)
        raise StepError(f"{output}`{shown}` exited with status {result.returncode}")
    return result.stdout or ""


def succeeds(*command: Word) -> bool:
    try:
        run(*command, quiet=True)
    except StepError:
        return False
    return True


def run_all(steps: Mapping[str, Callable[[], object]], jobs: int = CORES) -> None:
    """Runs every step, several at once, and reports each with its time."""

    def attempt(name: str) -> tuple[bool, str]:
        begin = time.monotonic()
        try:
            steps[name]()
        except StepError as error:
            return False, f"FAILED {name} ({time.monotonic() - begin:.0f} s)\n{error}"
        return True, f"ok     {name} ({time.monotonic() - begin:.0f} s)"

    failed = []
    with ThreadPoolExecutor(jobs) as pool:
        futures = {pool.submit(attempt, name): name for name in steps}
        for future in as_completed(futures):
            passed, text = future.result()
            print(text, flush=True)
            failed += [] if passed else [futures[future]]
    if failed:
        raise StepError(f"Failed: {', '.join(failed)}")


@contextlib.contextmanager
def exclusive(directory: Path) -> Iterator[None]:
    """Keeps two commands from installing into one folder at once."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def sources(folders: Sequence[str], *patterns: str) -> list[Path]:
    return sorted(p for f in folders for pattern in patterns for p in (ROOT / f).rglob(pattern))
