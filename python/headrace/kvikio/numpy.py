"""NumPy's `fromfile` and `tofile`, for arrays on the host or a GPU."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

import headrace as hr
from headrace._arguments import natural
from headrace._memory import buffers
from headrace.kvikio._errors import TextFileError, unsigned
from headrace.kvikio.cufile import CuFile


class LikeWrapper:
    """As the `like=` of `numpy.fromfile`, hands the call and its array to `fromfile`."""

    def __init__(self, like: Any) -> None:
        self._like = like

    def __array_function__(
        self, func: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if func is np.fromfile:
            return fromfile(*args, **kwargs, like=self._like)
        return func(*args, **kwargs)


def fromfile(
    file: Any,
    dtype: Any = float,
    count: int = -1,
    sep: str = "",
    offset: int = 0,
    *,
    like: Any = None,
) -> Any:
    """Reads up to `count` items, or with -1 all, into a new array of the same kind as `like`.

    An open file stands for its name: `offset` counts from the start, wherever its position is.
    """
    if sep:
        raise TextFileError(f"cannot read text with sep={sep!r}. Use numpy.fromfile.")
    item_size = np.dtype(dtype).itemsize
    if not item_size:
        raise hr.ArgumentError(f"cannot read items of {dtype!r}, which have no size")
    with CuFile(_path_of(file)) as source:
        size = os.fstat(source.fileno()).st_size
        if unsigned(offset, "offset") > size:
            raise hr.OutOfRangeError(f"offset is {offset}, but the file has only {size} bytes")
        available = (size - offset) // item_size
        length = available if count == -1 else min(natural(count, "count"), available)
        array = np.empty_like(like, dtype=dtype, shape=(length,))
        if source.read(array, file_offset=offset) != array.nbytes:
            raise hr.FileChangedError(f"cannot read {_path_of(file)!r}: it has shrunk")
    return array


def tofile(ary: Any, file: Any) -> None:
    """Makes the array's values, in C order, the file's whole content."""
    dense = np.ascontiguousarray(ary, like=ary if hasattr(ary, "__array_function__") else None)
    buffers.source(dense, "the array")  # A refusal must come before the file is emptied.
    with CuFile(_path_of(file), "w") as destination:
        destination.write(dense)


def _path_of(file: Any) -> Any:
    return file.name if hasattr(file, "fileno") and hasattr(file, "name") else file
