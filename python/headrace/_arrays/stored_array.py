"""Arrays that stay in storage, and are read by index."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from headrace import _arguments, _core
from headrace._arguments import Path, Shape, listed_paths, natural, text
from headrace._core import TensorSpec
from headrace._errors import (
    ArgumentError,
    ArgumentTypeError,
    FileChangedError,
    FormatError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
)
from headrace._io import file_pickling
from headrace._io.engine import Engine, core_engine
from headrace._io.hub import fetch_model
from headrace._io.transfer import Transfer
from headrace._memory.array import Array
from headrace._memory.dtypes import dtype_name, import_optional, is_big_endian
from headrace._memory.frameworks import framework_of
from headrace._models.loader import Loader, LoadOptions


class _Options(NamedTuple):
    """`open_array` explains them."""

    name: str | None = None
    dtype: str | None = None
    raw: bool | None = None
    row_shape: Shape = ()
    offset: int = 0
    is_big_endian: bool = False
    window: int | None = None
    step: int | None = None


def open_array(
    path: Path | Iterable[Path],
    *,
    name: str | None = None,
    dtype: Any = None,
    raw: bool | None = None,
    row_shape: int | Iterable[int] = (),
    offset: int | str = 0,
    window: int | None = None,
    step: int | None = None,
    engine: Engine | None = None,
) -> "StoredArray":
    """Opens an array from its metadata alone.

    0-d arrays, compressed members of an `.npz` file, strided views in a PyTorch file and packed
    rows that split a byte are refused. Zarr needs the package zarr, and HDF5 needs h5py.

    Args:
        path: A `.npy` file, a model, raw bytes, an HDF5 file or a Zarr folder, local or behind a
            URL. Several are joined along the first axis. A local path that does not exist, and has
            `*`, `?` or `[`, is a pattern as in the shell. Its files come in natural order, in which
            "part2" precedes "part10".
        name: The tensor, dataset or array to open, if there are several.
        dtype: The type of raw bytes, where ">f4" and the like say that they are big-endian, or of a
            void array of NumPy's. Any other file must have this type. For a cast, see `read`.
        raw: Takes the files as raw bytes, by default uint8. Without it they are raw if there is a
            `dtype`, and neither a `name`, nor a model's suffix, nor content of a known format.
        row_shape: For raw bytes: the shape of a row.
        offset: For raw bytes: where in each file the first row starts.
        window: For raw bytes: makes each row of the array a window of this many consecutive stored
            rows. No window spans two files, and what follows a file's last one is left out.
        step: How many stored rows lie between the starts of two windows. By default `window`.
        engine: By default `default_engine()`.
    """
    axes = row_shape if isinstance(row_shape, Iterable) else (row_shape,)
    options = _Options(
        name=None if name is None else text(name, "name"),
        dtype=None if dtype is None else dtype_name(dtype),
        raw=None if raw is None else bool(raw),
        row_shape=tuple(natural(axis, "a size in row_shape") for axis in axes),
        offset=_arguments.size(offset, "offset"),
        is_big_endian=is_big_endian(dtype),
        window=None if window is None else natural(window, "window"),
        step=None if step is None else natural(step, "step"),
    )
    paths = _core.expand_patterns(listed_paths(path))
    return StoredArray([_absolute(fetch_model(each)) for each in paths], options, engine)


class StoredArray:
    """An array in storage, from `open_array`. A row is one index of its first axis.

    `x[index]` reads into a NumPy array, and `read` into any device and framework. The index is
    NumPy's basic indexing, whose first item may also be a list or an array of rows, or a mask.

    It is thread-safe, and serves as a PyTorch dataset. A pickled copy opens the files again. A read
    raises `FileChangedError` if one of its files has changed since the opening, and so does
    unpickling. A URL with a password or a query is pickled only by `multiprocessing`, so that its
    secrets are never stored.
    """

    def __init__(self, paths: list[bytes], options: _Options, engine: Engine | None) -> None:
        self._paths, self._options, self._engine = paths, options, engine
        self._core = _open(paths, options, engine)
        self._spec = self._core.spec()
        self._has_secrets = any(map(file_pickling.is_secret_url, paths))
        if self._has_secrets:
            from multiprocessing.reduction import ForkingPickler

            ForkingPickler.register(StoredArray, StoredArray._reduced)

    @property
    def shape(self) -> Shape:
        return tuple(self._spec.shape)

    @property
    def dtype(self) -> str:
        """The type's name, such as "float32", or "opaque" for one that only NumPy has."""
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of all its elements, decoded."""
        return self._spec.nbytes

    def read(
        self,
        index: Any = ...,
        *,
        device: Any = None,
        framework: str | None = None,
        dtype: Any = None,
        casting: str = "checked",
        verify: bool = True,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
    ) -> Any:
        """Reads `self[index]` into a new tensor, as one transfer, and casts it to `dtype`.

        The options are as in `load`. `verify` checks the stored checksum of each tensor that is
        read whole, and of each chunk of Zarr and HDF5.
        """
        options = LoadOptions(
            device,
            framework,
            casting=casting,
            verify=verify,
            stream=stream,
            route=route,
            cache=cache,
        )
        loader = Loader(options)
        rows, basic = self._split(index)
        cast = None if dtype is None else dtype_name(dtype)
        region = None if rows is None else (rows.ctypes.data, rows.nbytes)
        checked = _core.ArrayIndex(self._core, basic, region, cast)
        spec = checked.spec
        if rows is not None and rows.ndim > 1:
            shape = rows.shape + spec.shape[1:]
            spec = TensorSpec(spec.dtype, shape, spec.nbytes, spec.numpy_type)
        tensor = loader.framework.maker(spec, loader.device)()
        Transfer(checked.read(loader.framework.address_of(tensor), loader.options(), tensor)).wait()
        return tensor

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        array = self.read(index, framework="numpy")
        items = index if isinstance(index, tuple) else (index,)
        return array if array.ndim or any(item is ... for item in items) else array[()]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """With this, a PyTorch `DataLoader` reads each batch as one transfer."""
        return list(self[list(rows)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ArgumentError("an array in storage cannot be used without a copy")
        array = self[...]
        return array if dtype is None else array.astype(dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._has_secrets:
            raise ArgumentTypeError(
                f"cannot pickle {self!r}: its URL has a password or a query, which the pickle "
                "would hold. Only multiprocessing may pickle it. Elsewhere, open the URL again."
            )
        return self._reduced()

    def __repr__(self) -> str:
        first, others = os.fsdecode(_core.without_secrets(self._paths[0])), len(self._paths) - 1
        files = f"{first!r} and {others} more" if others else repr(first)
        return f"StoredArray({files}, shape={self.shape}, dtype={self.dtype!r})"

    def _reduced(self) -> tuple[Any, ...]:
        engine = None if self._engine is None else core_engine(self._engine).options()
        return _reopen, (self._paths, self._options, engine, self._core.stamp())

    def _split(self, index: Any) -> tuple[Any, Any]:
        """The rows as int64, if the index starts with a list, and the basic index of the rest."""
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        is_list = isinstance(first, list | range) or (isinstance(first, tuple) and first != ())
        if not is_list and not getattr(first, "shape", ()):
            return None, index
        return _row_numbers(first, len(self)), (slice(None), *rest)


def _row_numbers(rows: Any, length: int) -> Any:
    numpy = import_optional("numpy", "a list of rows")
    if isinstance(rows, Array):
        rows = rows.numpy()
    elif (framework := framework_of(rows)) and framework.module != "numpy":
        rows = rows.tolist()  # It may be on a GPU.
    numbers = numpy.asarray(rows)
    if numbers.dtype.kind == "b":
        if numbers.shape != (length,):
            raise OutOfRangeError(f"a mask of shape {numbers.shape} does not fit {length} rows")
        numbers = numbers.nonzero()[0]
    if numbers.size and numbers.dtype.kind not in "iu":
        raise ArgumentTypeError(f"rows must be integers of up to 64 bits, not {numbers.dtype}")
    if numbers.dtype.kind == "u" and (last := int(numbers.max(initial=0))) >= 2**63:
        raise OutOfRangeError(f"the index {last} is outside axis 0")
    return numpy.ascontiguousarray(numbers, "int64")


def _absolute(path: bytes) -> bytes:
    """Zarr's files are opened later, and a pickled copy may have another working folder."""
    is_relative = not (path.startswith(b"/") or _core.is_url(path))
    return os.path.join(os.getcwdb(), path) if is_relative else path  # noqa: PTH109, PTH118


