"""The kernels that reprise's own checks are known to drop.

reprise compares each kernel that it generates with libtorch's, and drops one that is wrong. The
results are then right, so only a note in the report shows that a rule or a kernel has a defect.
Such a note fails the test unless the table below lists it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

SIGNS_OF_A_DROP = (
    "times eager's error",
    "did not give libtorch's bits",
    "no rule gives libtorch's bits",
    "has NaN in other places",
    "the fused graph differed from eager",
    "with fast kernels",
    "too many kernels for products and reductions failed",
    "trying a kernel failed",
)


@dataclass(frozen=True)
class ExpectedDrop:
    operator: str
    """A regular expression that matches the whole name of the operator or module."""
    note: str
    """A regular expression that is found in the note."""
    reason: str
    """Why dropping the kernel is right, and no defect."""

    def covers(self, operator: str, note: str) -> bool:
        return bool(re.fullmatch(self.operator, operator) and re.search(self.note, note))


EXPECTED_DROPS: Sequence[ExpectedDrop] = (
    ExpectedDrop(
        "clamp(_min|_max)?",
        r"no rule gives libtorch's bits for aten::clamp\w*_ in (Byte|Char|Short|Int)",
        "In place and with one bound, libtorch casts a wider bound to the tensor's dtype before "
        "it compares. Every other form of clamp compares first.",
    ),
)


def is_unexpected_drop(operator: str, note: str, expected: Sequence[ExpectedDrop]) -> bool:
    if not any(sign in note for sign in SIGNS_OF_A_DROP):
        return False
    return not any(drop.covers(operator, note) for drop in expected)
