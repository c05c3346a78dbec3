"""Ways to vary a sample's tensors, and the pointwise operators that surround its operator."""

import enum
import math
import random

import numpy
import torch
from torch import Tensor

SPECIAL_VALUES = (math.nan, math.inf, -math.inf, -0.0, 0.0, 1, -1, 0.5, 3, -3, 90, -90)


class Layout(enum.Enum):
    DENSE = "dense"
    PERMUTED = "permuted"
    """Channels last for four or more dimensions, and reversed dimensions for fewer."""
    STRIDED = "strided"
    """Every second element of a larger tensor."""


def is_strided(value: object) -> bool:
    """Whether `value` is an ordinary tensor, as opposed to a sparse one or anything else."""
    return isinstance(value, Tensor) and value.layout == torch.strided


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    if not is_inexact(tensor):
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def pointwise_before(tensor: Tensor) -> Tensor:
    """An operator to fuse with. It keeps the values, as they may have to be valid indices."""
    if not is_strided(tensor) or tensor.dtype == torch.complex32:
        return tensor
    return tensor | tensor if tensor.dtype == torch.bool else tensor * 1


def pointwise_after(result: Tensor | float, device: str) -> Tensor:
    """An operator to fuse with. It also turns any kind of result into an ordinary tensor."""
    if not isinstance(result, Tensor):
        return torch.full((), result, device=device)
    tensor = result.detach()
    if not is_strided(tensor):
        tensor = tensor.to_dense()
    if tensor.dtype == torch.complex32:
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype == torch.bool:
        return ~tensor
    return tensor * 1.7 if is_inexact(tensor) else tensor + 1


def gradient_for(result: Tensor) -> Tensor:
    """What backward starts from. A function of the result would magnify the result's rounding."""
    if not is_strided(result):
        return result.detach()
    values = torch.arange(result.numel(), device=result.device).cos()
    return values.view(result.shape).to(result.dtype)


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """The same values in `layout`. A tensor that has a layout of its own keeps it."""
    rank = tensor.dim()
    if layout is Layout.DENSE or rank == 0 or not tensor.is_contiguous():
        return tensor
    if layout is Layout.STRIDED:
        return torch.stack([tensor, tensor], -1)[..., 1]
    order = [0, *range(2, rank), 1] if rank > 3 else list(reversed(range(rank)))
    inverse = [order.index(dim) for dim in range(rank)]
    return tensor.permute(order).contiguous().permute(inverse)


def sprinkled(tensor: Tensor, seed: int) -> Tensor:
    """A copy with the same strides, in which about a dozen elements have special values."""
    if not tensor.is_floating_point() or 0 in tensor.stride():
        return tensor
    generator = torch.Generator().manual_seed(seed)
    choices = torch.randint(len(SPECIAL_VALUES), tensor.shape, generator=generator)
    special = torch.tensor(SPECIAL_VALUES)[choices].to(tensor.device, tensor.dtype)
    share = 0.4 if tensor.numel() < 30 else 12 / tensor.numel()
    replaced = (torch.rand(tensor.shape, generator=generator) < share).to(tensor.device)
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    return copy.copy_(torch.where(replaced, special, tensor))


def nudged(tensor: Tensor, seed: int) -> Tensor:
    """A copy in which each number has moved up or down by about one last place."""
    if not tensor.is_floating_point():
        return tensor
    generator = torch.Generator().manual_seed(seed)
    signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
    return tensor * (1 + signs.double() * torch.finfo(tensor.dtype).eps).to(tensor)


def seed_generators(seed: int, device: str) -> None:
    """Only torch's generators vary, so that samples keep the shapes and options that they draw."""
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(seed)
    if device == "cuda":
        torch.cuda.manual_seed(seed)


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.current_stream().synchronize()


def fetched(groups: list[list[Tensor]], device: str) -> list[list[Tensor]]:
    """The tensors on the CPU, with complex ones as pairs of real numbers. The host waits once."""

    def as_real(tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        return tensor.resolve_neg()

    copies = [[each.detach().to("cpu", non_blocking=True) for each in group] for group in groups]
    synchronize(device)
    return [[as_real(each) for each in group] for group in copies]
