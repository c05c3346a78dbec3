"""The benchmark's driver. Its contenders here are scripts that answer with fixed figures."""

import contextlib
import dataclasses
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
from benchmark.real_sizes import schedule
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

REAL_SIZE_PROCESS = """
import json, sys, time
workload, log, quirks = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
figures = {"inductor": 300, "inductor max-autotune": 240, "hand-written": 400, "reprise": 200}
if quirks.get(workload + " load") == "hangs":
    time.sleep(60)
print("{}", flush=True)
for line in map(str.strip, sys.stdin):
    with open(log, "a") as file:
        print(workload, line, file=file)
    command, _, name = line.partition(" ")
    quirk = quirks.get(workload + " " + line, {})
    if quirk == "hangs":
        time.sleep(60)
    answers = {
        "prepare": {"card": "A", "libtorch": "2", "distance": 0.0},
        "time": {"samples": [figures.get(name, 100)]},
        "profile": {"kernels": [{"name": "gemm", "launches": 1, "us": 5.0}]},
    }
    print(json.dumps(answers[command] | quirk), flush=True)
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
        sources = sorted(path.stem for path in (suites.ROOT / suites.PROGRAMS).glob("*.cpp"))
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
        self.assertEqual(
            program[:3], [Path("build/tools/benchmark/programs/block"), "mlp_block", HAND]
        )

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
        facts = {EAGER: {"node_us": 1.0}, HAND: {"node_us": 1.34}, REPRISE: {"node_us": 1.16}}
        self.assertEqual([text.partition(":")[0] for text in report.disturbed(facts)], [HAND])

    def test_a_suite_that_dies_keeps_its_rows_and_fails(self):
        row = {"title": "T", "columns": ["x"], "name": "n", "figures": [2.0]}
        line = json.dumps(row | {"relation": "<=", "bound": 1})
        outcome = suites.run([sys.executable, "-c", f"print({line!r}); exit(3)"])
        self.assertIn("x <= 1: MISSED", str(outcome.tables[0]))
        self.assertEqual(outcome.failures, ["exit status 3"])


class RealSizes(InFolder):
    def measure(self, *workloads, quirks=None, seconds=60, tuned=False, profile=False):
        """`quirks` gives, for a workload and a command, "hangs" or additions to the answer."""
        self.started = []

        def start(workload, contender):
            self.started.append(contender)
            arguments = [workload.name, self.folder / "log", json.dumps(quirks or {})]
            return contest.Process([sys.executable, "-c", REAL_SIZE_PROCESS, *arguments])

        results = Results(self.folder / "bench.json")
        contenders = {INDUCTOR, HAND, REPRISE, FAST} | ({AUTOTUNED} if tuned else set())
        with contextlib.redirect_stdout(io.StringIO()) as output:
            schedule.run(workloads, contenders, start, results, seconds, profile)
        self.output = output.getvalue()
        return results

    def setUp(self):
        super().setUp()
        self.first, self.second = catalog.select(["decode_135m", "decode_1b"]).real_sizes

    def commands(self):
        return (self.folder / "log").read_text().splitlines()

    def test_the_part_and_each_name_select_workloads_that_need_the_bridge_and_no_program(self):
        self.assertEqual(len(catalog.select(["real-sizes"]).real_sizes), 17)
        for each in catalog.REAL_SIZE_WORKLOADS:
            args = bench.parse(["--only", each.name])
            self.assertEqual((args.selection.real_sizes, args.selection.programs), ([each], []))
            self.assertTrue(args.needs_bridge)
        self.assertFalse(bench.parse(["--only", "decode"]).needs_bridge)
        self.assertFalse(bench.parse(["--only", "real-sizes", "--inductor-only"]).needs_bridge)

    def test_ratios_are_over_the_faster_inductor_and_stand_beside_their_targets(self):
        results = self.measure(self.first, tuned=True)
        self.assertEqual(self.started, [INDUCTOR, AUTOTUNED, HAND])
        (row,) = results.tables[-1].rows
        self.assertEqual(row.figures, [400, 240, 200, 100, 1.2, 2.4])
        self.assertIn("over Inductor >= 1.2: met; fast over Inductor >= 2.4: met", str(results))

    def test_the_hand_written_graph_is_timed_before_reprise_captures_and_profiles_come_last(self):
        self.measure(self.first, profile=True)
        order = [INDUCTOR, HAND, REPRISE, FAST]
        expected = [f"{command} {name}" for name in order for command in ("prepare", "time")]
        expected += [f"profile {name}" for name in order]
        self.assertEqual(self.commands(), [f"decode_135m {line}" for line in expected])

    def test_the_mean_is_geometric_and_has_targets_only_with_every_workload(self):
        slow = {"decode_1b time reprise": {"samples": [800]}}
        mean = self.measure(self.first, self.second, quirks=slow).tables[-1].rows[-1]
        self.assertAlmostEqual(mean.figures[4], (1.5 * 0.375) ** 0.5)
        self.assertEqual(mean.targets, [])
        facts = {INDUCTOR: {"figure": 120}, REPRISE: {"figure": 100}, FAST: {"figure": 100}}
        every = [report.Result(each, facts, facts) for each in catalog.REAL_SIZE_WORKLOADS]
        table = report.real_sizes(every)
        verdicts = [(True, "over Inductor >= 1"), (False, "fast over Inductor >= 1.35")]
        self.assertEqual(list(table.verdicts(table.rows[-1])), verdicts)

    def test_a_wrong_result_is_never_timed_and_only_fast_numerics_may_stray_by_a_twentieth(self):
        quirks = {f"decode_135m prepare {name}": {"distance": 0.05} for name in (REPRISE, FAST)}
        quirks["decode_135m prepare inductor"] = {"distance": float("nan")}
        results = self.measure(self.first, quirks=quirks)
        self.assertEqual(results.tables[-1].rows[0].figures[:4], [400, None, None, 100])
        self.assertIn("reprise: its result is off by 0.05", results.failures[1])
        self.assertNotIn("decode_135m time reprise", self.commands())

    def test_the_notes_of_a_report_are_printed_and_saved(self):
        self.measure(self.first, quirks={"decode_135m prepare reprise fast": {"notes": ["why"]}})
        self.assertIn("reprise fast: 100 us, off by 0e+00\n    note: why\n", self.output)
        saved = json.loads((self.folder / "bench.json").read_text())["measurements"]
        self.assertEqual(saved["real-sizes:decode_135m"][FAST]["notes"], ["why"])

    def test_a_workload_that_does_not_load_in_time_leaves_the_other_half_to_the_rest(self):
        quirks = {"decode_135m load": "hangs"}
        results = self.measure(self.first, self.second, quirks=quirks, seconds=4)
        self.assertEqual([row.figures[2] for row in results.tables[-1].rows], [None, 200])
        self.assertIn("did not answer in time", results.failures[0])

    def test_the_deadline_keeps_the_figures_that_came_before_it(self):
        quirks = {"decode_135m prepare reprise fast": "hangs"}
        results = self.measure(self.first, self.second, quirks=quirks, seconds=3)
        self.assertEqual(results.tables[-1].rows[0].figures[:4], [400, 300, 200, None])
        self.assertIn("decode_1b: reprise fast: the deadline passed", results.failures[-1])

    def test_a_workload_without_its_package_is_skipped(self):
        results = self.measure(dataclasses.replace(self.first, package="no_such_package"))
        self.assertEqual(results.skipped, ["real-sizes:decode_135m, for want of no_such_package"])
        self.assertEqual((self.started, results.failures), ([], []))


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
            "reprise_addmm_gelu_5c1e07": "fused by reprise",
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
