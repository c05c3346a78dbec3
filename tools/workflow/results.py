"""Counts test cases in Meson's log. Meson's own summary counts a whole file of them as one test."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

Status = Literal["passed", "failed", "skipped"]
NO_GPU = "there is no GPU"


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: Status
    name: str
    reason: str = ""


def read(log: Path) -> list[Outcome]:
    tests = map(json.loads, log.read_text().splitlines())
    return [outcome for test in tests for outcome in outcomes_of(test)]


def outcomes_of(test: Mapping[str, Any]) -> Iterator[Outcome]:
    """One outcome for each case of a test that speaks TAP, and one in all for any other test."""
    name = test["name"].split("reprise:", 1)[-1]  # The suites and the project come before it.
    output = test["stdout"]
    ending = f"{test['result']} with status {test['returncode']}"
    plan = re.match(r"1\.\.(\d+)\n", output)
    if not plan:
        if test["result"] == "SKIP":
            yield Outcome("skipped", name, output.strip().removeprefix("skipped: "))
        elif test["result"] == "OK":
            yield Outcome("passed", name)
        else:
            yield Outcome("failed", name, ending)
        return

    cases = re.findall(r"(?m)^(ok|not ok) \d+ (.*?)(?: # SKIP (.*))?$", output)
    for verdict, label, reason in cases:
        if verdict == "not ok":
            yield Outcome("failed", label, f"in {name}")
        else:
            yield Outcome("skipped" if reason else "passed", label, reason)

    if unfinished := int(plan[1]) - len(cases):
        running = output.splitlines()[-1].removeprefix("# running ")
        yield Outcome("failed", running, f"{ending} in {name}")
        yield from [Outcome("failed", name, "a later case did not run")] * (unfinished - 1)
    elif test["result"] not in ("OK", "SKIP") and all(verdict == "ok" for verdict, _, _ in cases):
        yield Outcome("failed", name, f"{ending} after its last case")


def summarize(outcomes: Sequence[Outcome]) -> int:
    """Lists what did not pass, prints the closing line, and gives the exit status."""
    print()
    for outcome, times in Counter(outcomes).items():
        if outcome.status != "passed" and outcome.reason != NO_GPU:
            repeats = f", {times} times" if times > 1 else ""
            print(f"{outcome.status.upper()}: {outcome.name} ({outcome.reason}{repeats})")
    if without_gpu := sum(outcome.reason == NO_GPU for outcome in outcomes):
        print(f"No GPU was found, so {without_gpu} GPU tests were skipped.")
    if not outcomes:
        print("No test was selected.")
    count = Counter(outcome.status for outcome in outcomes)
    print(f"{count['passed']} passed, {count['failed']} failed, {count['skipped']} skipped")
    return 1 if count["failed"] or not outcomes else 0
