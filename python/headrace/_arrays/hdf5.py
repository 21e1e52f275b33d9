"""Asks h5py where an HDF5 dataset's bytes are, and how they are encoded."""

import array
import io
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from headrace import _core
from headrace._arrays.foreign import MetadataFile, listed
from headrace._core import Codec, CodecKind
from headrace._errors import Error, FormatError, NoTensorError
from headrace._io.engine import Engine
from headrace._memory import buffers
from headrace._memory.dtypes import import_optional

NAME = "HDF5"

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MOST_SOFT_LINKS = 16  # As in HDF5 itself.
_NETCDF_PREFIX = "_nc4_non_coord_"  # For a variable that only shares the name of a dimension.
_FILTERS = {
    1: CodecKind.deflate,
    2: CodecKind.shuffle,
    3: CodecKind.fletcher32,
    32001: CodecKind.blosc,
    32015: CodecKind.zstd,
}


def recognises(path: bytes, engine: Engine | None) -> bool:
    """The signature is at the start, or after a user block whose size is a power of two."""
    try:
        metadata = MetadataFile(path, engine)
    except Error:
        return False
    offsets = [0, *(1 << power for power in range(9, metadata.file.size.bit_length()))]
    return any(metadata.read(offset, len(_SIGNATURE)) == _SIGNATURE for offset in offsets)


def describe(path: bytes, name: str | None, count: int, engine: Engine | None) -> _core.RowFile:
    h5py = import_optional("h5py", "HDF5")
    metadata = MetadataFile(path, engine)
    # h5py reads through the same open file as the core will, so both see one version of it.
    stream = io.BufferedReader(_Stream(metadata), 64 << 10 if metadata.file._is_url else 4 << 10)
    try:
        with h5py.File(stream, "r") as root:
            dataset = _find(h5py, root, name, metadata)
            return _describe_dataset(h5py, dataset, stream, metadata, count)
    except Error:
        raise
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise metadata.error(f"h5py cannot read it: {error}", FormatError) from error


class _Stream(io.RawIOBase):
    def __init__(self, metadata: MetadataFile) -> None:
        self._file = metadata.file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = self._file.size if whence == io.SEEK_END else whence * self._position
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = self._file.read(buffer, self._position).bytes
        self._position += count
        return count


def _find(h5py: Any, root: Any, name: str | None, metadata: MetadataFile) -> Any:
    def is_array(item: Any) -> bool:
        return isinstance(item, h5py.Dataset) and not _is_bare_dimension(item)

    def names() -> list[str]:
        found: list[str] = []
        root.visititems(lambda key, item: found.append(key) if is_array(item) else None)
        return [key.replace(_NETCDF_PREFIX, "") for key in found]

    name = metadata.only_name(names()) if name is None else name
    group, slash, last = name.rpartition("/")
    dataset = _follow(h5py, root, group + slash + _NETCDF_PREFIX + last, metadata)
    if dataset is None:
        dataset = _follow(h5py, root, name, metadata)
    if not is_array(dataset):
        raise metadata.error(
            f"it has no dataset {name!r}. Its names{listed(names())}.", NoTensorError
        )
    return dataset


def _is_bare_dimension(dataset: Any) -> bool:
    """For a dimension that has no variable, NetCDF makes a dataset that holds no values."""
    label = dataset.attrs.get("NAME") if dataset.is_scale else None
    return isinstance(label, bytes) and label.startswith(b"This is a netCDF dimension but not")


def _follow(h5py: Any, root: Any, name: str, metadata: MetadataFile) -> Any:
    """Goes link by link, since h5py would look for another file's objects in this one's stream."""
    item, parts, soft_links = root, name.split("/"), 0
    while parts:
        part = parts.pop(0)
        if part in ("", "."):
            continue
        link = item.get(part, getlink=True) if isinstance(item, h5py.Group) else None
        if link is None or soft_links > _MOST_SOFT_LINKS:
            return None
        if isinstance(link, h5py.ExternalLink):
            raise metadata.error(f"{name!r} leads into another file. Open {link.filename!r}.")
        if isinstance(link, h5py.SoftLink):
            item = root if link.path.startswith("/") else item
            parts, soft_links = link.path.split("/") + parts, soft_links + 1
        else:
            item = item[part]
    return item


