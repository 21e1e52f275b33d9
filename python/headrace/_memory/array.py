"""Headrace's own array, for programs that use no framework."""

import functools
import math
from collections.abc import Iterable
from typing import Any

from headrace import _core
from headrace._arguments import HOST, Shape, Stream, device_name, device_number, natural
from headrace._errors import ArgumentError, UnsupportedError
from headrace._memory.dtypes import (
    CODES,
    DLPACK,
    FLOAT4,
    FLOAT4_PAIRS,
    TYPESTR,
    dtype_name,
    is_big_endian,
    numpy_dtype,
)
from headrace._memory.view import Fields, View

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_DLPACK_NO_STREAM, _DLPACK_DEFAULT_STREAM = -1, 1
_THE_HOST = (0, HOST)  # As a stream: ordering it behind some work waits for that work.


class Array(_core.Exporter):
    """Dense memory with a shape and a type. Get one from `empty`, `to_device` or `load`.

    Frameworks share it with no copy, by DLPack, `__cuda_array_interface__` or the buffer protocol.
    `numpy.asarray` gives a view of host or managed memory. Any use of the array, by a framework or
    by Headrace, waits for the kernels and the queued copies that it was passed to.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: str,
        device: int,
        memory: _core.MemoryKind,
        recycler: _core.Recycler | None = None,
    ) -> None:
        super().__init__()
        nbytes, spare_bits = divmod(math.prod(shape) * _core.bits_of(dtype), 8)
        if spare_bits or nbytes >= 2**60:
            reason = "does not fill whole bytes" if spare_bits else "is too large"
            raise ArgumentError(f"an array of {dtype} with shape {shape} {reason}")
        self._is_launched = False
        self._shape = shape
        self._dtype = dtype
        self._nbytes = nbytes
        self._memory = memory
        self._buffer = _core.Buffer(nbytes, device, memory, recycler)
        self._device = device if memory.name in {"device", "managed"} else HOST

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def device(self) -> str:
        """Either "host" or "cuda:N"."""
        return device_name(self._device)

    @property
    def memory(self) -> str:
        """The kind of memory, as in `empty`."""
        return self._memory.name

    def numpy(self) -> Any:
        """The values in NumPy: a view of host memory, or a copy of GPU or managed memory."""
        if self._device == HOST:
            return self._in_numpy()
        dtype = numpy_dtype(self._dtype)
        import numpy

        copy = numpy.empty(self._shape, dtype)
        self._copy_to(copy.ctypes.data)
        return copy

    def tobytes(self) -> bytes:
        """A copy of the memory, wherever it is."""
        copy = bytearray(self._nbytes)
        self._copy_to(_core.address_of(memoryview(copy)))
        return bytes(copy)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-d array has no length")
        return self._shape[0]

    def __repr__(self) -> str:
        return f"Array(shape={self._shape}, dtype={self._dtype!r}, device={self.device!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self._memory is _core.MemoryKind.device:
            raise TypeError(f"the array is on {self.device}. Call .numpy() to copy it to the host.")
        values = self._in_numpy()
        if copy is False and dtype is not None and values.dtype != dtype:
            raise ArgumentError(f"cannot give {self!r} as {dtype} without a copy")
        return values.astype(dtype or values.dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CPU, 0) if self._device == HOST else (_DLPACK_CUDA, self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("an Array is only exported in place")
        if stream != _DLPACK_NO_STREAM:
            is_default = stream in (None, _DLPACK_DEFAULT_STREAM)
            self._order_before(
                (0 if is_default else natural(stream, "stream", 2**64), self._device)
            )
        return self._exported().__dlpack__(max_version=max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        is_for_kernels = self._device != HOST or self._memory is _core.MemoryKind.mapped
        if not is_for_kernels or self._dtype not in TYPESTR:
            raise AttributeError(f"{self!r} has no __cuda_array_interface__")
        # Not every consumer heeds the interface's "stream".
        if stream := self._view().stream:
            _core.synchronize(stream)
        return {
            "shape": self._shape,
            "typestr": TYPESTR[self._dtype],
            "data": (self._buffer.address(), False),
            "strides": None,
            "stream": None,
            "version": 3,
        }

    def _in_numpy(self) -> Any:
        """A view, of memory that the host can reach."""
        dtype = numpy_dtype(self._dtype)
        import numpy

        self._order_before(_THE_HOST)
        flat = numpy.asarray(self._buffer.export((self._nbytes,), DLPACK["uint8"], HOST))
        return flat.view(dtype).reshape(self._shape)

    def _exported(self) -> Any:
        if self._dtype in DLPACK:
            return self._buffer.export(self._shape, DLPACK[self._dtype], self._device)
        if self._dtype != FLOAT4 or self._shape[-1] % 2:
            raise UnsupportedError(f"cannot export {self!r}: frameworks lack it. Use .tobytes().")
        pairs = (*self._shape[:-1], self._shape[-1] // 2)
        return self._buffer.export(pairs, FLOAT4_PAIRS, self._device)

    def _memoryview(self) -> memoryview:
        """Serves the buffer protocol."""
        if self._device != HOST or self._dtype not in TYPESTR:
            raise BufferError(f"the buffer protocol cannot express {self!r}")
        self._order_before(_THE_HOST)
        return memoryview(self._exported())

    def _view(self) -> View:
        """Its users follow the default stream. For host memory, it waits for the last use."""
        default = (0, self._device)
        is_busy = self._order_before(default) and self._device != HOST
        return self._bare_view(default if is_busy else None)

    def _bare_view(self, stream: Stream | None = None) -> View:
        """The caller orders its use of the memory behind the last one."""
        address = self._buffer.address()
        return View(self, address, self._nbytes, self._dtype, self._shape, self._device, stream)

    def _order_before(self, stream: Stream) -> bool:
        """Makes `stream` wait for the work that was given this array, if any may still run."""
        # A launch with host memory returns only when it is done.
        return self._is_launched and self._buffer.last_use().order_before(stream)

    def _note_use(self, stream: Stream) -> None:
        """Makes later users wait for the work just queued on `stream`, as they do for a kernel."""
        self._is_launched = True
        self._buffer.last_use().note(stream)

    @functools.cached_property
    def _launch_fields(self) -> Fields:
        """For an array on a GPU."""
        self._is_launched = True
        code = CODES.get(self._dtype, CODES["uint8"])
        use = self._buffer.last_use()
        return self._buffer.address(), self._nbytes, code, self._device, use, True, 0, None

    def _copy_to(self, address: int) -> None:
        _core.copy((address, self._nbytes), self._view().region, None)


def empty(
    shape: int | Iterable[int],
    dtype: Any = "float32",
    *,
    memory: str | None = None,
    device: Any = None,
) -> Array:
    """Allocates an uninitialized array.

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
