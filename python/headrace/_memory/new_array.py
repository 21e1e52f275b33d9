"""Makes arrays."""

from collections.abc import Iterable
from typing import Any

from headrace import _core
from headrace._arguments import HOST, device_number, natural
from headrace._errors import ArgumentError, UnsupportedError
from headrace._memory import buffers
from headrace._memory.array import Array
from headrace._memory.dtypes import OPAQUE, dtype_name, is_big_endian


def empty(
    shape: int | Iterable[int],
    dtype: Any = "float32",
    *,
    memory: str | None = None,
    device: Any = None,
) -> Array:
    """An array whose values are unspecified.

    `memory` is "device", "pinned", "mapped", "managed" or "pageable". All but the last need a GPU,
    by default the first. Without `memory`, it is "pageable" on the host and "device" on a GPU.
    """
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    number = device_number(("host" if memory == "pageable" else 0) if device is None else device)
    kinds = _core.MemoryKind.__members__
    name = ("pageable" if number == HOST else "device") if memory is None else memory
    if name not in kinds:
        raise ArgumentError(f"there is no memory {name!r}. Use one of {', '.join(kinds)}.")
    if name in {"pinned", "mapped"}:
        number = max(number, 0)  # It is host memory, but pinned through a GPU.
    if is_big_endian(dtype):
        raise ArgumentError(f"an Array cannot be big-endian, as {dtype} is. Use a native type.")
    checked = tuple(natural(size, "a size in the shape") for size in sizes)
    return Array(checked, dtype_name(dtype), number, kinds[name])


def to_device(array: Any, device: Any = "cuda:0") -> Array:
    """A copy of any framework's array, complete on return."""
    view = buffers.values(array, "the array")
    if view.dtype == OPAQUE:
        raise UnsupportedError(f"hr.Array has no type {view.numpy_type}")
    copy = empty(view.shape, view.dtype, device=device)
    _core.copy(copy._view().region, view.region, view.stream)
    return copy
