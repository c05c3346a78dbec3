"""The comparison that decides whether a result of reprise's is wrong."""

import importlib.util
import math
import sys
import unittest

if not importlib.util.find_spec("torch"):
    print(f"skipped: {sys.executable} lacks torch")
    sys.exit(77)

import torch

from compare import difference, furthest
from verdicts import Kind

EPSILON = torch.finfo(torch.float32).eps


def kind(got, want, truth=None, scale=0, fast=False):
    got, want = (torch.as_tensor(values) for values in (got, want))
    truth = None if truth is None else torch.as_tensor(truth, dtype=torch.float64)
    verdict = difference(got, want, truth, scale, fast)
    return verdict and verdict.kind


class Exact(unittest.TestCase):
    def test_equal_bits_pass_and_any_nan_equals_any_other(self):
        self.assertIsNone(kind([1.5, math.inf, math.nan], [1.5, math.inf, -math.nan]))

    def test_a_last_place_and_the_sign_of_a_zero_are_rounding(self):
        self.assertIs(kind([1 + EPSILON], [1.0]), Kind.ROUNDING)
        self.assertIs(kind([0.0], [-0.0]), Kind.ROUNDING)

    def test_more_than_64_last_places_are_wrong(self):
        self.assertIs(kind([1 + 64 * EPSILON], [1.0]), Kind.ROUNDING)
        self.assertIs(kind([1 + 65 * EPSILON], [1.0]), Kind.WRONG)

    def test_rounding_is_relative_to_the_inputs_if_they_are_larger(self):
        self.assertIs(kind([1 + 65 * EPSILON], [1.0], scale=2), Kind.ROUNDING)

    def test_rounding_is_at_most_a_twentieth_in_half_precision(self):
        got, want = (torch.tensor([value], dtype=torch.bfloat16) for value in (1.0625, 1))
        self.assertIs(kind(got, want), Kind.WRONG)

    def test_a_misplaced_nan_or_infinity_is_wrong(self):
        for got, want in ((math.nan, 1.0), (1.0, math.nan), (math.inf, -math.inf)):
            self.assertIs(kind([got, 2.0], [want, 2.0]), Kind.WRONG)

    def test_integers_shapes_and_dtypes_have_no_tolerance(self):
        for fast in (False, True):
            self.assertIs(kind([10**9], [10**9 + 1], fast=fast), Kind.WRONG)
            self.assertIs(kind([[1.0]], [1.0], fast=fast), Kind.WRONG)
            self.assertIs(kind(torch.ones(1).half(), [1.0], fast=fast), Kind.WRONG)

    def test_the_verdict_names_the_worst_element(self):
        got, want = torch.tensor([[1.0, 2.5, 9.0], [1.0, 2.0, 3.0]])
        self.assertEqual(
            difference(got, want, None, 0, False).what, "2 of 3 differ, [2] 9.0 for 3.0"
        )


class Fast(unittest.TestCase):
    def test_the_mean_error_may_be_twice_eagers(self):
        self.assertIsNone(kind([1.019] * 16, [0.99] * 16, [1] * 16, fast=True))
        self.assertIs(kind([1.021] * 16, [0.99] * 16, [1] * 16, fast=True), Kind.WRONG)

    def test_one_bad_element_does_not_hide_in_the_mean(self):
        want, truth = [0.99] * 100, [1] * 100
        self.assertIsNone(kind([1.07] + [1.0] * 99, want, truth, fast=True))
        self.assertIs(kind([1.09] + [1.0] * 99, want, truth, fast=True), Kind.WRONG)

    def test_only_few_elements_may_be_several_last_places_off(self):
        got = 1 + 3 * EPSILON
        self.assertIsNone(kind([got] * 15, [1.0] * 15, [1] * 15, fast=True))
        self.assertIs(kind([got] * 16, [1.0] * 16, [1] * 16, fast=True), Kind.WRONG)

    def test_being_finite_must_agree_with_eager_or_with_float64(self):
        self.assertIsNone(kind([5.0], [math.inf], [5], fast=True))
        self.assertIsNone(kind([math.nan], [math.inf], [5], fast=True))
        self.assertIs(kind([math.nan], [5.0], [5], fast=True), Kind.WRONG)
        self.assertIs(kind([5.0], [math.nan], [math.nan], fast=True), Kind.WRONG)

    def test_without_float64_only_rounding_passes(self):
        self.assertIsNone(kind([1 + EPSILON], [1.0], fast=True))
        self.assertIs(kind([1.001], [1.0], fast=True), Kind.WRONG)

    def test_float64_needs_13_digits(self):
        one = torch.ones(1, dtype=torch.float64)
        self.assertIsNone(kind(one + 1e-13, one, one, fast=True))
        self.assertIs(kind(one + 1e-12, one, one, fast=True), Kind.WRONG)


class Spread(unittest.TestCase):
    def test_the_result_that_strays_furthest_counts(self):
        results = [torch.tensor([value]) for value in (1.00001, 0.9999, 1.00002)]
        self.assertIs(furthest(results, torch.ones(1)), results[1])

    def test_a_jump_of_the_function_does_not_count(self):
        results = [torch.tensor([value]) for value in (1.00001, 2.0, math.nan)]
        self.assertIs(furthest(results, torch.ones(1)), results[0])


if __name__ == "__main__":
    unittest.main()
