"""Describes a user's tensor to the bindings: `View` for transfers, `Fields` for kernel launches."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from headrace import _core
from headrace._arguments import HOST, Shape, Stream
from headrace._errors import ArgumentError


class View(NamedTuple):
    owner: object
    """Keeps the memory alive."""
    address: int
    nbytes: int
    dtype: str
    shape: Shape
    device: int = HOST
    stream: Stream | None = None
    """The stream whose earlier work may still use the memory."""
    is_writable: bool = True
    flaw: str = ""
    """Why the memory is not simply the values in C order, if it is not."""
    numpy_type: str = ""
    """For an opaque type: NumPy's description of it, as a literal."""
    strides: Shape = ()
    """In elements, if they are the memory's only flaw. A load can fill such a view."""

    @property
    def region(self) -> tuple[int, int]:
        return self.address, self.nbytes

    def require_dense(self, what: str) -> "View":
        if self.flaw:
            raise ArgumentError(f"cannot use {what}: it is {self.flaw}. Use a contiguous copy.")
        return self

    def require_fillable(self, what: str, may_be_strided: bool = False) -> "View":
        if not self.is_writable:
            raise ArgumentError(f"cannot fill {what}: it is read-only. Give writable memory.")
        return self if may_be_strided and self.strides else self.require_dense(what)

    def with_strides(self, strides: Sequence[int], item_size: int = 1) -> "View":
        """Adds them if the memory is not contiguous, and they count whole elements."""
        if self.flaw != NOT_CONTIGUOUS or not item_size or any(it % item_size for it in strides):
            return self
        return self._replace(strides=tuple(stride // item_size for stride in strides))


NOT_CONTIGUOUS = "non-contiguous (not contiguous in C order)"


class Role(enum.IntEnum):
    AS_IS = 0
    IN = 1
    OUT = 2
    IN_OUT = 3


Order: TypeAlias = int | _core.LastUse | None
"""How the kernel is ordered with the memory's other users: the handle of its framework's current
stream, its `LastUse`, True if the launch must wait for the kernel's end, or None for no order."""

Fields: TypeAlias = tuple[int, int, int, int, Order, bool, int, object]
"""The address, bytes, type's code, device, order, whether it is writable, role, and owner."""
