"""Views of whatever users pass as memory, checked for their purpose."""

import array
from typing import Any

from headrace import _core
from headrace._arguments import HOST, stream_from, wrong_type
from headrace._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from headrace._memory.array import Array, empty
from headrace._memory.dtypes import OPAQUE
from headrace._memory.frameworks import framework_of
from headrace._memory.frameworks.base import Framework
from headrace._memory.protocols import foreign_view
from headrace._memory.view import View

_NARROW = {"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I"}


def view_of(value: object, what: str) -> View:
    if isinstance(value, View):
        return value
    framework = framework_of(value)
    try:
        view = framework.view(value) if framework else foreign_view(value)
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot use {what}: {error}") from None
    if view is None:
        raise wrong_type(what, "a tensor, an array or a buffer", value)
    return view


def source(value: object, what: str = "the buffer") -> View:
    """Contiguous memory whose bytes are about to be read."""
    return view_of(value, what).require_dense(what)


def destination(value: object, what: str = "the buffer", *, may_be_strided: bool = False) -> View:
    """Memory that is about to be filled."""
    view = view_of(value, what).require_fillable(what, may_be_strided)
    if framework := framework_of(value):
        framework.mark_changed(value)
    return view


def values(value: object, what: str, stream: object = None) -> View:
    """The values that the user sees, with their type.

    They are copied only if they must be, and then after the earlier work on the user's `stream`.
    """
    if framework := framework_of(value):
        try:
            value = _dense(framework, value, stream)
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot use {what}: {error}") from None
    view = source(value, what)
    if view.dtype == OPAQUE and not view.numpy_type:
        raise UnsupportedError(f"cannot use {what}: Headrace does not know its element type")
    return view


def _dense(framework: Framework, value: object, stream: object) -> object:
    view = framework.view(value) if stream is not None and framework.has_streams else None
    if view is None or view.stream is None or not view.flaw:
        return framework.dense(value)
    # The framework copies on its current stream, which nothing else orders with the user's.
    _core.synchronize(stream_from(stream, view.device))
    copy = framework.dense(value)
    _core.synchronize(view.stream)
    return copy


def to_device(array: Any, device: Any = "cuda:0") -> Array:
    """Copies any framework's array to a new `Array`, and waits for the copy."""
    view = values(array, "the array")
    if view.dtype == OPAQUE:
        raise UnsupportedError(f"hr.Array has no type {view.numpy_type}")
    copy = empty(view.shape, view.dtype, device=device)
    _core.copy(copy._view().region, view.region, view.stream)
    return copy


def host_integers(numbers: Any, name: str) -> View:
    """The numbers as uint64 on the host. A negative one turns huge, which the engine refuses."""
    if framework_of(numbers) is None:
        try:
            return source(array.array("q", iter(numbers)))
        except TypeError:
            raise wrong_type(name, "a sequence of integers", numbers) from None
        except OverflowError:
            raise ArgumentError(f"one of the {name} is too large") from None
    view = values(numbers, name)
    is_wide = view.dtype in {"int64", "uint64"} or not view.nbytes
    if not is_wide and view.dtype not in _NARROW:
        raise ArgumentTypeError(f"{name} must be integers, not {view.dtype}")
    if is_wide and view.device == HOST and view.stream is None:
        return view
    copy = bytearray(view.nbytes)
    _core.copy(source(copy).region, view.region, view.stream)
    words = copy if is_wide else array.array("q", array.array(_NARROW[view.dtype], copy))
    return source(words)
