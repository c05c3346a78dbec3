"""What a run has measured, and the file that holds it.

The file also keeps the contenders that a run leaves out, as long as card and libtorch stay the
same. So Inductor's column is measured once, and stands beside each later run.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import profiles, report
from .catalog import Workload
from .contest import Message
from .suites import Outcome
from .tables import Table

MACHINE = ("card", "libtorch")


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            earlier = json.loads(path.read_text()) if path.exists() else {}
            self.machine = {key: earlier[key] for key in MACHINE if key in earlier}
            self.measurements: report.Measurements = earlier.get("measurements", {})
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise SystemExit(f"{path} holds no benchmark results ({error}); move it") from error
        self.contests: list[report.Result] = []
        self.more_tables: list[Table] = []
        self.failures: list[str] = []
        self.warnings: list[str] = []
        self.skipped: list[str] = []

    def measured_on(self, facts: Message) -> None:
        machine = {key: facts[key] for key in MACHINE}
        if machine != self.machine:
            self.machine, self.measurements = machine, {}

    def add_contest(
        self, workload: Workload, facts: Mapping[str, Message], failures: Mapping[str, str]
    ) -> None:
        for each in facts.values():
            self.measured_on(each)
        kept = self.measurements.setdefault(workload.key, {})
        for name, reason in failures.items():
            kept.pop(name, None)  # An earlier figure must not stand in for a failure.
            self.failures.append(f"{workload.key}: {name}: {reason}")
        timed = {name: each for name, each in facts.items() if "figure" in each}
        kept.update(timed)
        self.contests.append(report.Result(workload, kept, set(timed)))
        self.warnings += [f"{workload.key}: {text}" for text in report.disturbed(facts)]
        if profiled := {name: each for name, each in facts.items() if "kernels" in each}:
            self.more_tables.append(profiles.profile_of(workload.key, profiled))
        self.save()

    def add_suite(self, part: str, outcome: Outcome) -> None:
        if outcome.machine:
            self.measured_on(outcome.machine)
        self.more_tables += outcome.tables
        self.failures += [f"{part}: {reason}" for reason in outcome.failures]
        self.skipped += [part] * outcome.skipped
        self.save()

    @property
    def tables(self) -> Sequence[Table]:
        return report.tables_of(self.contests) + self.more_tables

    def save(self) -> None:
        """Called after each step, so that an interrupted run keeps what it has."""
        contents = {
            **self.machine,
            "tables": [dataclasses.asdict(table) for table in self.tables],
            "failures": self.failures,
            "warnings": self.warnings,
            "skipped": self.skipped,
            "measurements": self.measurements,
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(contents, indent=1) + "\n")

    def __str__(self) -> str:
        met = [m for table in self.tables for row in table.rows for m, _ in table.verdicts(row)]
        summary = [
            f"{sum(met)} of {len(met)} targets met; results in {self.path}",
            *(f"skipped: {name}" for name in self.skipped),
            *(f"WARNING: {text}" for text in self.warnings),
            *(f"FAILED: {text}" for text in self.failures),
        ]
        heading = ["{card}, libtorch {libtorch}".format(**self.machine)] if self.machine else []
        return "\n\n".join([*heading, *map(str, self.tables), "\n".join(summary)])
