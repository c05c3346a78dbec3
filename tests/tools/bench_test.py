"""The benchmark's driver. Its contenders here are scripts that answer with fixed figures."""

import contextlib
import io
import json
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import bench
import bench_chart
from benchmark import catalog, contest, profiles, report, suites
from benchmark.catalog import (
    AUTOTUNED,
    CALLABLES,
    EAGER,
    FAST,
    HAND,
    INDUCTOR,
    ON_DEVICE,
    PREFETCH,
    REPRISE,
)
from benchmark.results import Results

CONTENDER = """
import json, sys
name, log, figure, result, quirk = sys.argv[1:]
print("a library's chatter")
print("{}", flush=True)
for command in map(str.strip, sys.stdin):
    with open(log, "a") as file:
        print(name, command, file=file)
    if quirk == "dies at " + command:
        sys.exit("the last words")
    answers = {
        "prepare": {"fingerprint": [[1.0, float(result)]]},
        "time": {"samples": [float(figure), float(figure), 1e9]},
        "probe": {"node_us": 1.0},
    }
    print(json.dumps(answers[command]), flush=True)
if quirk == "objects at the end":
    print(json.dumps({"failure": "it left its graph"}))
"""

DECODE = catalog.select(["decode"]).workloads[0]


class InFolder(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)


class Contest(InFolder):
    def compete(self, timed="abc", **contenders):
        """Each contender is its figure, its result and its quirk."""
        with contextlib.ExitStack() as stack:
            processes = {
                name: stack.enter_context(
                    contest.Process(
                        [sys.executable, "-c", CONTENDER, name, self.folder / "log", *map(str, how)]
                    )
                )
                for name, how in contenders.items()
            }
            return contest.compete(processes, timed, lambda _: ["probe"])

    def commands(self):
        return (self.folder / "log").read_text().splitlines()

    def test_results_are_compared_first_and_rounds_alternate(self):
        facts, failures = self.compete(a=(10, 2, ""), b=(5, 2.01, ""))
        self.assertEqual(failures, {})
        self.assertEqual(facts["a"], {"figure": 10, "node_us": 1})
        self.assertEqual(facts["b"]["figure"], 5)
        start = ["a prepare", "b prepare", "a time", "b time", "b time", "a time"]
        self.assertEqual(self.commands()[:6], start)
        self.assertEqual(self.commands()[-2:], ["a probe", "b probe"])

    def test_a_wrong_result_is_never_timed(self):
        facts, failures = self.compete(a=(10, 2, ""), b=(5, 2.5, ""), c=(5, "nan", ""))
        self.assertEqual(list(facts), ["a"])
        self.assertIn("off by 0.5", failures["b"])
        self.assertIn("not finite", failures["c"])
        self.assertNotIn("b time", self.commands())

    def test_the_reference_need_not_be_timed_but_must_give_results(self):
        facts, _ = self.compete("b", a=(10, 2, ""), b=(5, 2, ""))
        self.assertNotIn("figure", facts["a"])
        self.assertNotIn("a time", self.commands())
        facts, failures = self.compete(a=(10, 2, "dies at prepare"), b=(5, 2, ""))
        self.assertEqual(facts, {})
        self.assertIn("no results of a", failures["b"])

    def test_a_failure_at_any_time_costs_only_that_contender_its_figure(self):
        facts, failures = self.compete(
            a=(10, 2, ""), b=(5, 2, "dies at time"), c=(5, 2, "objects at the end")
        )
        self.assertEqual(list(facts), ["a"])
        self.assertIn("the last words", failures["b"])
        self.assertEqual(failures["c"], "it left its graph")

    def test_results_of_other_shapes_or_all_zero_prove_nothing(self):
        self.assertIn("shapes", contest.disagreement([[1.0]], [[1.0], [2.0]]))
        self.assertIn("not finite", contest.disagreement([[None]], [[1.0]]))
        self.assertIsNotNone(contest.disagreement([[0.0]], [[0.0]]))


