"""What became of each operator, and whether the run as a whole has passed."""

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from expected_drops import EXPECTED_DROPS, ExpectedDrop, is_unexpected_drop

EXACT, FAST = MODES = ("exact", "fast")
LEAST_SHARE = 0.97
"""Of the operators that were tried in a mode, this share must replay with all their samples."""


class Kind(str, enum.Enum):
    """The outcomes of a sample, from the worst to the best."""

    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"
    ROUNDING = "wrong by rounding"
    REFUSED = "refused"
    """A call gave an error."""
    EAGER = "eager"
    """The results were right, but no graph gave them."""
    REPLAYED = "replayed"
    SKIPPED = "skipped"
    """PyTorch itself cannot run the operator's samples."""

    @property
    def rank(self) -> int:
        return list(Kind).index(self)


FAILURES = (Kind.WRONG, Kind.CRASHED, Kind.HUNG, Kind.ROUNDING)
NOT_REPLAYED = (Kind.CRASHED, Kind.HUNG, Kind.REFUSED, Kind.EAGER)


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    what: str = ""
    sample: str = ""


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: verdict.kind.rank, default=Verdict(Kind.REPLAYED))


@dataclass(frozen=True)
class Result:
    """One operator or module in one mode. A skipped one has no mode."""

    name: str
    mode: str
    faults: Sequence[Verdict] = ()
    """The verdicts on the samples that did anything but replay with the right results."""
    notes: Sequence[str] = ()
    """The notes of reprise's reports."""
    samples: int = 0
    fresh: int = 0
    """How many samples were called with other values than they were captured with."""
    backward: int = 0
    fused: bool = False
    fast: bool = False
    breaks: bool = False
    seconds: float = 0

    @property
    def kind(self) -> Kind:
        return worst(self.faults).kind

    @property
    def replays(self) -> bool:
        return not any(fault.kind in NOT_REPLAYED for fault in self.faults)


@dataclass(frozen=True)
class Summary:
    """The results of a run that was to try each of `names` in each of `modes`."""

    names: Sequence[str]
    modes: Sequence[str]
    results: Sequence[Result]
    least_share: float = LEAST_SHARE
    expected_drops: Sequence[ExpectedDrop] = EXPECTED_DROPS

    def in_mode(self, mode: str) -> list[Result]:
        return [result for result in self.results if result.mode == mode]

    def share(self, mode: str) -> float:
        results = self.in_mode(mode)
        return sum(result.replays for result in results) / max(len(results), 1)

    def unfinished(self) -> list[str]:
        skipped = {result.name for result in self.results if result.kind is Kind.SKIPPED}
        done = defaultdict(set)
        for result in self.results:
            done[result.name].add(result.mode)
        lacking = [name for name in self.names if not done[name].issuperset(self.modes)]
        return [name for name in lacking if name not in skipped]

    def problems(self) -> Iterator[str]:
        """Every reason for which the run fails."""
        for result in self.results:
            if result.kind in FAILURES:
                yield describe(result)
        for result in self.results:
            for note in result.notes:
                if is_unexpected_drop(result.name, note, self.expected_drops):
                    yield f"{result.name}, {result.mode}: a kernel was dropped: {note}"
        if unfinished := self.unfinished():
            listed = ", ".join(unfinished[:20]) + ", ..." * (len(unfinished) > 20)
            yield f"{len(unfinished)} unfinished: {listed}"
        for mode in self.modes:
            if not self.in_mode(mode):
                yield f"{mode}: nothing was tried"
            elif self.share(mode) < self.least_share:
                yield f"{mode}: {self.share(mode):.1%} replay, and {self.least_share:.0%} must"

    @property
    def passed(self) -> bool:
        return not any(self.problems())

    def totals(self, mode: str) -> str:
        results = self.in_mode(mode)
        counts = Counter(result.kind for result in results)
        kinds = [kind for kind in reversed(Kind) if kind is not Kind.SKIPPED]
        return (
            f"{mode}: {len(results)} of {len(self.names)} operators and modules, "
            f"{sum(result.samples for result in results)} samples, {self.share(mode):.1%} replay: "
            + ", ".join(f"{counts[kind]} {kind.value}" for kind in kinds)
        )

    def __str__(self) -> str:
        lines = []
        for kind in (Kind.SKIPPED, Kind.EAGER, Kind.REFUSED):
            if names := sorted({result.name for result in self.results if result.kind is kind}):
                lines.append(f"{kind.value}: {', '.join(names)}")
        lines += [f"FAILED: {problem}" for problem in self.problems()]
        lines += [self.totals(mode) for mode in self.modes]
        return "\n".join(lines)


def describe(result: Result) -> str:
    fault = worst(result.faults)
    text = f"{result.name}, {result.mode}: {fault.kind.value}: {fault.what}"
    return f"{text}\n  in {fault.sample}" if fault.sample else text
