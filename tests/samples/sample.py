"""One of PyTorch's samples, made into a body and the tensors to call it with."""

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import database
import tensors
from tensors import Layout

Body = Callable[[Sequence[Tensor]], list[Tensor]]

UNINITIALIZED = re.compile(r"(new_)?empty|resize")
"""The operators whose results have no defined values."""
TAKES_ANY_VALUES = re.compile(
    r"""softm[ai] | Softm[ai] | norm$ | Norm | ^(add|b|badd|addb)?m[mv]$ | matmul
    | ^nn.*([lL]inear | [cC]onv | (avg|max)_pool | (Avg|Max)Pool | attention | pad | Pad
            | lu$ | LU$ | LU:)
    | where | clamp | lerp | addc | masked_fill | [hH]ard | [sS]hrink
    | ^(cat|stack|roll|max|min|std_mean|var_mean|logsumexp|to|half|bfloat16|float|double|bool)\b
    """,
    re.VERBOSE,
)
NEEDS_ORDINARY_VALUES = re.compile(r"polygamma|zeta|polynomial|igamma|quantile")


class Form(enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    IN_PLACE = "in place"


@dataclass(frozen=True)
class Subject:
    """An operator, or one copy of a module."""

    function: Callable[..., Any]
    parameters: Sequence[Tensor] = ()
    buffers: Sequence[Tensor] = ()


def takes_special_values(name: str) -> bool:
    """Whether infinities and NaN are harmless to the operator: it neither asserts nor hangs."""
    if NEEDS_ORDINARY_VALUES.search(name):
        return False
    if database.is_pointwise_or_reduction(name):
        return True
    return bool(TAKES_ANY_VALUES.search(name)) and "linalg" not in name


def flatten(arguments: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(arguments, is_leaf=lambda node: isinstance(node, torch.Size))


def describe(leaf: object) -> str:
    """Everything about an argument but a tensor's values and an object's address."""
    if not isinstance(leaf, Tensor):
        return re.sub(r" at 0x\w+", "", repr(leaf))
    dtype = str(leaf.dtype).removeprefix("torch.")
    return f"{dtype}{list(leaf.shape)}{'' if leaf.is_cuda else 'cpu'}"


class Sample:
    """A sample in one dtype, layout and form.

    `arguments` holds the sample's arguments twice, drawn with two seeds. Their ordinary tensors
    become the inputs of the body, and all else becomes its constants. `make_subject(True)` gives
    a subject in float64.
    """

    def __init__(
        self,
        name: str,
        arguments: Sequence[Any],
        layout: Layout,
        form: Form,
        make_subject: Callable[[bool], Subject],
        device: str,
    ) -> None:
        self.name = name
        self.layout = layout
        self.form = form
        self.make_subject = make_subject
        self.device = device
        self.leaves, self.tree = flatten(arguments[0])
        self.positions = [i for i, leaf in enumerate(self.leaves) if tensors.is_strided(leaf)]

        descriptions = [describe(leaf) for leaf in self.leaves]
        shown = str(pytree.tree_unflatten(descriptions, self.tree)).replace("'", "")
        self.text = f"{form.value}, {layout.value}: {shown[:260]}"

        # The second draw fits the same graph only if it differs in nothing but the inputs' values.
        redrawn, _ = flatten(arguments[1])
        has_sparse = sum(isinstance(leaf, Tensor) for leaf in self.leaves) > len(self.positions)
        self.fresh = descriptions == [describe(leaf) for leaf in redrawn] and not has_sparse
        later = redrawn if self.fresh else self.leaves

        self.first_inputs = self.inputs_among(self.leaves)
        self.second_inputs = self.inputs_among(later)
        self.special_inputs = self.inputs_among(later)
        if takes_special_values(name):
            numbered = enumerate(self.special_inputs)
            self.special_inputs = [tensors.sprinkled(each, seed) for seed, each in numbered]

    def inputs_among(self, leaves: Sequence[Any]) -> list[Tensor]:
        return [tensors.laid_out(leaves[i].detach(), self.layout) for i in self.positions]

    def inputs(self, call: int) -> list[Tensor]:
        """The inputs of the call with this number. No call but the first has the first values."""
        if call == 0:
            return self.first_inputs
        return self.second_inputs if call % 2 else self.special_inputs

    def body(self, in_float64: bool = False) -> Body:
        """Each body of a module has a copy of its own, as a call may change the buffers."""
        subject = self.make_subject(in_float64)

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            if in_float64:
                inputs = [tensors.widened(each) for each in inputs]
            arguments, variables = self.arguments_from(inputs)
            with torch.set_grad_enabled(self.form is Form.BACKWARD):
                results = self.results_among(subject.function(*arguments))
                if self.form is Form.BACKWARD:
                    results += gradients(results, [*subject.parameters, *variables])
            results += subject.buffers
            return [tensors.pointwise_after(each, self.device) for each in results]

        return run

    def arguments_from(self, inputs: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """The subject's arguments, and the tensors by which to differentiate."""
        # A pointwise operator would make a strided input dense, so an operator gets it directly.
        direct = (
            self.layout is Layout.STRIDED
            and self.form is not Form.IN_PLACE
            and not database.is_module(self.name)
        )
        leaves = list(self.leaves)
        variables = []
        for position, tensor in zip(self.positions, inputs, strict=True):
            if self.form is Form.BACKWARD and self.leaves[position].requires_grad:
                tensor = tensor.detach().requires_grad_()
                variables.append(tensor)
            leaves[position] = tensor if direct else tensors.pointwise_before(tensor)
        return pytree.tree_unflatten(leaves, self.tree), variables

    def results_among(self, returned: Any) -> list[Any]:
        leaves = pytree.tree_leaves(returned)
        results = [leaf for leaf in leaves if isinstance(leaf, Tensor | int | float)]
        if UNINITIALIZED.match(self.name):
            return [each.new_zeros(each.shape) for each in results]
        return results


def gradients(results: Sequence[Any], variables: Sequence[Tensor]) -> list[Tensor]:
    roots = [each for each in results if isinstance(each, Tensor) and each.requires_grad]
    starts = [tensors.gradient_for(root) for root in roots]
    found = torch.autograd.grad(roots, variables, starts, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]
