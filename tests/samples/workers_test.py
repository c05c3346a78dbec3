"""The pool blames the right party for a lost worker, and goes on with a new one."""

import multiprocessing
import os
import time
import unittest

from verdicts import EXACT, FAST, MODES, Kind, Result
from workers import EAGER_STAGE, Pool


class Misbehaving:
    """A name such as "hang in fast" says what the operator does, and in which stage."""

    modes = MODES

    def start(self):
        pass

    def results(self, name, enter):
        for stage in (EAGER_STAGE, *MODES):
            enter(stage)
            if name == f"raise in {stage}":
                raise RuntimeError("the last words")
            if name == f"exit in {stage}":
                os._exit(9)
            if name == f"hang in {stage}":
                time.sleep(60)
            if stage != EAGER_STAGE:
                yield Result(name, stage)


def results_of(*names, patience=30, seconds=30):
    pool = Pool(Misbehaving(), names, 1, patience)
    return list(pool.results(time.monotonic() + seconds))


def kinds(results):
    return [(result.mode, result.kind) for result in results]


BOTH_REPLAY = [(EXACT, Kind.REPLAYED), (FAST, Kind.REPLAYED)]


class LostWorkers(unittest.TestCase):
    def tearDown(self):
        self.assertEqual(multiprocessing.active_children(), [])

    def test_a_crash_in_reprise_counts_for_the_modes_that_are_left(self):
        results = results_of("raise in exact", "exit in fast", "fine")
        crashes = [(EXACT, Kind.CRASHED), (FAST, Kind.CRASHED)]
        self.assertEqual(kinds(results), [*crashes, BOTH_REPLAY[0], crashes[1], *BOTH_REPLAY])
        self.assertIn("the last words", results[0].faults[0].what)
        self.assertIn("status 9", results[3].faults[0].what)

    def test_a_crash_in_eager_code_skips_the_operator(self):
        results = results_of("exit in eager", "fine")
        self.assertEqual(kinds(results), [("", Kind.SKIPPED), *BOTH_REPLAY])

    def test_a_silent_worker_has_hung(self):
        results = results_of("hang in fast", patience=2)
        self.assertEqual(kinds(results), [BOTH_REPLAY[0], (FAST, Kind.HUNG)])

    def test_the_deadline_leaves_the_rest_without_results(self):
        self.assertEqual(results_of("hang in exact", "fine", seconds=0.5), [])


if __name__ == "__main__":
    unittest.main()
