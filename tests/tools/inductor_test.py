"""The benchmark must not put Inductor at a disadvantage."""

import importlib.util
import sys
import unittest

if not importlib.util.find_spec("torch"):
    print(f"skipped: {sys.executable} lacks torch")
    sys.exit(77)

import torch
from torch._inductor import lowering

from benchmark import inductor

BACKWARD = torch.ops.aten.convolution_backward.default


class Wrapping(unittest.TestCase):
    def setUp(self):
        self.calls = 0

    def counted(self, function, *args, **kwargs):
        self.calls += 1
        return function(*args, **kwargs)

    def test_inductor_keeps_its_rules_for_a_wrapped_operator(self):
        layout_rule = lowering.maybe_layout_constraints(BACKWARD)
        self.assertIsNotNone(layout_rule)
        with inductor.wrapping(BACKWARD, "_op", self.counted):
            self.assertTrue(BACKWARD in lowering.lowerings)
            self.assertIs(lowering.maybe_layout_constraints(BACKWARD), layout_rule)

    def test_the_wrapper_gets_the_calls_until_its_scope_ends(self):
        x = torch.full((1, 1, 1, 1), 3.0)
        arguments = (x, x, x, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, False, False])
        with inductor.wrapping(BACKWARD, "_op", self.counted):
            self.assertEqual(BACKWARD(*arguments)[0].item(), 9)
        BACKWARD(*arguments)
        self.assertEqual(self.calls, 1)


if __name__ == "__main__":
    unittest.main()
