"""Lists of offsets and lengths."""

import array
from typing import Any

from headrace import _core
from headrace._arguments import HOST, wrong_type
from headrace._errors import ArgumentError, ArgumentTypeError
from headrace._memory import buffers
from headrace._memory.frameworks import framework_of
from headrace._memory.view import View

_NARROW = {"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I"}


def host_integers(numbers: Any, name: str) -> View:
    """As 64-bit words on the host. A negative one reads as huge, which the engine refuses."""
    if framework_of(numbers) is None:
        try:
            return buffers.source(array.array("q", iter(numbers)))
        except TypeError:
            raise wrong_type(name, "a sequence of integers", numbers) from None
        except OverflowError:
            raise ArgumentError(f"one of the {name} is too large") from None
    view = buffers.values(numbers, name)
    is_wide = view.dtype in {"int64", "uint64"} or not view.nbytes
    if not is_wide and view.dtype not in _NARROW:
        raise ArgumentTypeError(f"{name} must be integers, not {view.dtype}")
    if is_wide and view.device == HOST and view.stream is None:
        return view
    copy = bytearray(view.nbytes)
    _core.copy(buffers.source(copy).region, view.region, view.stream)
    words = copy if is_wide else array.array("q", array.array(_NARROW[view.dtype], copy))
    return buffers.source(words)
