"""From what the contenders measured to tables."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from .catalog import (
    AVERAGED_WORKLOADS,
    BARE,
    BMM,
    CALLABLES,
    EAGER,
    FAST,
    HAND,
    INDUCTORS,
    MEAN_FAST_TARGET,
    MEAN_TARGET,
    ON_DEVICE,
    PREFETCH,
    REAL_SIZES,
    REPRISE,
    Workload,
)
from .contest import Message
from .tables import Row, Table, Target

Measurements = dict[str, dict[str, Message]]
"""The facts of each contender, by the key of its workload and by its name."""

INFERENCE = "Inference latency, us"
WITH_FAST = "With fast numerics and frozen weights, us"
MEBIBYTE = 1 << 20
# A process gets a warning if a node takes this many times as long as in the fastest process.
# A second stream adds a third to that time, and ordinary variation adds up to a sixth.
DISTURBED = 1.25


def ratio(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a / b


@dataclass(frozen=True)
class Result:
    """One workload's contenders. Those not in `fresh` were measured in an earlier run."""

    workload: Workload
    facts: Mapping[str, Message]
    fresh: Collection[str]

    def get(self, name: str, fact: str = "figure") -> float | None:
        value: float | None = self.facts.get(name, {}).get(fact)
        return value

    @property
    def inductor(self) -> str:
        """The faster of its two modes."""
        return min(INDUCTORS, key=lambda name: self.get(name) or math.inf)

    def row(
        self,
        names: Sequence[str],
        ratios: Sequence[float | None],
        *targets: Target,
        title: str = "",
    ) -> Row:
        """The figures of the contenders in `names`, and then `ratios`."""
        earlier = [i for i, name in enumerate(names) if name in self.facts.keys() - self.fresh]
        figures = [*map(self.get, names), *ratios]
        return Row(title or self.workload.title, figures, targets, earlier)

    def target(self, column: int, relation: str = ">=") -> Target:
        return Target(column, relation, self.workload.target)


def against_compilers(title: str, results: Sequence[Result]) -> Table:
    table = Table(title, [EAGER, HAND, "Inductor", REPRISE, "over hand-written", "over Inductor"])
    never_slower = Target(4, ">=", 1)
    for each in results:
        ours = each.get(REPRISE)
        gains = [ratio(each.get(name), ours) for name in (HAND, each.inductor)]
        names = [EAGER, HAND, each.inductor, REPRISE]
        table.rows.append(each.row(names, gains, never_slower, each.target(4)))
        if BMM in each.facts:
            gains = [ratio(each.get(BMM), ours), None]
            table.rows.append(
                each.row(["", BMM, "", REPRISE], gains, title="Ensemble, against bmm")
            )
    return table


def against_hand(title: str, results: Sequence[Result], rate: bool = False) -> Table:
    """With `rate`, a larger figure is the better one."""
    names = [EAGER, HAND, REPRISE] + [FAST] * any(FAST in each.facts for each in results)
    table = Table(title, [*names, "over eager", "over hand-written"])
    for each in results:
        pairs = [(each.get(name), each.get(REPRISE)) for name in (EAGER, HAND)]
        gains = [ratio(ours, other) if rate else ratio(other, ours) for other, ours in pairs]
        table.rows.append(each.row(names, gains, each.target(len(names) + 1)))
    return table


def against(
    title: str, results: Sequence[Result], others: Mapping[str, str], judged_by: str
) -> Table:
    """`others` gives each contender's heading. The target is on the gain over `judged_by`."""
    names, headings = [*others, REPRISE], others.values()
    table = Table(title, [*headings, REPRISE, *(f"over {heading}" for heading in headings)])
    for each in results:
        gains = [ratio(each.get(name), each.get(REPRISE)) for name in others]
        table.rows.append(each.row(names, gains, each.target(len(names) + names.index(judged_by))))
    return table


def with_fast(results: Sequence[Result]) -> Table:
    """The error is the one against a run in float64."""
    columns = [HAND, "Inductor", FAST, "over hand-written", "over Inductor", "error over eager's"]
    table = Table(WITH_FAST, columns)
    for each in (each for each in results if FAST in each.facts):
        names = [HAND, each.inductor, FAST]
        gains = [ratio(each.get(name), each.get(FAST)) for name in names[:2]]
        targets = Target(4, ">=", each.workload.fast_target), Target(5, "<=", 2)
        title = each.workload.title + ", training" * (each.workload.part == "training")
        table.rows.append(each.row(names, [*gains, each.get(FAST, "error")], *targets, title=title))
    return table


