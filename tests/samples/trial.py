"""Calls the samples of one operator through reprise and eagerly, and judges the results."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import compare
import database
import tensors
from atomics import adds_atomically
from bridge import bodies
from choose import Chooser
from sample import Form, Sample
from verdicts import FAST, Kind, Result, Verdict, worst
from workers import EAGER_STAGE

FEWEST_CALLS = 3
MOST_CALLS = 12
"""Calls that came before the graph are made up for, until there have been two replays."""


class JointBody:
    """The bodies of several samples as one, since a capture costs far more than a sample.

    It takes a spare tensor first and gives one last, as a sample may have no tensor at all.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.bodies = [sample.body() for sample in samples]
        self.input_counts = [len(sample.positions) for sample in samples]
        self.result_counts: list[int] = []

    def __call__(self, spare: Tensor, *inputs: Tensor) -> list[Tensor]:
        groups = zip(self.bodies, split(inputs, self.input_counts), strict=True)
        results = [body(group) for body, group in groups]
        self.result_counts = [len(group) for group in results]
        return [*itertools.chain(*results), spare + 1]


def split(flat: Sequence[Tensor], counts: Sequence[int]) -> list[list[Tensor]]:
    rest = iter(flat)
    return [list(itertools.islice(rest, count)) for count in counts]


class Judge:
    """Runs one sample eagerly beside reprise, and keeps the first verdict against it."""

    def __init__(self, sample: Sample, fast: bool) -> None:
        self.sample = sample
        self.fast = fast
        self.device = sample.device
        self.eager = sample.body()
        self.in_float64 = sample.body(in_float64=True)
        self.verdict: Verdict | None = None

    def check(self, call: int, got: list[Tensor], want: list[Tensor]) -> None:
        equal = compare.all_same_bits(got, want)
        # A module runs in float64 in every call, so that its buffers keep up with the others'.
        needs_truth = self.fast and (database.is_module(self.sample.name) or not equal)
        truth = self.truth(call) if needs_truth else []
        if equal or self.verdict:
            return
        found = list(self.differences(call, got, want, truth))
        if not found:
            return
        verdict = worst(found)
        if verdict.kind is Kind.ROUNDING and self.has_atomic_sums(call):
            return
        if self.fast and self.is_within_eager_spread(call, got, want, truth):
            return
        if self.eager_repeats_itself(call):
            self.verdict = verdict

    def truth(self, call: int) -> list[Tensor]:
        """The results in float64, or none if the operator has no kernel for that."""
        try:
            seed_call(call, self.device)
            return tensors.fetched([self.in_float64(self.sample.inputs(call))], self.device)[0]
        except Exception:
            tensors.synchronize(self.device)
            return []

    def differences(
        self, call: int, got: list[Tensor], want: list[Tensor], truth: list[Tensor]
    ) -> Iterator[Verdict]:
        if len(got) != len(want):
            yield Verdict(Kind.WRONG, f"call {call}: {len(got)} results for {len(want)}")
            return
        (inputs,) = tensors.fetched([self.sample.inputs(call)], self.device)
        sizes = [compare.largest_finite(each) for each in inputs if each.is_floating_point()]
        scale = max(sizes, default=0)
        for index in range(len(want)):
            exact = truth[index] if index < len(truth) else None
            if found := compare.difference(got[index], want[index], exact, scale, self.fast):
                yield Verdict(found.kind, f"call {call}, result {index}: {found.what}")

    def is_within_eager_spread(
        self, call: int, got: list[Tensor], want: list[Tensor], truth: list[Tensor]
    ) -> bool:
        """An unstable formula magnifies rounding, so that eager may have been close by luck.

        This moves the inputs by a last place several times, and takes the eager results that stray
        furthest as the measure instead.
        """
        if len(truth) != len(want) or len(got) != len(want):
            return False
        runs = [want]
        for seed in range(8):
            inputs = [tensors.nudged(each, seed) for each in self.sample.inputs(call)]
            seed_call(call, self.device)
            try:
                runs += tensors.fetched([self.sample.body()(inputs)], self.device)
            except RuntimeError:
                return False
        furthest = [
            compare.furthest(each, exact) for *each, exact in zip(*runs, truth, strict=False)
        ]
        return not any(self.differences(call, got, furthest, truth))

    def has_atomic_sums(self, call: int) -> bool:
        body = self.sample.body()
        return adds_atomically(self.sample.name, lambda: body(self.sample.inputs(call)))

    def eager_repeats_itself(self, call: int) -> bool:
        """Where eager's own results vary, a difference from them proves nothing."""
        runs = []
        for _ in range(6):
            seed_call(call, self.device)
            runs.append(self.sample.body()(self.sample.inputs(call)))
        first, *others = tensors.fetched(runs, self.device)
        return all(compare.all_same_bits(other, first) for other in others)


