import argparse
import contextlib
import io
import os
import sys
import unittest
from unittest import mock

import run_tests

BINARY = os.environ["MISBEHAVING"]


def parse(*arguments):
    parser = argparse.ArgumentParser()
    run_tests.add_arguments(parser)
    return parser.parse_args(arguments)


def outcomes(*arguments, has_gpu=False):
    options = parse(*arguments)
    with contextlib.redirect_stdout(io.StringIO()):
        jobs = run_tests.doctest_jobs(BINARY, options, has_gpu)
        results = run_tests.run_jobs(jobs, options, has_gpu)
    return {outcome.name.partition(": ")[2]: outcome for outcome in results}


def statuses(results):
    return {name: outcome.status for name, outcome in results.items()}


class DoctestCases(unittest.TestCase):
    def test_each_way_of_failing_is_blamed_on_its_case_and_the_rest_still_run(self):
        results = outcomes("--timeout=5")
        failures = {
            "fails and poisons its process": "expanded: 2, 3",
            "throws": "threw: out of <luck>",
            "crashes": "SIGSEGV",
            "exits": "exited with status 0",
            "hangs": "no result after 5 s",
            "spoils the exit: after its last case": "exited with status 9",
        }
        passes = ["passes, with * in its name", "passes after a failure", "passes last"]
        skips = ["shares a gpu", "is isolated", "is isolated with a variable"]
        self.assertEqual(
            statuses(results),
            dict.fromkeys(failures, "failed")
            | dict.fromkeys([*passes, "spoils the exit"], "passed")
            | dict.fromkeys(skips, "skipped"),
        )
        for name, text in failures.items():
            self.assertIn(text, results[name].details)

    def test_a_missing_gpu_fails_when_one_is_required(self):
        self.assertEqual(statuses(outcomes("--gpu", "--filter=shares")), {"shares a gpu": "failed"})

    def test_exclude_narrows_a_filter(self):
        self.assertEqual(list(outcomes("--filter=isolated", "--exclude=with*var")), ["is isolated"])

    def test_isolated_cases_get_their_own_process_and_variable(self):
        results = outcomes("--filter=isolated", "--filter=shares", has_gpu=True)
        self.assertEqual(list(statuses(results).values()), ["passed"] * 3)

    def test_graph_staging_and_kernel_tests_get_their_extra_runs(self):
        files = [
            "tests/graph/staging_test.cpp",
            "tests/kernel/a_test.cpp",
            "tests/train/b_test.cpp",
        ]
        cases = [run_tests.Case("x", f, "1", suite, "") for f in files for suite in ("gpu", "")]
        with (
            mock.patch.object(run_tests, "list_cases", return_value=cases),
            mock.patch.object(run_tests, "sanitizer", return_value="sanitizer"),
        ):
            jobs = run_tests.doctest_jobs(BINARY, parse("--sanitize"), True)
        self.assertCountEqual(
            [job.title for job in jobs if job.wrapper or job.env],
            [
                "graph/staging_test.cpp: x [expandable]",
                "graph/staging_test.cpp: x [memcheck]",
                "kernel/a_test.cpp: x [memcheck]",
            ],
        )

    def test_a_program_that_cannot_be_listed_is_a_failure(self):
        (job,) = run_tests.doctest_jobs("/no/such/program", parse(), False)
        self.assertEqual([outcome.status for outcome in job.run()], ["failed"])


class Commands(unittest.TestCase):
    def test_the_exit_status_decides(self):
        scripts = {"pass": "passed", "exit(77)": "skipped", "exit(1)": "failed"}
        for script, status in scripts.items():
            (outcome,) = run_tests.Command("x", [sys.executable, "-c", script], 60).run()
            self.assertEqual(outcome.status, status)

    def test_a_hang_is_ended(self):
        (outcome,) = run_tests.Command("x", ["sleep", "60"], 0.1).run()
        self.assertIn("timed out", outcome.details)


class Summary(unittest.TestCase):
    def summarize(self, *kinds):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            status = run_tests.summarize([run_tests.Outcome(kind, "x") for kind in kinds])
        return status, text.getvalue().splitlines()[-1]

    def test_the_last_line_counts_everything(self):
        self.assertEqual(self.summarize("passed", "skipped"), (0, "1 passed, 0 failed, 1 skipped"))
        self.assertEqual(self.summarize("passed", "failed"), (1, "1 passed, 1 failed, 0 skipped"))

    def test_running_nothing_is_no_success(self):
        self.assertEqual(self.summarize(), (1, "0 passed, 0 failed, 0 skipped"))


if __name__ == "__main__":
    unittest.main()