def _open(paths: list[bytes], options: _Options, engine: Engine | None) -> _core.StoredArray:
    """The core comes first, so that its own formats cost no import or search of the others."""
    try:
        return _core.StoredArray.open(paths, core_engine(engine), *options)
    except (ArgumentError, FormatError, NotFoundError, PermissionDeniedError, IsADirectoryError):
        from headrace._arrays import hdf5, zarr

        kinds = (hdf5, zarr) if paths and not options.raw else ()
        kind = next((each for each in kinds if each.recognises(paths[0], engine)), None)
        if kind is None:
            raise
    if options._replace(name=None, dtype=None, raw=None, is_big_endian=False) != _Options():
        raise ArgumentError(
            f"row_shape, offset, window and step are for raw bytes, not {kind.NAME}"
        )
    files = [kind.describe(path, options.name, len(paths), engine) for path in paths]
    array = _core.StoredArray.join(files, core_engine(engine))
    if options.dtype not in (None, array.spec().dtype):
        raise ArgumentError(
            f"the array has the type {array.spec().dtype}, not {options.dtype}. "
            "Leave out `dtype` here, and give it to a read for a cast."
        )
    return array


def _reopen(paths: list[bytes], options: _Options, engine: Any, stamp: int) -> StoredArray:
    array = StoredArray(paths, options, engine and file_pickling.engine_with(engine))
    if array._core.stamp() != stamp:
        raise FileChangedError(f"cannot unpickle {array!r}: a file has changed. Open it again.")
    return array
