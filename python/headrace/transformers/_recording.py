"""A tensor that records how transformers cuts and joins stored tensors, and reads nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace.torch._offload.operators import instances_in
from headrace.torch._offload.weights import Part

aten = torch.ops.aten

Fallback = Callable[[Any, Any, Any], Any]


class RecordedTensor(torch.Tensor):  # type: ignore[misc]
    """It passes for a contiguous host tensor, which consists of `parts`.

    An operation that no read could do, such as arithmetic or a reshape, goes to `fallback`.
    """

    parts: tuple[Part, ...]
    fallback: Fallback

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, parts: Sequence[Part], fallback: Fallback
    ) -> RecordedTensor:
        self: RecordedTensor = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device="cpu"
        )
        self.parts, self.fallback = tuple(parts), fallback
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (record := _RECORDERS.get(op)) and (result := record(*args, **kwargs)) is not None:
            return result
        return instances_in((args, kwargs), cls)[0].fallback(op, args, kwargs)

    def __repr__(self) -> str:
        return f"RecordedTensor(size={tuple(self.shape)}, dtype={self.dtype})"

    def with_parts(self, shape: Sequence[int], parts: Sequence[Part]) -> RecordedTensor:
        return RecordedTensor(shape, self.dtype, parts, self.fallback)


def _same(tensor: RecordedTensor, **_: Any) -> RecordedTensor:
    return tensor.with_parts(tensor.shape, tensor.parts)


def _rearranged(tensor: RecordedTensor, order: Sequence[int | None]) -> RecordedTensor:
    """`order` has the old axis for each new one. Only axes of length 1 may come and go."""
    new_axis = {old: new for new, old in enumerate(order) if old is not None}
    parts = [
        part._replace(
            axes=tuple(None if axis is None else new_axis.get(axis) for axis in part.axes),
            origin=tuple(0 if old is None else part.origin[old] for old in order),
        )
        for part in tensor.parts
    ]
    return tensor.with_parts([1 if old is None else tensor.shape[old] for old in order], parts)


def _permute(tensor: RecordedTensor, dims: Sequence[int]) -> RecordedTensor:
    return _rearranged(tensor, [dim % tensor.ndim for dim in dims])


def _transpose(tensor: RecordedTensor, first: int = 0, second: int = -1) -> RecordedTensor:
    order = list(range(tensor.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return _rearranged(tensor, order)


def _unsqueeze(tensor: RecordedTensor, dim: int) -> RecordedTensor:
    order: list[int | None] = list(range(tensor.ndim))
    order.insert(dim % (tensor.ndim + 1), None)
    return _rearranged(tensor, order)


def _squeeze(tensor: RecordedTensor, dim: int | None = None) -> RecordedTensor:
    axes = range(tensor.ndim)
    dropped = axes if dim is None or not axes else [axes[dim]]
    return _rearranged(tensor, [it for it in axes if it not in dropped or tensor.shape[it] != 1])


def _slice(
    tensor: RecordedTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> RecordedTensor | None:
    dim %= tensor.ndim
    kept = range(tensor.shape[dim])[start:end]
    if step != 1 or not kept:
        return None
    shape = [len(kept) if axis == dim else size for axis, size in enumerate(tensor.shape)]
    return tensor.with_parts(shape, [it for part in tensor.parts if (it := _cut(part, dim, kept))])


def _cut(part: Part, dim: int, kept: range) -> Part | None:
    """What is left of the part, if only these indices of the weight's axis are kept."""
    stored_axis = part.axes.index(dim) if dim in part.axes else None
    whole = range(1) if stored_axis is None else part.ranges[stored_axis]
    at = part.origin[dim]
    if not (left := whole[max(kept.start - at, 0) : max(kept.stop - at, 0)]):
        return None
    ranges = tuple(left if axis == stored_axis else it for axis, it in enumerate(part.ranges))
    return _moved(part._replace(ranges=ranges), dim, -min(at, kept.start))


def _moved(part: Part, dim: int, distance: int) -> Part:
    origin = tuple(at + distance * (axis == dim) for axis, at in enumerate(part.origin))
    return part._replace(origin=origin)


def _select(tensor: RecordedTensor, dim: int, index: int) -> RecordedTensor | None:
    index = range(tensor.shape[dim])[index]
    row = _slice(tensor, dim, index, index + 1)
    return None if row is None else _squeeze(row, dim)


def _split_with_sizes(
    tensor: RecordedTensor, sizes: Sequence[int], dim: int = 0
) -> list[RecordedTensor | None] | None:
    if sum(sizes) != tensor.shape[dim] or min(sizes) <= 0:
        return None
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_slice(tensor, dim, start, end) for start, end in bounds]


def _split(tensor: RecordedTensor, size: int, dim: int = 0) -> list[RecordedTensor | None]:
    return [_slice(tensor, dim, start, start + size) for start in range(0, tensor.shape[dim], size)]


def _cat(tensors: Sequence[Any], dim: int = 0) -> RecordedTensor | None:
    if not all(isinstance(each, RecordedTensor) for each in tensors):
        return None
    first: RecordedTensor = tensors[0]
    dim %= first.ndim
    if len({(it.dtype, it.ndim, it.shape[:dim], it.shape[dim + 1 :]) for it in tensors}) > 1:
        return None
    shape, parts = list(first.shape), []
    shape[dim] = 0
    for tensor in tensors:
        parts += [_moved(part, dim, shape[dim]) for part in tensor.parts]
        shape[dim] += tensor.shape[dim]
    return first.with_parts(shape, parts)


def _stack(tensors: Sequence[Any], dim: int = 0) -> RecordedTensor | None:
    return _cat([each.unsqueeze(dim) for each in tensors], dim)


def _equal(first: Any, second: Any) -> bool | None:
    """transformers compares the weights that it is about to tie."""
    if not all(isinstance(each, RecordedTensor) for each in (first, second)):
        return None
    return (first.dtype, first.parts) == (second.dtype, second.parts) or None


_RECORDERS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _same,
    aten.cat.default: _cat,
    aten.clone.default: _same,
    aten.detach.default: _same,
    aten.equal.default: _equal,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.stack.default: _stack,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.unsqueeze.default: _unsqueeze,
}
"""Each gives None for a call that it cannot record."""
