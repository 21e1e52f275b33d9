"""Multiplies matrices of any size."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import HOST, Shape, device_number, listed_devices, path_bytes, size
from headrace._arrays.stored_array import StoredArray
from headrace._core import TensorSpec
from headrace._io.engine import Engine, core_engine
from headrace._io.hub import fetch_model
from headrace._io.options import stream_for
from headrace._io.transfer import Report, add_to_recordings
from headrace._memory import buffers
from headrace._memory.frameworks import framework_named, framework_of
from headrace._memory.view import NOT_CONTIGUOUS, View


@dataclass(frozen=True, kw_only=True)
class MatmulReport(Report):
    """The fields of `Report` sum up the matmul's transfers. `target` is the computing device.

    `shape` and `dtype` are the result's, and `operations` counts multiplications and additions.
    `limit` names the busiest stage: "storage", "link" (PCIe) or "arithmetic". `read_seconds`,
    `arithmetic_seconds` and `write_seconds` say how long each stage was busy, and the stages
    overlap. `read_bytes` and `written_bytes` add up to `bytes`. `memory_bytes` is what the tiles
    took.
    """

    shape: Shape
    dtype: str
    limit: str
    operations: int
    read_bytes: int
    written_bytes: int
    read_seconds: float
    arithmetic_seconds: float
    write_seconds: float
    memory_bytes: int


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    device: Any = None,
    memory_limit: int | str | None = None,
    tf32: bool = False,
    verify: bool = True,
    stream: Any = None,
    engine: Engine | None = None,
) -> Any:
    """Computes `a @ b` in tiles, so that neither the inputs nor the result need fit in memory.

    With `out` it returns a `MatmulReport`. Without, it returns a new array of the inputs' framework
    on their device, and `record` has the report. Two files give an `Array` on the host.

    A result that is too large for its type, as beyond 65504 in float16, becomes infinity with no
    error, as in NumPy, PyTorch and cuBLAS. A float32 `out` avoids that.

    - Two different input types give float64 if one of them is float64, and otherwise float32. A
      16-bit result is rounded once, at the end. A bfloat16 result is written to a file as float32,
      since `.npy` has no bfloat16.
    - An `.npz` input must be uncompressed. A size may be 0. An input file that changes meanwhile is
      an error. Input files that do not fit in the page cache bypass it.
    - It takes at most 7/8 of a GPU's free memory, or half of the host's available memory. The
      engine's staging comes on top. `memory_limit` must allow a tile of 32 by 32, and entries of a
      device list that name the same device share it.
    - An output that overlaps an input, even through a memory map, is refused. So is an output file
      that the disk has no room for.
    - OpenBLAS's threads are limited to the container's CPU quota.

    Args:
        a: A matrix or a vector of float16, bfloat16, float32 or float64: any framework's array, a
            `.npy` file, a safetensors or `.npz` file with one array, or an array from `open_array`.
            An array in memory that is in neither C nor Fortran order is copied first.
        b: The right operand, of the same kinds.
        out: A `.npy` file, which a failure leaves as it was, or an array of any of those types.
            An existing file of another kind is refused.
        device: Where to compute: "cpu" or "cuda:N". By default the GPU that holds one of the
            arrays, or else the host. Each of a list computes an equal band of the result.
        memory_limit: The most of that device's memory to take for tiles, such as "4GiB". By default
            that much of a GPU's, or 1 GiB of the host's.
        tf32: Lets a GPU's tensor cores round float32 inputs to 11 significant bits.
        verify: Checks the inputs' stored checksums, and raises `ChecksumError` for damage.
        stream: The matmul starts after its earlier work. By default the arrays' current streams.
        engine: By default `default_engine()`.
    """
    numbers = [] if device is None else [device_number(each) for each in listed_devices(device)]
    limit = None if memory_limit is None else size(memory_limit, "memory_limit")
    values = functools.partial(buffers.values, stream=stream)
    left, right = _input(a, "a", values), _input(b, "b", values)
    if out is None:
        made, result = _new_result(left, right, stream)
    else:
        result = _operand(out, "out", buffers.destination)
    views = [operand.view for operand in (left, right, result) if operand.view]
    fields = _core.matmul(
        left.for_core,
        right.for_core,
        result.for_core,
        numbers,
        limit,
        bool(tf32),
        bool(verify),
        stream_for(views, stream),
        core_engine(engine),
    )
    report = MatmulReport(**fields)
    add_to_recordings(report)
    return made if out is None else report


class _Operand(NamedTuple):
    value: Any
    view: View | None = None
    """None for what is in storage."""
    is_transposed: bool = False
    """The view is of the transpose, as the value is in Fortran order."""

    @property
    def for_core(self) -> object:
        if isinstance(self.value, StoredArray):
            return self.value._core
        if self.view is None:
            return path_bytes(self.value)
        shape = self.view.shape[::-1] if self.is_transposed else self.view.shape
        return self.view.region, self.view.dtype, shape, self.is_transposed


def _operand(value: Any, what: str, view_for: Callable[[Any, str], View]) -> _Operand:
    if isinstance(value, str | bytes | os.PathLike):
        return _Operand(value)
    is_transposed = _is_in_fortran_order(value, what)
    return _Operand(value, view_for(value.T if is_transposed else value, what), is_transposed)


def _input(value: Any, what: str, view_for: Callable[[Any, str], View]) -> _Operand:
    if isinstance(value, StoredArray):
        return _Operand(value)
    operand = _operand(value, what, view_for)
    return operand if operand.view else _Operand(fetch_model(path_bytes(value)))


def _is_in_fortran_order(array: Any, what: str) -> bool:
    view = buffers.view_of(array, what)
    can_be = view.flaw == NOT_CONTIGUOUS and len(view.shape) == 2 and hasattr(array, "T")
    return can_be and not buffers.view_of(array.T, what).flaw


def _new_result(left: _Operand, right: _Operand, stream: Any) -> tuple[Any, _Operand]:
    spec = TensorSpec(*_core.describe_product(left.for_core, right.for_core), "")
    arrays = [(it.view.device, framework_of(it.value)) for it in (left, right) if it.view]
    device, owner = max(arrays, key=lambda pair: pair[0] != HOST, default=(HOST, None))
    framework = owner or framework_named(None)
    array = framework.maker(spec, device)()
    view = framework.view(array)
    if stream is not None and view.stream:
        # A caching allocator hands out memory that the current stream's queued kernels still use.
        _core.synchronize(view.stream)
    return array, _Operand(array, view)
