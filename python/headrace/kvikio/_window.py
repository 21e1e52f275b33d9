"""The part of a buffer that kvikIO's `size` and `dev_offset` select."""

from typing import Any

import headrace as hr
from headrace import _core
from headrace._arguments import HOST
from headrace._memory import buffers
from headrace._memory.view import View
from headrace.kvikio._errors import unsigned


class Window:
    """A range of someone's memory, as a buffer that `hr.File` takes. It keeps the memory alive."""

    def __init__(self, view: View, start: int, size: int) -> None:
        self._view = view
        self.device = view.device
        self.size = size
        if view.stream and view.device == HOST:  # The interface has no stream for pinned memory.
            _core.synchronize(view.stream)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (view.address + start, not view.is_writable),
            "stream": view.stream[0] if view.stream else None,
            "version": 3,
        }


def window_of(buffer: Any, size: int | None, start: int, *, to_fill: bool) -> Window:
    """Without a size, it reaches to the buffer's end. Fortran order is taken as it lies."""
    if getattr(getattr(buffer, "flags", None), "f_contiguous", False):
        buffer = buffer.T
    view = buffers.destination(buffer) if to_fill else buffers.source(buffer)
    start = unsigned(start, "dev_offset")
    size = max(view.nbytes - start, 0) if size is None else unsigned(size, "size")
    if start + size > view.nbytes:
        raise hr.OutOfRangeError(
            f"the range ends at {start + size}, but the buffer has only {view.nbytes} bytes"
        )
    return Window(view, start, size)
