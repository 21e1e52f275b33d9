"""Views of foreign memory, by DLPack, `__cuda_array_interface__` or the buffer protocol."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from headrace import _core
from headrace._arguments import HOST
from headrace._errors import UnsupportedError
from headrace._memory.dtypes import BY_TYPESTR, DLPACK, OPAQUE
from headrace._memory.view import NOT_CONTIGUOUS, View

_BY_DLPACK = {fields: name for name, fields in DLPACK.items()}
_DLPACK_HOSTS = (1, 3)
_DLPACK_GPUS = (2, 13)
_LEGACY_STREAM = 1

_KIND_OF_FORMAT = (
    dict.fromkeys("bhilqn", "i")
    | dict.fromkeys("BHILQNc", "u")
    | dict.fromkeys("efd", "f")
    | {"?": "b", "Zf": "c", "Zd": "c"}
)


def foreign_view(value: Any) -> View | None:
    """None if the value offers no protocol."""
    if hasattr(value, "__dlpack__"):
        return _by_dlpack(value)
    if hasattr(value, "__cuda_array_interface__"):
        return _by_cuda_interface(value)
    try:
        memory = memoryview(value)
    except TypeError:
        return None
    return _by_buffer(memory)


def _flaw(shape: Sequence[int], strides: Sequence[int], item_size: int) -> str:
    expected = item_size
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected and 0 not in shape:
            return NOT_CONTIGUOUS
        expected *= size
    return ""


def _by_dlpack(value: Any) -> View:
    kind, number = value.__dlpack_device__()
    if kind not in _DLPACK_HOSTS + _DLPACK_GPUS:
        raise UnsupportedError(f"the memory is on a DLPack device of type {kind}, not host or CUDA")
    device = HOST if kind in _DLPACK_HOSTS else number
    # The producer makes this stream wait for its work. Its handle is 0 too.
    order = {} if device == HOST else {"stream": _LEGACY_STREAM}
    try:
        capsule = value.__dlpack__(max_version=(1, 0), **order)
    except TypeError:
        capsule = value.__dlpack__(**order)
    borrowed = _core.Borrowed(capsule)
    address, shape, strides, fields, is_writable = borrowed.describe()
    return View(
        borrowed,
        address,
        math.prod(shape) * fields[1] * fields[2] // 8,
        _BY_DLPACK.get(fields, OPAQUE),
        tuple(shape),
        device,
        None if device == HOST else (0, device),
        is_writable=is_writable,
        flaw=_flaw(shape, strides, 1),
    ).with_strides(strides)


def _by_cuda_interface(value: Any) -> View:
    interface = value.__cuda_array_interface__
    shape, typestr = tuple(interface["shape"]), interface["typestr"]
    address, is_read_only = interface["data"]
    item_size = int(typestr[2:].partition("[")[0]) * (4 if typestr[1] == "U" else 1)
    strides, stream = interface.get("strides"), interface.get("stream")
    device = _core.device_of(address or 0)
    return View(
        value,
        address or 0,
        math.prod(shape) * item_size,
        BY_TYPESTR.get(typestr, OPAQUE),
        shape,
        device,
        None if stream is None or device == HOST else (stream, device),
        is_writable=not is_read_only,
        flaw=_flaw(shape, strides, item_size) if strides else "",
    ).with_strides(strides or (), item_size)


def _by_buffer(memory: memoryview) -> View:
    code = memory.format.lstrip("@=" + ("<" if sys.byteorder == "little" else ""))
    if "O" in "".join(code.split(":")[::2]):  # A record's format has its names between colons.
        raise UnsupportedError("a buffer of Python objects has no bytes of its own")
    order = "|" if memory.itemsize == 1 else "<"
    return View(
        memory,  # While it lives, a bytearray cannot be resized, nor an mmap closed.
        _core.address_of(memory),
        memory.nbytes,
        BY_TYPESTR.get(f"{order}{_KIND_OF_FORMAT.get(code)}{memory.itemsize}", OPAQUE),
        memory.shape or (),
        is_writable=not memory.readonly,
        flaw="" if memory.c_contiguous else NOT_CONTIGUOUS,
    ).with_strides(memory.strides or (), memory.itemsize)
