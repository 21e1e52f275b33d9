"""What Headrace needs to know of someone's tensor."""

from typing import NamedTuple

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
    """The one whose earlier work may still use the memory."""
    is_writable: bool = True
    flaw: str = ""
    """Why the memory is not simply the values in C order, if it is not."""
    numpy_type: str = ""
    """For an opaque type: NumPy's description of it, as a literal."""

    @property
    def region(self) -> tuple[int, int]:
        return self.address, self.nbytes

    def require_dense(self, what: str) -> "View":
        if self.flaw:
            raise ArgumentError(f"cannot use {what}: it is {self.flaw}. Use a contiguous copy.")
        return self

    def require_fillable(self, what: str) -> "View":
        if not self.is_writable:
            raise ArgumentError(f"cannot fill {what}: it is read-only. Give writable memory.")
        return self.require_dense(what)


NOT_CONTIGUOUS = "non-contiguous (not contiguous in C order)"
