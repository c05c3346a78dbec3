"""Where a workload's kernel time goes, by kind of kernel."""

import re
from collections.abc import Mapping

from .contest import Message
from .tables import Row, Table

# The first pattern that is found in a kernel's name, in any case, decides.
KINDS = (
    ("fused by Inductor", r"^triton_(?!tem)"),
    ("fused by reprise", r"^reprise_\w+_[0-9a-f]{6}$"),
    ("layout changes", r"nchwToNhwc|nhwcToNchw|AddPadding|tensorTransform|convertTensor"),
    ("attention", r"fmha|flash|sdpa|attention"),
    ("batch norm", r"batch_?norm|bn_fw|bn_bw"),
    ("convolutions", r"conv(?!ert)|fprop|dgrad|wgrad|winograd|fft|cudnn.*(engine|ops)"),
    ("products", r"gemm|gemv|nvjet|cublas|splitK|cutlass|dot_kernel|^triton_tem"),
    ("norms and softmax", r"layer_?norm|GammaBeta|RowwiseMoments|softmax"),
    ("pooling", r"pool"),
    ("optimizer and foreach", r"multi_tensor_apply"),
    ("copies and fills", r"^mem(cpy|set)|reprise_copy|CatArray|roll_|direct_copy|FillFunctor"),
    ("indexing", r"(?<!with_)index|gather|scatter|embedding"),
    ("reductions", r"reduce|nll_loss"),
    ("pointwise", r"elementwise|^fused_|dropout"),
)
OTHER = "other"


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in KINDS if re.search(pattern, kernel, re.I)), OTHER)


def profile_of(title: str, facts: Mapping[str, Message]) -> Table:
    """For each contender, the launches and microseconds in one call, costliest kind first."""
    columns = [f"{name}{unit}" for name in facts for unit in (", us", ", kernels")]
    totals: dict[str, list[float]] = {}
    for position, each in enumerate(facts.values()):
        for kernel in each["kernels"]:
            for kind in (kind_of(kernel["name"]), "all"):
                figures = totals.setdefault(kind, [0.0] * len(columns))
                figures[2 * position] += kernel["us"]
                figures[2 * position + 1] += kernel["launches"]
    order = sorted(totals, key=lambda kind: (kind == "all", -max(totals[kind][::2])))
    rows = [Row(k, [round(x) if i % 2 else x for i, x in enumerate(totals[k])]) for k in order]
    return Table(f"Kernel time in one call: {title}", columns, rows)
