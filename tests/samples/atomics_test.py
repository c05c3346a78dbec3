"""Which samples are allowed to differ from eager's results by rounding."""

import importlib.util
import sys
import unittest

if not importlib.util.find_spec("torch"):
    print(f"skipped: {sys.executable} lacks torch")
    sys.exit(77)

import torch

from atomics import adds_atomically

INDEX = torch.tensor([0, 0, 2])


def forward(function):
    return lambda: function(torch.ones(4))


def backward(function):
    return lambda: function(torch.ones(4, requires_grad=True)).sum().backward()


class AtomicsTest(unittest.TestCase):
    def test_an_atomic_sum_is_found_in_a_backward_pass(self):
        functions = {
            "cummin": lambda x: x.cummin(0).values,
            "gather": lambda x: x.gather(0, INDEX),
            "index_select": lambda x: x.index_select(0, INDEX),
        }
        for name, function in functions.items():
            with self.subTest(name):
                self.assertTrue(adds_atomically(name, backward(function)))
                self.assertFalse(adds_atomically(name, forward(function)))

    def test_sums_in_a_fixed_order_and_plain_scatters_must_keep_their_bits(self):
        self.assertFalse(adds_atomically("softmax", backward(lambda x: x.softmax(0))))
        self.assertFalse(adds_atomically("sort", backward(lambda x: x.sort().values)))

    def test_a_kernel_with_its_own_atomics_is_known_by_name(self):
        self.assertTrue(adds_atomically("nn.AdaptiveAvgPool2d:module", self.fail))


if __name__ == "__main__":
    unittest.main()