class Selection(unittest.TestCase):
    def test_one_workload_needs_one_program_and_no_inductor(self):
        for name in ("decode", "inference:decode"):
            args = bench.parse(["--only", name])
            self.assertEqual(args.selection.workloads, [DECODE])
            self.assertEqual(args.selection.programs, ["inference"])
            self.assertNotIn(INDUCTOR, args.contenders)

    def test_everything_is_every_program(self):
        sources = sorted(path.stem for path in (suites.ROOT / "benchmarks").glob("*.cpp"))
        self.assertEqual(catalog.select([]).programs, sources)

    def test_only_its_own_name_selects_a_workload_that_downloads(self):
        for names in ([], ["networks"]):
            self.assertFalse(any(each.downloads for each in catalog.select(names).workloads))
        self.assertTrue(catalog.select(["resnet18_trained"]).workloads[0].downloads)

    def test_inductor_joins_the_others_or_runs_alone(self):
        for flag in ("--inductor", "--torch-compile"):
            self.assertLessEqual({HAND, INDUCTOR, AUTOTUNED}, bench.parse([flag]).contenders)
        alone = bench.parse(["--inductor-only"])
        self.assertEqual(alone.contenders, {INDUCTOR, AUTOTUNED})
        self.assertEqual(alone.selection.programs, ["inference", "training"])

    def test_the_names_of_the_first_release_still_select_their_rows(self):
        for name, count in {
            "overhead:host": 3,
            "overhead:back_to_back": 3,
            "serving:server": 4,
            "serving:buckets": 4,
        }.items():
            selection = catalog.select([name])
            self.assertEqual((len(selection.workloads), selection.suites), (count, []))

    def test_each_training_loop_has_a_program_and_names_of_its_own(self) -> None:
        for part, count in {"gan": 2, "upload": 1, "block": 2}.items():
            selection = catalog.select([part])
            self.assertEqual((len(selection.workloads), selection.programs), (count, [part]))
            for each in selection.workloads:
                self.assertEqual(catalog.select([each.name]).workloads, [each])

    def test_only_pythons_contender_is_started_as_a_module_of_the_tools(self) -> None:
        workload = catalog.select(["mlp_block"]).workloads[0]
        with mock.patch.object(contest, "Process") as process:
            bench.start_contender(Path("build"), workload, CALLABLES)
            bench.start_contender(Path("build"), workload, HAND)
        (python, env), (program,) = (call.args for call in process.call_args_list)
        self.assertEqual(python[1:], ["-m", "benchmark.graphed_callables", "mlp_block"])
        self.assertTrue(env["PYTHONPATH"].startswith(str(bench.TOOLS)))
        self.assertEqual(program[:3], [Path("build/benchmarks/block"), "mlp_block", HAND])

    def test_a_wrong_name_is_answered_with_the_right_ones(self):
        for name, offered in (("inference:birt", "inference:bert"), ("nothing", "training")):
            with contextlib.redirect_stderr(io.StringIO()) as text, self.assertRaises(SystemExit):
                bench.parse(["--only", name])
            self.assertIn(offered, text.getvalue())


