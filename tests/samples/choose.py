"""Chooses a few samples of an operator or module, in various dtypes, layouts and forms."""

import contextlib
import copy
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import database
import tensors
from sample import UNINITIALIZED, Form, Sample, Subject
from tensors import Layout

Pair = tuple[Any, Any]
"""One SampleInput or ModuleInput of PyTorch's, drawn with two seeds."""

MOST_CANDIDATES = 48
HALF_DTYPES = (torch.bfloat16, torch.float16)
RARE_DTYPES = (
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.int8,
    torch.bool,
    torch.complex64,
    torch.float64,
)


@dataclass(frozen=True)
class Variant:
    """What to look for: a sample in the first of `dtypes` that works."""

    dtypes: Sequence[torch.dtype]
    layout: Layout
    form: Form


class OperatorSource:
    """Makes samples of an entry of `op_db`."""

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self.device = device
        self.info = database.ENTRIES[name]

    def supports(self, dtype: torch.dtype) -> bool:
        # The database was imported with the GPU hidden, so it leaves bfloat16 out for many.
        return dtype in self.info.supported_dtypes(self.device) or dtype == torch.bfloat16

    def has_form(self, form: Form) -> bool:
        if form is Form.FORWARD:
            return True
        if UNINITIALIZED.match(self.name):
            return False
        if form is Form.BACKWARD:
            return self.info.supports_autograd
        return self.info.inplace_variant is not None

    def draw(self, dtype: torch.dtype, requires_grad: bool) -> Any:
        return self.info.sample_inputs_func(self.info, self.device, dtype, requires_grad)

    def positional_arguments(self, drawn: Any) -> Any:
        return drawn.input, drawn.args

    def sample(self, pair: Pair, _: torch.dtype, layout: Layout, form: Form) -> Sample:
        operator = self.info.inplace_variant if form is Form.IN_PLACE else self.info.op
        differentiable_part = pair[0].output_process_fn_grad

        def call(first: Any, args: Any, kwargs: Any) -> Any:
            results = operator(first, *args, **kwargs)
            return differentiable_part(results) if form is Form.BACKWARD else results

        arguments = [(each.input, each.args, each.kwargs) for each in pair]
        return Sample(self.name, arguments, layout, form, lambda _: Subject(call), self.device)


class ModuleSource:
    """Makes samples of an entry of `module_db`."""

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self.device = device
        self.info = database.ENTRIES[name]

    def supports(self, _: torch.dtype) -> bool:
        return True

    def has_form(self, form: Form) -> bool:
        return form is not Form.IN_PLACE

    def draw(self, dtype: torch.dtype, requires_grad: bool) -> Any:
        return self.info.module_inputs_func(
            self.info,
            device=self.device,
            dtype=dtype,
            requires_grad=requires_grad,
            training=requires_grad,
        )

    def positional_arguments(self, drawn: Any) -> Any:
        return drawn.forward_input.args

    def sample(self, pair: Pair, dtype: torch.dtype, layout: Layout, form: Form) -> Sample:
        constructor = pair[0].constructor_input
        original = self.info.module_cls(*constructor.args, **constructor.kwargs)
        original.to(self.device, dtype).train(form is Form.BACKWARD)
        if self.info.is_lazy:  # Its first call creates its parameters.
            original(*pair[0].forward_input.args, **pair[0].forward_input.kwargs)

        def make_subject(in_float64: bool) -> Subject:
            module = copy.deepcopy(original)
            if in_float64:
                module.double()
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()
            return Subject(
                lambda args, kwargs: module(*args, **kwargs),
                list(module.parameters()),
                list(module.buffers()),
            )

        arguments = [(each.forward_input.args, each.forward_input.kwargs) for each in pair]
        sample = Sample(self.name, arguments, layout, form, make_subject, self.device)
        sample.text += " " + repr(original)[:120].replace("\n", "")
        return sample


class Chooser:
    """The same name and seed always give the same samples."""

    def __init__(self, name: str, seed: int, device: str) -> None:
        self.is_module = database.is_module(name)
        self.source = (ModuleSource if self.is_module else OperatorSource)(name, device)
        self.device = device
        self.random = random.Random(f"{name} {seed}")
        self.half_dtypes = self.shuffled(HALF_DTYPES)
        self.rare_dtypes = self.shuffled(RARE_DTYPES)
        self.drawn: dict[tuple[torch.dtype, bool], list[Pair]] = {}

    def samples(self) -> list[Sample]:
        """At most one for each variant. All of them run eagerly."""
        found = [self.sample_of(variant) for variant in self.variants()]
        tensors.synchronize(self.device)
        return [sample for sample in found if sample is not None]

    def shuffled(self, items: Sequence[Any]) -> list[Any]:
        return self.random.sample(items, len(items))

    def variants(self) -> list[Variant]:
        layouts = self.shuffled(list(Layout))
        any_form = self.random.choice([Form.BACKWARD, Form.IN_PLACE, Form.FORWARD])
        without_backward = self.random.choice([Form.FORWARD, Form.IN_PLACE])
        common = [
            Variant([torch.float32], Layout.DENSE, Form.FORWARD),
            Variant([torch.float32], layouts[0], Form.BACKWARD),
            Variant(self.half_dtypes, layouts[1], Form.FORWARD),
        ]
        if self.is_module:
            return [*common, Variant(self.half_dtypes[::-1], Layout.DENSE, Form.BACKWARD)]
        return [
            *common,
            Variant([torch.float32], layouts[2], Form.FORWARD),
            Variant(self.half_dtypes[::-1], Layout.DENSE, any_form),
            Variant(self.rare_dtypes, Layout.DENSE, without_backward),
        ]

    def sample_of(self, variant: Variant) -> Sample | None:
        """Tries two candidates in each of two dtypes, since PyTorch itself refuses many."""
        form = variant.form if self.source.has_form(variant.form) else Form.FORWARD
        dtypes = [*variant.dtypes, *self.shuffled(self.rare_dtypes)]
        for dtype in [each for each in dtypes if self.source.supports(each)][:2]:
            for pair in self.two_candidates(dtype, form is Form.BACKWARD):
                with contextlib.suppress(Exception):
                    return tried_eagerly(self.source.sample(pair, dtype, variant.layout, form))
        return None

    def two_candidates(self, dtype: torch.dtype, requires_grad: bool) -> list[Pair]:
        """Prefers those with more than a few elements. Gives none if PyTorch cannot draw any."""
        try:
            pairs = self.candidates(dtype, requires_grad)
            weights = [0.2 + min(self.size_of(first), 25) for first, _ in pairs]
            return self.random.choices(pairs, weights, k=2)
        except Exception:
            return []

    def candidates(self, dtype: torch.dtype, requires_grad: bool) -> list[Pair]:
        def draw(seed: int) -> list[Any]:
            tensors.seed_generators(seed, self.device)
            return list(itertools.islice(self.source.draw(dtype, requires_grad), MOST_CANDIDATES))

        if (dtype, requires_grad) not in self.drawn:
            self.drawn[dtype, requires_grad] = list(zip(draw(1), draw(2), strict=False))
        return self.drawn[dtype, requires_grad]

    def size_of(self, drawn: Any) -> int:
        leaves = pytree.tree_leaves(self.source.positional_arguments(drawn))
        return max((leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor)), default=1)


def tried_eagerly(sample: Sample) -> Sample:
    """Raises if PyTorch refuses the sample. Special values that it refuses are left out."""
    sample.body()(sample.first_inputs)
    sample.body()(sample.second_inputs)
    try:
        sample.body()(sample.special_inputs)
    except Exception:
        sample.special_inputs = sample.second_inputs
    return sample
