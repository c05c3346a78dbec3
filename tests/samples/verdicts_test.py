"""What makes a run of the samples fail."""

import unittest

from expected_drops import ExpectedDrop
from verdicts import EXACT, FAST, Kind, Result, Summary, Verdict

NAMES = [f"op{number}" for number in range(100)]
DROP = "the kernel for aten::sum had 9.5 times eager's error"


def summary(*special, modes=(EXACT,), expected=()):
    """A run in which every operator replays in exact mode, but for the `special` results."""
    taken = {result.name for result in special}
    others = [Result(name, EXACT) for name in NAMES if name not in taken]
    return Summary(NAMES, modes, [*special, *others], expected_drops=expected)


def faulty(kind, count=1):
    return [Result(name, EXACT, [Verdict(kind, "why", "a sample")]) for name in NAMES[:count]]


class Faults(unittest.TestCase):
    def test_a_run_without_faults_passes_and_gives_its_totals(self):
        self.assertTrue(summary().passed)
        self.assertIn("exact: 100 of 100 operators and modules", str(summary()))
        self.assertIn("100.0% replay: 100 replayed, 0 eager", str(summary()))

    def test_one_wrong_crashed_or_hung_operator_fails_it(self):
        for kind in (Kind.WRONG, Kind.ROUNDING, Kind.CRASHED, Kind.HUNG):
            run = summary(*faulty(kind))
            self.assertFalse(run.passed)
            self.assertIn(f"FAILED: op0, exact: {kind.value}: why\n  in a sample", str(run))

    def test_a_refused_sample_does_not_hide_a_wrong_one(self):
        result = Result("op0", EXACT, [Verdict(Kind.REFUSED), Verdict(Kind.ROUNDING)])
        self.assertIs(result.kind, Kind.ROUNDING)
        self.assertFalse(result.replays)

    def test_97_percent_must_replay(self):
        for kind in (Kind.EAGER, Kind.REFUSED):
            self.assertTrue(summary(*faulty(kind, 3)).passed)
            problems = list(summary(*faulty(kind, 4)).problems())
            self.assertEqual(problems, ["exact: 96.0% replay, and 97% must"])

    def test_an_operator_is_unfinished_until_it_has_a_result_in_every_mode(self):
        run = summary(Result("op0", EXACT), Result("op0", FAST), modes=(EXACT, FAST))
        self.assertEqual(run.unfinished(), NAMES[1:])
        self.assertFalse(run.passed)

    def test_a_skipped_operator_is_finished_but_a_run_must_try_something(self):
        skipped = Result("op0", "", [Verdict(Kind.SKIPPED)])
        self.assertTrue(summary(skipped).passed)
        self.assertIn("skipped: op0", str(summary(skipped)))
        self.assertFalse(Summary(["op0"], [EXACT], [skipped], least_share=0).passed)
        self.assertFalse(Summary([], [EXACT], [], least_share=0).passed)


class Drops(unittest.TestCase):
    def test_each_check_that_drops_a_kernel_fails_the_run_with_the_whole_note(self):
        for note in (
            DROP,
            "the kernel for " + "aten::mul, " * 40 + "did not give libtorch's bits",
            "the kernel for aten::amax has NaN in other places",
            "not fused: the fused graph differed from eager",
            "fast numerics are not used: with fast kernels, output was off by inf of its size",
            "too many kernels for products and reductions failed",
            "trying a kernel failed: out of memory",
        ):
            problems = list(summary(Result("op7", EXACT, notes=[note])).problems())
            self.assertEqual(problems, [f"op7, exact: a kernel was dropped: {note}"])

    def test_other_notes_are_harmless(self):
        self.assertTrue(summary(Result("op7", EXACT, notes=["it was not the fastest"])).passed)

    def test_an_expected_drop_excuses_only_its_operator_and_its_note(self):
        expected = [ExpectedDrop("op7", "aten::sum had", "the reason")]
        for name, note, passes in (
            ("op7", DROP, True),
            ("op77", DROP, False),
            ("op7", "too many kernels for products and reductions failed", False),
        ):
            run = summary(Result(name, EXACT, notes=[note]), expected=expected)
            self.assertEqual(run.passed, passes, (name, note))


if __name__ == "__main__":
    unittest.main()
