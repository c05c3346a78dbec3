"""The benchmarks that measure whole rows in one process."""

import itertools
import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .tables import Row, Table, Target

ROOT = Path(__file__).resolve().parents[2]
SKIP_STATUS = 77


@dataclass
class Outcome:
    tables: list[Table] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    machine: dict[str, str] = field(default_factory=dict)
    skipped: bool = False


def run(command: Sequence[str | Path]) -> Outcome:
    """Reads the lines of JSON that benchmarks/suite.hpp writes."""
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
        return Outcome(failures=["a file did not compile"])
    by_hand, ours = (usage.ru_utime + usage.ru_stime for _, _, usage in endings)
    figures = [by_hand, ours, ours / by_hand]
    row = Row("<torch/torch.h> and one capture", figures, [Target(-1, "<=", 1.5)])
    return Outcome([Table("Compile time at -O2, s", ["hand-written", "reprise", "ratio"], [row])])