def seed_call(call: int, device: str) -> None:
    tensors.seed_generators(10 + call, device)


class Trial:
    """The samples of one operator in one mode. `enter` is told whose code is about to run."""

    def __init__(self, samples: Sequence[Sample], mode: str, enter: Callable[[str], None]) -> None:
        self.samples = samples
        self.mode = mode
        self.enter = enter
        self.name = samples[0].name
        self.device = samples[0].device
        self.reports: list[bodies.Report] = []

    def result(self) -> Result:
        start = time.monotonic()
        verdicts = self.verdicts_on(self.samples) or self.verdicts_one_by_one()
        faults = [
            dataclasses.replace(verdict, sample=sample.text)
            for sample, verdict in zip(self.samples, verdicts, strict=True)
            if verdict.kind is not Kind.REPLAYED
        ]
        return Result(
            self.name,
            self.mode,
            faults,
            notes=sorted({note for report in self.reports for note in report.notes}),
            samples=len(self.samples),
            fresh=sum(sample.fresh for sample in self.samples),
            backward=sum(sample.form is Form.BACKWARD for sample in self.samples),
            fused=any(report.fused for report in self.reports),
            fast=any(report.fast for report in self.reports),
            breaks=any(report.breaks for report in self.reports),
            seconds=round(time.monotonic() - start, 2),
        )

    def verdicts_one_by_one(self) -> list[Verdict]:
        verdicts = [verdict for each in self.samples for verdict in self.verdicts_on([each])]
        if all(verdict.kind is Kind.REPLAYED for verdict in verdicts):
            verdicts[0] = Verdict(Kind.REFUSED, "only when the samples share a body")
        return verdicts

    def verdicts_on(self, samples: Sequence[Sample]) -> list[Verdict]:
        """Runs the samples as one body. Gives no verdicts if it must be split to find a culprit."""
        fast = self.mode == FAST
        body = JointBody(samples)
        judges = [Judge(sample, fast) for sample in samples]
        freeze = fast and database.is_module(self.name)
        # The exact mode has all the defaults, and so follows the body. The fast one is a snapshot.
        net = bodies.Graphed(body, fast=fast, freeze=freeze, recheck=0 if fast else None)
        spare = torch.zeros(1, device=self.device)
        on_gpu = self.device == "cuda"
        replays = 0
        for call in range(MOST_CALLS if on_gpu else FEWEST_CALLS):
            if call >= FEWEST_CALLS and replays >= 2:
                break
            self.enter(EAGER_STAGE)
            seed_call(call, self.device)
            want = [judge.eager(judge.sample.inputs(call)) for judge in judges]
            want = tensors.fetched(want, self.device)

            self.enter(self.mode)
            seed_call(call, self.device)
            replays_before = net.stats()["replays"]
            try:
                results = net(spare, *(each for sample in samples for each in sample.inputs(call)))
            except RuntimeError as error:
                tensors.synchronize(self.device)
                return [] if len(samples) > 1 else [Verdict(Kind.REFUSED, f"call {call}: {error}")]
            got = tensors.fetched(split(results[:-1], body.result_counts), self.device)
            if call > 0 and net.stats()["replays"] > replays_before:
                replays += 1
            self.reports.append(net.report())

            self.enter(EAGER_STAGE)
            for judge, ours, theirs in zip(judges, got, want, strict=True):
                judge.check(call, ours, theirs)

        counters = {name: count for name, count in net.stats().items() if count}
        if on_gpu and len(samples) > 1 and not replays and "failed_guards" not in counters:
            return []
        otherwise = Verdict(Kind.REPLAYED) if replays else Verdict(Kind.EAGER, str(counters))
        return [judge.verdict or otherwise for judge in judges]


@dataclasses.dataclass(frozen=True)
class Trials:
    """The job of the workers."""

    modes: Sequence[str]
    seed: int
    device: str

    def start(self) -> None:
        torch.set_num_threads(1)
        torch.zeros(1, device=self.device)

    def results(self, name: str, enter: Callable[[str], None]) -> Iterator[Result]:
        enter(EAGER_STAGE)
        samples = Chooser(name, self.seed, self.device).samples()
        if not samples:
            yield Result(name, "", [Verdict(Kind.SKIPPED, "no sample runs eagerly")])
            return
        for mode in self.modes:
            yield Trial(samples, mode, enter).result()
