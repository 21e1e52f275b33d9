"""Reads a kernel's arguments for the bindings, which look a reader up by the value's type."""

import sys
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from headrace import _core
from headrace._arguments import HOST
from headrace._errors import ArgumentError, Error
from headrace._memory import buffers
from headrace._memory.array import Array
from headrace._memory.dtypes import CODES, OPAQUE
from headrace._memory.frameworks import framework_of, quick_reader
from headrace._memory.view import Fields, Order, Role, View

_WHAT = "the value"

Reader: TypeAlias = tuple[int, bool] | Callable[[Any], Fields | list[Any]] | _core.QuickReader
"""How to read one type of argument: a number's type code and whether it is an integer, a function
that returns an array's fields or a vector's numbers, or a reader written in C++."""


class _HostArray:
    _role: ClassVar[Role]

    def __init__(self, array: Any) -> None:
        self.array = array

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.array!r})"


class In(_HostArray):
    """An array that a kernel reads. One on the host is copied to the GPU for the launch."""

    _role = Role.IN


class Out(_HostArray):
    """An array that a kernel writes. One on the host is complete when the launch returns.

    On the host, elements that the kernel does not write become zero. `Out` is refused for a `const`
    parameter.
    """

    _role = Role.OUT


class InOut(_HostArray):
    """An array that a kernel changes. One on the host is copied both ways."""

    _role = Role.IN_OUT


def _order_of(value: object, view: View) -> Order:
    framework = framework_of(value)
    if view.stream and view.device != HOST and framework and framework.has_streams:
        return view.stream[0]
    if view.stream:
        _core.synchronize(view.stream)
    # The launch must wait: the host may read mapped memory, and a foreign owner may free its own.
    return True if view.device != HOST or _core.device_of(view.address) != HOST else None


def _read_array(value: Any, role: Role = Role.AS_IS) -> Fields:
    if isinstance(value, Array) and value._device != HOST:
        return (*value._launch_fields[:6], role, value)
    if role in {Role.OUT, Role.IN_OUT}:
        view = buffers.destination(value, _WHAT)
    else:
        view = buffers.view_of(value, _WHAT)
        is_copied = role is Role.IN and view.device == HOST
        if is_copied and (view.flaw or view.numpy_type or hasattr(value, "recordmask")):
            view = buffers.values(value, _WHAT)
        view.require_dense(_WHAT)
    if view.numpy_type and not view.numpy_type.startswith("["):  # Only records are allowed.
        raise ArgumentError(f"a kernel has no type {view.numpy_type}")
    code = CODES.get(view.dtype, CODES["uint8"])  # Packed types go as their bytes.
    order = _order_of(value, view)
    return view.address, view.nbytes, code, view.device, order, view.is_writable, role, view.owner


def _read_native(array: Array) -> Fields:
    return _read_array(array) if array._device == HOST else array._launch_fields


def place_error(error: BaseException, signature: str, position: int) -> None:
    """Adds to a reader's error which argument of which kernel it is about."""
    if isinstance(error, Error):
        error.args = (f"cannot launch {signature}: parameter {position}: {error}",)


def _reader_for(kind: type) -> Reader:
    numpy: Any = sys.modules.get("numpy")
    if numpy and issubclass(kind, numpy.generic):
        name = kind.__name__.removesuffix("_")
        name = numpy.dtype(kind).name if issubclass(kind, numpy.number) else name
        if name in CODES and "complex" not in name:
            return CODES[name], "float" not in name
    if issubclass(kind, int | float):
        return CODES["bool" if kind is bool else OPAQUE], issubclass(kind, int)
    if issubclass(kind, complex) or (numpy and issubclass(kind, numpy.complexfloating)):
        return lambda number: [number.real, number.imag]
    if issubclass(kind, tuple | list):
        return list
    if issubclass(kind, _HostArray):
        return lambda wrapped: _read_array(wrapped.array, wrapped._role)
    if issubclass(kind, Array):
        return _read_native
    return quick_reader(kind, _read_array) or _read_array


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        return self.setdefault(kind, _reader_for(kind))


READERS = _Readers()