def _describe_dataset(
    h5py: Any, dataset: Any, stream: io.BufferedIOBase, metadata: MetadataFile, count: int
) -> _core.RowFile:
    elements = metadata.elements(dataset.shape, dataset.dtype)
    if dataset.is_virtual or dataset.external:
        raise metadata.error(
            f"{dataset.name!r} is virtual or external, with its data in other files"
        )
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True):
        raise metadata.error(
            f"{dataset.name!r} has a type that only HDF5 can convert to {dataset.dtype}"
        )
    name, is_big_endian = dataset.name.lstrip("/"), elements.dtype != dataset.dtype
    properties = dataset.id.get_create_plist()
    is_contiguous = properties.get_layout() == h5py.h5d.CONTIGUOUS
    if is_contiguous and dataset.id.get_storage_size():
        offset = dataset.id.get_offset()
        return metadata.describe(
            name, elements.spec, count, offset=offset, is_big_endian=is_big_endian
        )

    numpy = import_optional("numpy", "HDF5")
    fill = numpy.asarray(dataset.fillvalue).astype(elements.dtype).tobytes()
    if dataset.chunks:
        codecs = [elements.swap()] if is_big_endian else []
        blocks = _chunks(dataset, codecs, fill, stream, metadata)
    elif is_contiguous or not dataset.size:  # Nothing has been written.
        shape = [1] * (dataset.ndim - 1) + [min(max(dataset.shape[-1], 1), 1 << 16)]
        blocks = _core.BlockLayout.of(shape, [], [], fill)
    else:  # It is compact: at most 64 KiB, within the metadata.
        blocks = _core.BlockLayout.of(dataset.shape, [], [], fill)
        blocks.set_inline(dataset[...].astype(elements.dtype).tobytes())
    return metadata.describe(name, elements.spec, count, blocks)


def _chunks(
    dataset: Any,
    codecs: list[Codec],
    fill: bytes,
    stream: io.BufferedIOBase,
    metadata: MetadataFile,
) -> _core.BlockLayout:
    """`codecs` are those that come before HDF5's filters."""
    first_filter, properties = len(codecs), dataset.id.get_create_plist()
    for number, _, values, label in map(properties.get_filter, range(properties.get_nfilters())):
        if number not in _FILTERS:
            raise metadata.error(
                f"{dataset.name!r} has the filter {label.decode(errors='replace')!r} ({number}), "
                "which is not supported. Store it with gzip, zstd or Blosc."
            )
        kind = _FILTERS[number]
        codecs.append(Codec(kind, values[0]) if kind == CodecKind.shuffle else Codec(kind))

    axes = [
        (size, -(-length // size))
        for size, length in zip(dataset.chunks, dataset.shape, strict=True)
    ]
    table, true_start = array.array("Q"), _correction(dataset, stream, metadata)

    def add(chunk: Any) -> None:
        block = 0
        for start, (size, blocks) in zip(true_start(chunk.chunk_offset), axes, strict=True):
            if start // size >= blocks:
                return
            block = block * blocks + start // size
        table.extend((block, chunk.byte_offset, chunk.size, chunk.filter_mask << first_filter))

    dataset.id.chunk_iter(add)
    layout = _core.BlockLayout.of(dataset.chunks, [], codecs, fill)
    layout.set_table(buffers.source(table).region)
    return layout


def _correction(
    dataset: Any, stream: io.BufferedIOBase, metadata: MetadataFile
) -> Callable[[Sequence[int]], Sequence[int]]:
    """What turns the start that HDF5 lists for a chunk into the true one.

    Its list can be wrong in two ways, though it finds a single chunk rightly. So where either may
    apply, the last chunk is read, and the stream shows from where.
    """
    grows_later = dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None
    if not grows_later and not dataset.file.userblock_size:
        return tuple
    last: deque[Any] = deque(maxlen=1)
    dataset.id.chunk_iter(last.append)
    if not last:
        return tuple
    chunk = last[0]

    def is_true(start: Sequence[int]) -> bool:
        try:
            dataset.id.read_direct_chunk(start)
        except (OSError, RuntimeError):  # There is no such chunk.
            return False
        return bool(stream.tell() == chunk.byte_offset + chunk.size)

    if is_true(chunk.chunk_offset):
        return tuple
    if grows_later and is_true((reordered := _reordering(dataset))(chunk.chunk_offset)):
        return reordered
    # Some versions leave the user block out of a chunk's offset.
    raise metadata.error(f"this h5py cannot list the chunks of {dataset.name!r}. Upgrade h5py.")


def _reordering(dataset: Any) -> Callable[[Sequence[int]], Sequence[int]]:
    """From HDF5 1.10, the index of a dataset with one unlimited axis has that axis first.

    The list counts through it as if the axes were in their usual order. So the count on the
    unlimited axis also holds the places on those before it, for which the list has 0.
    """
    sizes, unlimited = dataset.chunks, dataset.maxshape.index(None)
    counts = [-(-dataset.maxshape[axis] // sizes[axis]) for axis in range(unlimited)]

    def true_start(listed_start: Sequence[int]) -> Sequence[int]:
        start, rest = list(listed_start), listed_start[unlimited] // sizes[unlimited]
        for axis in reversed(range(unlimited)):
            rest, place = divmod(rest, counts[axis])
            start[axis] = place * sizes[axis]
        start[unlimited] = rest * sizes[unlimited]
        return tuple(start)

    return true_start
