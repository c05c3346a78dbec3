"""Judges a result of reprise's against eager's. All tensors here are real and on the CPU."""

import torch
from torch import Tensor

from verdicts import Kind, Verdict

FAST_FLOAT64_EPSILON = 2**-44
"""Fast numerics promise 13 digits in float64."""


def same_bits(a: Tensor, b: Tensor) -> bool:
    """The sign of a zero counts, but any NaN equals any other."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if not a.is_floating_point():
        return torch.equal(a, b)
    equal = (a == b) & (a.signbit() == b.signbit())
    return bool((equal | (a.isnan() & b.isnan())).all())


def all_same_bits(a: list[Tensor], b: list[Tensor]) -> bool:
    return len(a) == len(b) and all(map(same_bits, a, b))


def largest_finite(tensor: Tensor) -> float:
    """The largest magnitude among the finite elements, or 0 if there is none."""
    finite = tensor[tensor.isfinite()]
    return float(finite.abs().max()) if finite.numel() else 0


def difference(
    got: Tensor, want: Tensor, truth: Tensor | None, scale: float, fast: bool
) -> Verdict | None:
    """How reprise's result `got` is wrong, if it is.

    `want` is eager's result, and `truth` that of an eager run in float64, if one was possible.
    `scale` is the magnitude of the inputs. Exact numerics must give eager's bits, and fast ones
    must be about as close to the truth as eager is.
    """
    if same_bits(got, want):
        return None
    if got.shape != want.shape or got.dtype != want.dtype:
        shapes = f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
        return Verdict(Kind.WRONG, shapes)

    ours = got.double().flatten()
    eager = want.double().flatten()
    agree = (ours == eager) | (ours.isnan() & eager.isnan())
    gap = (ours - eager).abs().nan_to_num(1e300, 1e300).masked_fill(agree, 0)
    worst = int(gap.argmax())
    text = (
        f"{int((gap > 0).sum())} of {len(ours)} differ, "
        f"[{worst}] {float(ours[worst])!r} for {float(eager[worst])!r}"
    )
    if not got.is_floating_point():
        return Verdict(Kind.WRONG, text)

    epsilon = max(torch.finfo(got.dtype).eps, FAST_FLOAT64_EPSILON if fast else 0)
    scale = max(scale, largest_finite(eager))
    if fast and truth is not None and truth.shape == want.shape:
        exact = truth.double().flatten()
        if misplaced := misplaced_infinities(ours, eager, exact):
            return Verdict(Kind.WRONG, misplaced)
        if excess := excess_error(ours, eager, exact, epsilon * scale):
            return Verdict(Kind.WRONG, f"{text}, float64 {float(exact[worst])!r}, {excess}")
        return None
    if gap.max() > min(64 * epsilon, 0.05) * scale:
        return Verdict(Kind.WRONG, text)
    return None if fast else Verdict(Kind.ROUNDING, text)


def furthest(results: list[Tensor], truth: Tensor) -> Tensor:
    """The first result, or another that is further from `truth` but still near it.

    One that is off by a thousandth of the values has met a jump of the function, not rounding.
    """
    first = results[0]
    if not first.is_floating_point() or first.shape != truth.shape:
        return first
    alike = [
        each
        for each in results[1:]
        if each.shape == first.shape and torch.equal(each.isfinite(), first.isfinite())
    ]
    near = [each for each in alike if largest_finite(each - truth) < largest_finite(truth) / 1000]
    return max([first, *near], key=lambda each: largest_finite(each - truth))


def misplaced_infinities(ours: Tensor, eager: Tensor, exact: Tensor) -> str | None:
    """Describes the elements that are finite for us alone, or not finite for us alone.

    An infinity may stand for a NaN, and a NaN for an infinity.
    """
    finite = ours.isfinite()
    odd = (finite != eager.isfinite()) & (finite != exact.isfinite())
    if not odd.any():
        return None
    got, want, truth = (float(values[odd][0]) for values in (ours, eager, exact))
    return f"{int(odd.sum())} of {len(ours)} like {got!r} for {want!r}, float64 {truth!r}"


def excess_error(ours: Tensor, eager: Tensor, exact: Tensor, last_place: float) -> str | None:
    """Describes our error on the finite elements, if it is much larger than eager's."""
    finite = ours.isfinite() & eager.isfinite() & exact.isfinite()
    if not finite.any():
        return None
    our_error = (ours - exact)[finite].abs()
    eager_error = (eager - exact)[finite].abs()
    # On few elements eager may be right by luck, so more last places are allowed.
    places = 1 if len(our_error) >= 16 else 4
    mean_is_fine = our_error.mean() <= 2 * eager_error.mean() + places * last_place
    largest_is_fine = our_error.max() <= 8 * eager_error.max() + 4 * last_place
    if mean_is_fine and largest_is_fine:
        return None
    return f"error {float(our_error.mean()):.3g} for {float(eager_error.mean()):.3g}"
