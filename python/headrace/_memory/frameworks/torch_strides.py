"""The layout of dense PyTorch tensors that are not in C order, such as channels_last.

Fused optimizers walk the memory of a parameter and of its state side by side, so the state must
come back in the layout that it had.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import Shape
from headrace._memory import buffers


class Layout(NamedTuple):
    shape: Shape
    axis_order: list[int]
    """From the largest stride to the smallest."""


def axis_order_of(value: Any) -> list[int] | None:
    """None for C order, for memory with gaps or overlaps, and for other frameworks."""
    if not _is_tensor(value) or value.ndim < 2 or not value.numel():
        return None
    axes, strides, shape = list(range(value.ndim)), value.stride(), value.shape
    # Among axes with one stride, those of length 1 are the inner ones.
    order = sorted(axes, key=lambda axis: (-strides[axis], -shape[axis]))
    return order if order != axes and value.permute(order).is_contiguous() else None


def restore_layouts(tensors: dict[str, Any], layouts: Mapping[str, Layout]) -> None:
    """Replaces one tensor at a time, to need little memory. A part of a tensor stays as it is."""
    names_of: dict[int, list[str]] = {}  # Tied names are one object, and must stay so.
    for name in layouts:
        if _is_tensor(tensors.get(name)):
            names_of.setdefault(id(tensors[name]), []).append(name)
    streams = set()
    for names in names_of.values():
        tensor, (shape, order) = tensors[names[0]], layouts[names[0]]
        view = buffers.source(tensor)
        if view.shape == shape:
            restored = sys.modules["torch"].empty_permuted(
                tensor.shape, order, dtype=tensor.dtype, device=tensor.device
            )
            tensors.update(dict.fromkeys(names, restored.copy_(tensor)))
            streams.add(view.stream)
    # What a load returns is ready for any stream.
    for stream in filter(None, streams):
        _core.synchronize(stream)


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
