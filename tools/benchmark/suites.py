"""The benchmarks that measure whole rows in one process."""

import itertools
import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from .tables import Row, Table, Target

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = "tools/benchmark/programs"  # The same path holds in the source and in a build folder.
SKIP_STATUS = 77
SEPARATE = "-DREPRISE_SEPARATE_COMPILATION"
# A row's name and bound, and the file that it compiles, with its macros.
COMPILED: Sequence[tuple[str, float | None, str, Sequence[str]]] = (
    ("One capture, separate compilation", 1.15, "with_reprise.cpp", [SEPARATE]),
    ("Only calls, graph_exec.hpp", 1.15, "only_calls.cpp", ["-DHEADER=<reprise/graph_exec.hpp>"]),
    ("Only calls, reprise.hpp", 1.15, "only_calls.cpp", ["-DHEADER=<reprise/reprise.hpp>"]),
    ("One capture", None, "with_reprise.cpp", []),
)


@dataclass
class Outcome:
    tables: list[Table] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    machine: dict[str, str] = field(default_factory=dict)
    skipped: bool = False


def run(command: Sequence[str | Path]) -> Outcome:
    """Reads the lines of JSON that programs/suite.hpp writes."""
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    outcome = Outcome(skipped=done.returncode == SKIP_STATUS)
    for message in (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")):
        if "failure" in message:
            outcome.failures.append(message["failure"])
        elif "card" in message:
            outcome.machine = message
        else:
            if not outcome.tables or outcome.tables[-1].title != message["title"]:
                outcome.tables.append(Table(message["title"], message["columns"]))
            targets = []
            if "bound" in message:
                targets.append(Target(-1, message["relation"], message["bound"]))
            outcome.tables[-1].rows.append(Row(message["name"], message["figures"], targets))
    if done.returncode != 0 and not outcome.skipped and not outcome.failures:
        outcome.failures.append(f"exit status {done.returncode}")
    return outcome


def compile_time(build: Path) -> Outcome:
    """CPU seconds for files that include <torch/torch.h>: -O2, no precompiled header."""
    entries = json.loads((build / "compile_commands.json").read_text())
    entry = next(each for each in entries if each["file"].endswith(f"{PROGRAMS}/overhead.cpp"))
    words = shlex.split(entry["command"])
    words = words[1:] if Path(words[0]).name in ("ccache", "sccache") else words
    command = [words[0], "-O2", "-c", "-o", os.devnull]
    for previous, word in itertools.pairwise(words):
        kept = word.startswith(("-I", "-isystem", "-D", "-std=")) or previous == "-isystem"
        if kept and word != SEPARATE:
            command.append(word)

    def seconds(file: str, defines: Sequence[str] = ()) -> float | None:
        words = [*command, *defines, str(ROOT / PROGRAMS / "compile_time" / file)]
        compiler = subprocess.Popen(words, cwd=entry["directory"])
        _, status, usage = os.wait4(compiler.pid, 0)
        return usage.ru_utime + usage.ru_stime if status == 0 else None

    with ThreadPoolExecutor(2) as pool:
        baseline = [pool.submit(seconds, "by_hand.cpp") for _ in range(2)]
        ours = [pool.submit(seconds, file, defines) for _, _, file, defines in COMPILED]
    times = [time for each in baseline + ours if (time := each.result()) is not None]
    if len(times) < len(baseline + ours):
        return Outcome(failures=["a file did not compile"])
    by_hand = min(times[:2])
    rows = [
        Row(name, [by_hand, time, time / by_hand], [Target(-1, "<=", bound)] if bound else [])
        for (name, bound, _, _), time in zip(COMPILED, times[2:], strict=True)
    ]
    return Outcome([Table("Compile time at -O2, s", ["hand-written", "reprise", "ratio"], rows)])