class Tables(InFolder):
    def run_with(self, figures, card="A", failures=None, workload="decode"):
        results = Results(self.folder / "bench.json")
        sizes = {"bytes": 0, "staging_bytes": 0, "overlapped": 1, "nodes": 9, "longest_path": 9}
        sizes |= {"frozen_bytes": 0, "error": 2.5}
        facts = {
            name: {"card": card, "libtorch": "2", "figure": figure, "seconds": 1.0, **sizes}
            for name, figure in figures.items()
        }
        results.add_contest(catalog.select([workload]).workloads[0], facts, failures or {})
        return results

    def test_ratios_use_the_faster_inductor_and_each_target_has_a_verdict(self):
        results = self.run_with(
            {EAGER: 900, HAND: 300, INDUCTOR: 150, AUTOTUNED: 100, REPRISE: 200}
        )
        self.assertEqual(results.tables[0].rows[0].figures, [900, 300, 100, 200, 1.5, 0.5])
        self.assertIn("over hand-written >= 1: met; over hand-written >= 2: MISSED", str(results))

    def test_fast_numerics_are_judged_by_speed_over_inductor_and_by_error(self):
        results = self.run_with({HAND: 300, INDUCTOR: 150, FAST: 100})
        self.assertEqual(results.tables[1].rows[0].figures, [300, 150, 100, 3, 1.5, 2.5])
        self.assertIn("over Inductor >= 1.2: met; error over eager's <= 2: MISSED", str(results))

    def test_a_graphed_block_is_judged_against_python_alone(self) -> None:
        figures = {EAGER: 800, HAND: 100, CALLABLES: 300, REPRISE: 200}
        (table,) = self.run_with(figures, workload="mlp_block").tables
        self.assertEqual(table.rows[0].figures, [800, 100, 300, 200, 4, 0.5, 1.5])
        self.assertEqual(list(table.verdicts(table.rows[0])), [(True, "over Python >= 1")])

    def test_an_upload_is_judged_against_the_graph_on_one_stream(self) -> None:
        figures = {HAND: 150, PREFETCH: 100, ON_DEVICE: 50, REPRISE: 200}
        (table,) = self.run_with(figures, workload="upload").tables
        self.assertEqual(table.rows[0].figures, [150, 100, 50, 200, 0.75, 0.5, 0.25])
        self.assertEqual(list(table.verdicts(table.rows[0])), [(False, "over hand-written >= 1")])

    def test_pageable_batches_have_no_hand_written_graph_and_so_no_verdict(self) -> None:
        (table,) = self.run_with({EAGER: 800, REPRISE: 200}, workload="pageable").tables
        self.assertEqual(table.rows[0].figures, [800, None, 200, 4, None])
        self.assertEqual(list(table.verdicts(table.rows[0])), [])

    def test_a_column_that_was_not_run_is_kept_and_marked_on_the_same_card_only(self):
        self.run_with({INDUCTOR: 150})
        row = self.run_with({HAND: 300, REPRISE: 200}).tables[0].rows[0]
        self.assertEqual((row.figures[:4], row.earlier), ([None, 300, 150, 200], [2]))
        row = self.run_with({REPRISE: 100}, card="B").tables[0].rows[0]
        self.assertEqual(row.figures, [None, None, None, 100, None, None])

    def test_an_earlier_figure_does_not_hide_a_failure(self):
        self.run_with({HAND: 300, REPRISE: 200})
        results = self.run_with({HAND: 300}, failures={REPRISE: "wrong"})
        self.assertIsNone(results.tables[0].rows[0].figures[3])
        self.assertIn("FAILED: inference:decode: reprise: wrong", str(results))

    def test_a_file_of_something_else_is_left_alone(self):
        (self.folder / "bench.json").write_text("notes")
        self.assertRaises(SystemExit, self.run_with, {HAND: 300})
        self.assertEqual((self.folder / "bench.json").read_text(), "notes")

    def test_the_chart_reads_the_file(self):
        self.run_with({HAND: 300, REPRISE: 200})
        latencies = bench_chart.latencies(json.loads((self.folder / "bench.json").read_text()))
        self.assertIn("1.50\N{MULTIPLICATION SIGN} (200", bench_chart.chart(latencies, ""))

    def test_a_process_whose_nodes_are_slow_is_named(self):
        facts = {EAGER: {"node_us": 1.0}, HAND: {"node_us": 1.34}, REPRISE: {"node_us": 1.02}}
        self.assertEqual([text.partition(":")[0] for text in report.disturbed(facts)], [HAND])

    def test_a_suite_that_dies_keeps_its_rows_and_fails(self):
        row = {"title": "T", "columns": ["x"], "name": "n", "figures": [2.0]}
        line = json.dumps(row | {"relation": "<=", "bound": 1})
        outcome = suites.run([sys.executable, "-c", f"print({line!r}); exit(3)"])
        self.assertIn("x <= 1: MISSED", str(outcome.tables[0]))
        self.assertEqual(outcome.failures, ["exit status 3"])


class Profiles(unittest.TestCase):
    def test_kernels_that_could_pass_for_another_kind(self):
        for name, kind in {
            "void implicit_convolve_sgemm<float, float, 1024, 5>": "convolutions",
            "void cudnn::bn_fw_inf_1C11_kernel_NCHW<float, float, true, 1>": "batch norm",
            "void cublasLt::splitKreduce_kernel<32, 16, int, float>": "products",
            "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>": "reductions",
            "void elementwise_kernel<128, 2, direct_copy_kernel_cuda>": "copies and fills",
            "void elementwise_kernel_with_index<int, at::native::arange_cuda_out>": "pointwise",
            "fused_hardsigmoid_mul": "pointwise",
            "reprise_fused": "fused by reprise",
            "Memcpy DtoD (Device -> Device)": "copies and fills",
        }.items():
            self.assertEqual(profiles.kind_of(name), kind, name)

    def test_time_and_launches_add_up_by_kind_for_each_contender(self):
        def kernels(*entries):
            return {"kernels": [{"name": n, "launches": c, "us": us} for n, c, us in entries]}

        table = profiles.profile_of(
            "x",
            {
                HAND: kernels(("a_gemm", 2, 10.0), ("b_gemv", 1, 5.0), ("elementwise", 9, 20.0)),
                REPRISE: kernels(("a_gemm", 2, 11.0), ("unheard_of", 1, 1.0)),
            },
        )
        self.assertEqual(
            [(row.name, row.figures) for row in table.rows],
            [
                ("pointwise", [20, 9, 0, 0]),
                ("products", [15, 3, 11, 2]),
                ("other", [0, 0, 1, 1]),
                ("all", [35, 12, 12, 3]),
            ],
        )


if __name__ == "__main__":
    unittest.main()
