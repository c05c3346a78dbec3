"""Checks what tests/support/main.cpp and needs_gpu.py report, and how tools/dev counts it."""

import contextlib
import io
import os
import subprocess
import sys
import unittest

import needs_gpu
from workflow import results

PROGRAM = os.environ["MISBEHAVING"]
ENV = {
    **{name: value for name, value in os.environ.items() if not name.startswith("REPRISE_TEST_")},
    "LD_LIBRARY_PATH": os.path.dirname(os.environ["FAKE_DRIVER"]),
}
GPU = {"FAKE_GPU": "1"}
REQUIRED = {"REPRISE_TEST_REQUIRE_GPU": "1"}


def run(*command, seconds=60, **env):
    """Runs a test as Meson does, and returns its entry in Meson's log."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=ENV | env, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=seconds)
            result = {0: "OK", 77: "SKIP"}.get(process.returncode, "FAIL")
        except subprocess.TimeoutExpired:
            process.terminate()
            stdout, stderr = process.communicate()
            result = "TIMEOUT"
    streams = {"stdout": stdout, "stderr": stderr}
    name = "unit - reprise:the file"
    return {"name": name, "result": result, "returncode": process.returncode, **streams}


def run_cases(names, **keywords):
    return run(PROGRAM, "--tap", f"--test-case={names}", **keywords)


def statuses(entry):
    prefix = "tools/misbehaving.cpp: "
    return [(each.name.removeprefix(prefix), each.status) for each in results.outcomes_of(entry)]


class Cases(unittest.TestCase):
    def test_each_case_is_counted_and_a_failure_does_not_stop_the_others(self):
        entry = run_cases("prints*,fails,throws,passes")
        self.assertEqual(
            statuses(entry),
            [
                ("prints what looks like TAP", "passed"),
                ("fails", "failed"),
                ("throws", "failed"),
                ("passes", "passed"),
            ],
        )
        self.assertEqual(entry["returncode"], 1)
        self.assertIn("CHECK_EQ( 2, 3 )", entry["stderr"])
        self.assertIn("out of luck", entry["stderr"])

    def test_a_case_that_ends_the_process_is_named_and_later_ones_count_as_failed(self):
        for name, seconds in {"crashes": 60, "exits": 60, "hangs": 2}.items():
            entry = run_cases(f"{name},passes", seconds=seconds)
            self.assertEqual(statuses(entry), [(name, "failed"), ("the file", "failed")])

    def test_a_failure_after_the_last_case_is_counted(self):
        self.assertEqual(
            statuses(run_cases("spoils*")), [("spoils the end", "passed"), ("the file", "failed")]
        )

    def test_a_process_without_cases_counts_nothing(self):
        self.assertEqual(statuses(run_cases("no such case")), [])

    def test_exclude_narrows_a_filter(self):
        patterns = {
            "REPRISE_TEST_FILTER": "behaving.cpp: p\nthrows",
            "REPRISE_TEST_EXCLUDE": "what*TAP",
        }
        self.assertEqual(
            statuses(run_cases("*", **patterns)), [("throws", "failed"), ("passes", "passed")]
        )


class GpuCases(unittest.TestCase):
    def test_a_missing_gpu_skips_or_fails_but_never_passes(self):
        for name in ("shares gpu*", "is isolated"):
            for env, expected in [(GPU, "passed"), ({}, "skipped"), (REQUIRED, "failed")]:
                ((_, status),) = statuses(run_cases(name, **env))
                self.assertEqual(status, expected)

    def test_an_isolated_case_fails_in_a_shared_process(self):
        self.assertEqual(
            statuses(run_cases("passes,is isolated", **GPU)),
            [("passes", "passed"), ("is isolated", "failed")],
        )

    def test_an_isolated_case_fails_without_its_variable(self):
        for colour, status in {"a=b:c": "passed", "a": "failed"}.items():
            entry = run_cases("wants*", COLOUR=colour, **GPU)
            self.assertEqual(statuses(entry), [("wants a variable", status)])


class GpuPrograms(unittest.TestCase):
    def status(self, script, **env):
        entry = run(sys.executable, needs_gpu.__file__, "sh", "-c", script, **env)
        ((_, status),) = statuses(entry)
        return status

    def test_with_a_gpu_the_program_decides(self):
        scripts = {"true": "passed", "exit 77": "skipped", "false": "failed", "kill $$": "failed"}
        for script, status in scripts.items():
            self.assertEqual(self.status(script, **GPU), status)

    def test_without_a_gpu_the_program_is_skipped(self):
        self.assertEqual(self.status("true"), "skipped")

    def test_any_skip_fails_when_a_gpu_is_required(self):
        self.assertEqual(self.status("true", **REQUIRED), "failed")
        self.assertEqual(self.status("exit 77", **GPU, **REQUIRED), "failed")


class Summary(unittest.TestCase):
    def summarize(self, *kinds):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            status = results.summarize([results.Outcome(kind, "x") for kind in kinds])
        return status, text.getvalue().splitlines()[-1]

    def test_the_last_line_counts_everything(self):
        self.assertEqual(self.summarize("passed", "skipped"), (0, "1 passed, 0 failed, 1 skipped"))
        self.assertEqual(self.summarize("passed", "failed"), (1, "1 passed, 1 failed, 0 skipped"))

    def test_running_nothing_is_no_success(self):
        self.assertEqual(self.summarize(), (1, "0 passed, 0 failed, 0 skipped"))


if __name__ == "__main__":
    unittest.main()
