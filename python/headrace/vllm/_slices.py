"""Turns a copy from a view of a stored tensor into a read of just those elements."""

from __future__ import annotations

import math
from typing import Any

import torch

from headrace import Read
from headrace._arguments import Shape

_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
"""Between these, Headrace rounds as PyTorch does."""


def read_for_copy(destination: Any, view: Any, name: str, whole: Any) -> Read | None:
    """The read that equals `destination.copy_(view)`, or None if there is none.

    `whole` is the stored tensor `name`, in C order, and `view` is a view of it.
    """
    if destination.shape != view.shape or not view.numel() or not _is_writable(destination):
        return None
    if view.dtype == destination.dtype and view.itemsize == whole.itemsize:
        dtype = whole.dtype  # The view may have taken the same bits for another type.
    elif view.dtype == whole.dtype and {view.dtype, destination.dtype} <= _FLOATS:
        dtype = destination.dtype
    else:
        return None
    start = view.storage_offset() - whole.storage_offset()
    box = _box(whole.shape, start, view, destination)
    if box is None:
        return None
    index, strides = box
    shape = [axis.stop - axis.start for axis in index]
    return Read(name, index=index, into=destination.detach().as_strided(shape, strides).view(dtype))


def _is_writable(tensor: Any) -> bool:
    """Whether a copy into it does nothing but write memory that Headrace can reach."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None))
        and tensor.layout == torch.strided
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _box(
    shape: Shape, start: int, view: Any, destination: Any
) -> tuple[tuple[slice, ...], list[int]] | None:
    """The view's range on each stored axis, and the destination's stride for that axis.

    A view that skips or repeats elements, or that merges or splits axes, is no box.
    """
    axes = zip(view.stride(), view.shape, destination.stride(), strict=True)
    longer_axes = [(stride, length, target) for stride, length, target in axes if length > 1]
    by_stride = {stride: (length, target) for stride, length, target in longer_axes}
    if len(by_stride) < len(longer_axes):
        return None
    index, strides = [], []
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        first, start = divmod(start, stride)
        length, target = by_stride.pop(stride, (1, 1)) if size > 1 else (1, 1)
        if first + length > size:
            return None
        index.append(slice(first, first + length))
        strides.append(target)
    return None if by_stride else (tuple(index), strides)
