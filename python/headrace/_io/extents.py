"""One transfer over many files and buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace import _core
from headrace._arguments import natural, wrong_type
from headrace._errors import OutOfRangeError
from headrace._io.engine import Engine, core_engine
from headrace._io.file import File
from headrace._io.options import ReadOptions, WriteOptions, options_for
from headrace._io.transfer import Transfer
from headrace._memory import buffers
from headrace._memory.view import View

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Extent:
    """`count` rows of `length` bytes.

    Row i lies at `offset + i * file_stride` in the file, and at `buffer_offset + i * buffer_stride`
    in the buffer. A stride of 0 means that the rows follow one another.
    """

    file: File
    offset: int
    length: int
    buffer: Any
    buffer_offset: int = 0
    count: int = 1
    file_stride: int = 0
    buffer_stride: int = 0


def read_extents(
    extents: Iterable[Extent], *, engine: Engine | None = None, **options: Unpack[ReadOptions]
) -> Transfer:
    """Starts reading the extents as one transfer. All buffers are on one GPU, or on the host."""
    return _start(core_engine(engine).read, buffers.destination, File._open, extents, options)


def write_extents(
    extents: Iterable[Extent], *, engine: Engine | None = None, **options: Unpack[WriteOptions]
) -> Transfer:
    """Starts writing the extents as one transfer, like `read_extents`."""
    return _start(core_engine(engine).write, buffers.source, File._open_to_write, extents, options)


def _start(
    start: Callable[..., _core.Transfer],
    view_of: Callable[[Any], View],
    core_of: Callable[[File], _core.File],
    extents: Iterable[Extent],
    options: Mapping[str, Any],
) -> Transfer:
    listed = list(extents)  # Keeps the buffers, and so their identities.
    for extent in listed:
        if not isinstance(extent, Extent):
            raise wrong_type("an extent", "an Extent", extent)
        if not isinstance(extent.file, File):
            raise wrong_type("an extent's file", "a File", extent.file)
    by_identity = {id(extent.buffer): extent.buffer for extent in listed}
    views = {identity: view_of(buffer) for identity, buffer in by_identity.items()}
    fields = [
        (core_of(extent.file), *_fields(extent, views[id(extent.buffer)])) for extent in listed
    ]
    return Transfer(start(fields, options_for(list(views.values()), options), views))


def _fields(extent: Extent, view: View) -> tuple[int, int, int, int, int, int]:
    names = ("offset", "length", "buffer_offset", "count", "file_stride", "buffer_stride")
    offset, length, start, count, file_stride, stride = (
        natural(getattr(extent, name), name) for name in names
    )
    end = start + (count - 1) * (stride or length) + length
    if length and count and end > view.nbytes:
        raise OutOfRangeError(
            f"an extent ends at {end}, but its buffer is too small, with {view.nbytes} bytes"
        )
    return offset, length, view.address + start, count, file_stride, stride