def real_sizes(results: Sequence[Result]) -> Table:
    """The mean is over the averaged workloads, and has a target only if all of those are in it."""
    columns = [HAND, "Inductor", REPRISE, FAST, "over Inductor", "fast over Inductor"]
    table = Table("Models at real sizes, us", columns)
    averaged = []
    for each in results:
        names = [HAND, each.inductor, REPRISE, FAST]
        gains = [ratio(each.get(each.inductor), each.get(name)) for name in (REPRISE, FAST)]
        fast_target = Target(5, ">=", each.workload.fast_target)
        table.rows.append(each.row(names, gains, each.target(4), fast_target))
        if each.workload in AVERAGED_WORKLOADS:
            averaged.append(table.rows[-1])

    means: list[float | None] = [None] * len(columns)
    targets = []
    for target in (Target(4, ">=", MEAN_TARGET), Target(5, ">=", MEAN_FAST_TARGET)):
        known = [gain for row in averaged if (gain := row.figures[target.column]) is not None]
        if len(known) > 1:
            means[target.column] = statistics.geometric_mean(known)
        if len(known) == len(AVERAGED_WORKLOADS):
            targets.append(target)
    if any(means):
        table.rows.append(Row("Geometric mean", means, targets))
    return table


def fast_costs(results: Sequence[Result]) -> Table:
    columns = ["nodes", "seconds", "frozen, MiB", "more above hand-written, MiB"]
    table = Table("Capture with fast numerics and frozen weights", columns)
    for each in (each for each in results if FAST in each.fresh and HAND in each.fresh):
        ours = each.facts[FAST]
        more = (
            ours["bytes"] - ours["frozen_bytes"] - ours["staging_bytes"] - each.facts[HAND]["bytes"]
        )
        figures = [
            ours["nodes"],
            ours["seconds"],
            *(round(x / MEBIBYTE) for x in (ours["frozen_bytes"], more)),
        ]
        table.rows.append(
            Row(each.workload.title, figures, [Target(1, "<=", 10), Target(3, "<=", 256)])
        )
    return table


def back_to_back(results: Sequence[Result]) -> Table:
    table = Table("Calls back to back, us", [HAND, BARE, REPRISE, "of bare launch"])
    for each in results:
        share = ratio(each.get(REPRISE), each.get(BARE))
        table.rows.append(each.row([HAND, BARE, REPRISE], [share], each.target(3, "<=")))
    return table


def inductor_modes(results: Sequence[Result]) -> Table:
    columns = ["default, us", "max-autotune, us", "default set-up, s", "max-autotune set-up, s"]
    table = Table("Inductor's modes", columns)
    for each in results:
        if any(name in each.fresh for name in INDUCTORS):
            table.rows.append(each.row(INDUCTORS, [each.get(n, "seconds") for n in INDUCTORS]))
    return table


def costs(results: Sequence[Result]) -> list[Table]:
    capture = Table("Capture", ["nodes", "longest path", "seconds"])
    memory = Table("Device memory of a graph, MiB", [HAND, REPRISE, "staging", "above"])
    for each in (each for each in results if REPRISE in each.fresh):
        title, ours = each.workload.title, each.facts[REPRISE]
        figures = [ours["nodes"], ours["longest_path"], ours["seconds"]]
        capture.rows.append(Row(title, figures, [Target(2, "<=", 2)]))
        if HAND in each.fresh:
            hand, own = (round(facts["bytes"] / MEBIBYTE) for facts in (each.facts[HAND], ours))
            staging = 2 * math.ceil(ours["staging_bytes"] / MEBIBYTE / 2)  # The allocator's step.
            limit = Target(3, "<=", 256 if ours["overlapped"] else 0)
            memory.rows.append(Row(title, [hand, own, staging, own - staging - hand], [limit]))
    return [capture, memory]


def tables_of(results: Sequence[Result]) -> list[Table]:
    def of(name: str) -> list[Result]:
        return [each for each in results if name in (each.workload.part, each.workload.group)]

    tables = [
        against_compilers(INFERENCE, of("inference")),
        against_compilers("Latency of other networks, us", of("networks")),
        against_compilers("Training step with AdamW, us", of("training")),
        against_hand("Step of a GAN from batches on the CPU, us", of("gan")),
        against(
            "Training step with a large upload, us",
            of("upload"),
            {HAND: HAND, PREFETCH: "prefetching", ON_DEVICE: "no upload"},
            judged_by=HAND,
        ),
        against(
            "Eager training step with one graphed block, us",
            of("block"),
            {EAGER: EAGER, HAND: HAND, CALLABLES: "Python"},
            judged_by=CALLABLES,
        ),
        with_fast(of("inference") + of("networks") + of("training")),
        inductor_modes(results),
        *costs(of("inference")),
        fast_costs(of("inference") + of("networks")),
        against_hand("Server with 8 threads, requests/s", of("serving:server"), rate=True),
        against_hand("Latency of one bucket, us", of("serving:buckets")),
        against_hand("Host time per call, us", of("overhead:host")),
        back_to_back(of("overhead:back_to_back")),
        real_sizes(of(REAL_SIZES)),
    ]
    return [table for table in tables if table.rows]


def disturbed(facts: Mapping[str, Message]) -> list[str]:
    """Says which contenders' processes ran a graph's nodes more slowly than the others'."""
    times = {name: each["node_us"] for name, each in facts.items() if "node_us" in each}
    least = min(times.values(), default=0)
    return [
        f"{name}: its process took {us:.2f} us a node, against {least:.2f}; it used a second stream"
        for name, us in times.items()
        if us > DISTURBED * least
    ]
