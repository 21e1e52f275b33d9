"""What Zarr and HDF5 have in common: a library reads their metadata, and the core their data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import Shape
from headrace._core import Codec, CodecKind, TensorSpec
from headrace._errors import ArgumentError, Error, FormatError, UnsupportedError
from headrace._io.engine import Engine
from headrace._io.file import File
from headrace._memory.dtypes import OPAQUE, import_optional, name_of

_MOST_AXES = 64
_MOST_NAMES = 8


class MetadataFile:
    """The open file that describes an array. Its version is noted before anything is read."""

    def __init__(self, path: bytes, engine: Engine | None) -> None:
        self.file = File(path, engine=engine)
        self._path = path
        self._version = self.file._open().fingerprint()[2]

    def read(self, offset: int, size: int) -> bytes:
        content = bytearray(size)
        return bytes(content[: self.file.read(content, offset).bytes])

    def error(self, cause: str, kind: type[Error] = UnsupportedError) -> Error:
        error = kind(f"cannot open {self.file.path!r}: {cause}")
        error.path = self.file.path
        return error

    def only_name(self, names: Sequence[str]) -> str:
        if len(names) == 1:
            return names[0]
        raise self.error(
            f"it holds {len(names)} arrays. Give a `name`{listed(names)}.", ArgumentError
        )

    def elements(self, shape: Shape, dtype: Any) -> "Elements":
        if not shape:
            raise self.error("the array has no axis, and so no rows", ArgumentError)
        if len(shape) > _MOST_AXES:
            raise self.error(f"the array has more axes than the limit of {_MOST_AXES}", FormatError)
        if dtype.hasobject or not dtype.itemsize or dtype.subdtype:
            raise self.error(f"its elements, of type {dtype}, are not values of a fixed size")
        if math.prod(filter(None, shape)) * dtype.itemsize >= 2**60:
            raise self.error(f"the shape {shape} is too large", FormatError)
        dtype = import_optional("numpy", "this array").lib.format.drop_metadata(dtype)
        native = dtype.newbyteorder("<") if dtype.kind in "iufc" else dtype
        if name_of(native)[0] == OPAQUE:
            native = dtype
        name, numpy_type = name_of(native)
        return Elements(
            TensorSpec(name, shape, math.prod(shape) * dtype.itemsize, numpy_type), native
        )

    def describe(
        self,
        name: str,
        spec: TensorSpec,
        count: int,
        blocks: _core.BlockLayout | None = None,
        *,
        offset: int = 0,
        is_big_endian: bool = False,
    ) -> _core.RowFile:
        """As one of `count` files. The array lies in `blocks`, or else at `offset`."""
        return _core.RowFile.describe(
            self.file._open(),
            self._path,
            self._version,
            count,
            name,
            spec,
            offset,
            is_big_endian,
            blocks,
        )


class Elements(NamedTuple):
    spec: TensorSpec
    dtype: Any
    """NumPy's, as they arrive: numbers are little-endian, and other types are as stored."""

    def swap(self) -> Codec:
        """The codec of big-endian numbers."""
        return Codec(CodecKind.swap, self.dtype.itemsize // (2 if self.dtype.kind == "c" else 1))


def listed(names: Sequence[str]) -> str:
    """For the end of a hint."""
    more = ", ..." if len(names) > _MOST_NAMES else ""
    return f": {', '.join(map(repr, sorted(names)[:_MOST_NAMES]))}{more}" if names else ""
