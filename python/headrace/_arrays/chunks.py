"""Iterates over an array that need not fit in memory."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from headrace import _arguments, _core
from headrace._arguments import Path, Stream, listed_devices, listed_paths, natural, text
from headrace._arrays.read_ahead import Read, read_ahead
from headrace._arrays.stored_array import StoredArray
from headrace._core import TensorSpec
from headrace._errors import ArgumentError
from headrace._io.engine import Engine, core_engine
from headrace._io.hub import fetch_model
from headrace._io.transfer import Transfer
from headrace._memory.dtypes import dtype_name, is_big_endian
from headrace._models.loader import Loader, LoadOptions


def chunks(
    path: Path | Iterable[Path] | StoredArray,
    *,
    size: int | str = "256MiB",
    rows: int | None = None,
    device: Any = None,
    framework: str | None = None,
    name: str | None = None,
    dtype: Any = None,
    casting: str = "checked",
    start: int = 0,
    stop: int | None = None,
    overlap: int = 0,
    with_rows: bool = False,
    raw: bool | None = None,
    row_shape: int | Iterable[int] = (),
    offset: int | str = 0,
    read_ahead: int | str | None = None,
    verify: bool = True,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Generator[Any, None, None]:
    """Yields an array in chunks of whole rows, and reads ahead while they are used.

    A row is one index of the first axis. Each chunk is complete, is in C order and owns its memory.
    It may be kept, or dropped as soon as the work on it is queued on the stream.
    If it is also used on another stream, keep it until that work is done. Changing the current
    stream costs a copy on the GPU for each chunk that was already read ahead.

    The call checks all headers, before any data moves. Chunks cross the borders between files, but
    take new rows from at most 32, so tiny files give smaller chunks. With more files than that,
    each is opened when it is reached, and it is an error if it has been replaced meanwhile. 0-d
    tensors, packed rows that split a byte, and raw files with bytes after the last whole row are
    refused. By default, an array larger than the available memory is read past the page cache,
    unless it is in Fortran order.

    Args:
        path: A `.npy` file, a model, or raw bytes. Several are joined along the first axis.
            It may also be an array from `open_array`, whose engine is then the default.
        size: The most bytes in a chunk. Rows are never split, so a chunk is larger if it must be
            to hold one new row. Overlapping rows count towards it.
        rows: In place of `size`: each chunk but the last has just this many rows, the overlap
            included, however many files that takes.
        device: As in `load`, like `framework`, `casting`, `route`, `cache` and `engine`. The
            chunks go to a list of devices in turn, and `read_ahead` then holds for each.
        name: The tensor to read, if the files hold several.
        dtype: Casts on the way. For raw bytes it is the type that they have, by default uint8,
            and ">f4" and the like say that they are big-endian. For a void array of NumPy's it is
            also the type that it has, such as bfloat16.
        start: The first row, counted through all the files.
        stop: The row to stop before. It may lie past the end.
        overlap: Each chunk begins with this many of the last rows of the one before.
        with_rows: Yields `(rows, chunk)`, where `rows` is the `slice` that the chunk holds.
        raw: Takes the files as raw bytes. By default they are, unless there is a `name`, a path
            is a folder or has a model's suffix, or the content is of a known format. A format that
            Headrace cannot read, such as HDF5, is then refused. With True, a header counts as data.
        row_shape: For raw bytes: the shape of a row.
        offset: For raw bytes: where in each file the first row starts.
        read_ahead: The most bytes to read ahead. It is rounded down to whole chunks, from one to
            eight. The default is two chunks.
        verify: Checks the stored checksum of each tensor whose rows are all read. A damaged one
            raises `ChecksumError` in place of its last chunk, or sooner.
        stream: Where the chunks are used. By default the framework's current stream. For a list
            of devices it is a list as long.
    """
    stored: object
    if isinstance(path, StoredArray):
        stored, engine = path._core, engine or path._engine
    else:
        stored = [fetch_model(each) for each in listed_paths(path)]
    axes = row_shape if isinstance(row_shape, Iterable) else (row_shape,)
    stored_rows = _core.StoredRows(
        stored,
        core_engine(engine),
        size=_arguments.size(size, "size"),
        rows=None if rows is None else natural(rows, "rows"),
        name=None if name is None else text(name, "name"),
        dtype=None if dtype is None else dtype_name(dtype),
        start=natural(start, "start"),
        stop=None if stop is None else natural(stop, "stop"),
        overlap=natural(overlap, "overlap"),
        raw=None if raw is None else bool(raw),
        row_shape=[natural(axis, "a size in row_shape") for axis in axes],
        offset=_arguments.size(offset, "offset"),
        is_big_endian=is_big_endian(dtype),
        read_ahead=None if read_ahead is None else _arguments.size(read_ahead, "read_ahead"),
    )
    places = _targets(device, stream)
    options = LoadOptions(
        framework=framework, casting=casting, verify=verify, route=route, cache=cache
    )
    loaders = [Loader(options._replace(device=on, stream=after)) for on, after in places]
    loaders[0].require_type(stored_rows.spec((0, 0)))
    return _iterate(stored_rows, loaders, with_rows)


def _targets(device: Any, stream: Any) -> list[tuple[Any, Any]]:
    devices = listed_devices(device)
    if stream is None:
        return [(each, None) for each in devices]
    streams = stream if isinstance(stream, list | tuple) else [stream]
    if len(streams) != len(devices):
        raise ArgumentError(f"stream= must have one stream for each of the {len(devices)} devices")
    return list(zip(devices, streams, strict=True))


class _Chunk(NamedTuple):
    rows: slice
    spec: TensorSpec
    tensor: Any
    loader: Loader
    recycler: _core.Recycler
    stream: Stream | None
    """The stream that its memory was allocated for."""

    def for_user(self, with_rows: bool) -> Any:
        tensor = self.tensor
        # Once dropped, it would go back to the stream that was current when its read began, with
        # no regard for the kernels on this one.
        if self.stream != self.loader.stream:
            tensor = self.loader.copy_of(tensor, self.spec, self.recycler)
        return (self.rows, tensor) if with_rows else tensor


def _iterate(
    rows: _core.StoredRows, loaders: list[Loader], with_rows: bool
) -> Generator[Any, None, None]:
    # Each device has its own, since memory that one stream may still use must not pass to another.
    recyclers = [_core.Recycler() for _ in loaders]

    # The memory may be that of a dropped chunk which kernels still read. They were queued before
    # this call, so the transfer starts after them.
    def start(
        bounds: tuple[int, int], loader: Loader, recycler: _core.Recycler
    ) -> tuple[list[_Chunk], Transfer]:
        spec = rows.spec(bounds)
        tensor, address = loader.new_tensor(spec, recycler)
        transfer = Transfer(rows.read(bounds, address, loader.options(), tensor))
        return [_Chunk(slice(*bounds), spec, tensor, loader, recycler, loader.stream)], transfer

    def reads() -> Iterator[Read[_Chunk]]:
        targets, bounds = itertools.cycle(zip(loaders, recyclers, strict=True)), None
        while bounds := rows.after(bounds):
            yield [1], functools.partial(start, bounds, *next(targets))

    try:
        with contextlib.closing(read_ahead(reads(), rows.ahead() * len(loaders))) as ready:
            # Unlike a loop, `map` keeps no reference, so the caller can free a chunk at once.
            yield from map(_Chunk.for_user, ready, itertools.repeat(with_rows))
    finally:
        for recycler in recyclers:
            recycler.close()
