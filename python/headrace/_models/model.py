"""An open model, and the short forms of it: `load`, `iter_tensors` and `inspect`."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from headrace import _core
from headrace._arguments import Path, Shape, is_one_path, listed_paths, path_bytes, size, wrong_type
from headrace._arrays.read_ahead import read_ahead as in_order
from headrace._errors import ArgumentError, ArgumentTypeError, FileChangedError, warn
from headrace._io.engine import Engine, core_engine
from headrace._io.hub import fetch_model, fetch_tensors
from headrace._io.transfer import Report, Transfer
from headrace._models.checkpoint import OWN_KEYS, read_checkpoint
from headrace._models.loader import BATCHES_AHEAD, Loader, LoadOptions, Names, Rename
from headrace._models.plan import Plan, apply_naming, plan_load, plan_reads, select
from headrace._models.progress import require_tqdm, show_until_done

if TYPE_CHECKING:
    from typing_extensions import Self

Source: TypeAlias = Path | Iterable[Path]

_ATTEMPTS = 10


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    dtype: str
    """As "bfloat16". For a type that only NumPy has, its description there."""
    shape: Shape
    nbytes: int
    file: str
    has_checksum: bool
    compressed_bytes: int | None = None
    """What its blocks take, if it is in an `.hrz` file."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    format: str
    """One of "safetensors", "hrz", "pytorch", "npy" and "npz"."""
    files: list[str]
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    ties: dict[str, str]
    """Further names, each with that of the tensor which it shares."""


@dataclass(frozen=True, eq=False)
class Read:
    """A tensor, or part of one, and the memory that `Model.read` fills with it."""

    name: str
    _: KW_ONLY
    index: Any = ()
    """By NumPy's basic indexing. By default the whole tensor."""
    into: Any
    """A tensor or array of the part's shape, which may be a strided view. It decides the type."""


class PendingLoad:
    """A load in flight. It can be awaited, and threads may share one."""

    def __init__(self, model: _core.Model, plan: Plan, progress: bool = False) -> None:
        self.transfer = Transfer(model.start(plan.selections, plan.options, plan.owners))
        """For the report and the progress, and to cancel the load."""
        self._plan: Plan | None = plan
        self._shows_progress = progress
        self._result: Any = None
        self._lock = threading.Lock()

    def wait(self) -> Any:
        """Gives what `load` would have given, or raises its error."""
        with self._lock:  # Only the first to wait shows the bar.
            shows_progress, self._shows_progress = self._shows_progress, False
        if shows_progress:
            show_until_done(self.transfer, "Loading")
        self.transfer.wait()
        with self._lock:
            if self._plan is not None:  # It is dropped then, since it keeps the files open.
                self._result, self._plan = self._plan.result(), None
            return self._result

    def done(self) -> bool:
        """Whether it has ended, well or badly."""
        return self.transfer.done()

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self.transfer.__await__()
        return self.wait()


class Model:
    """An open model, whose headers are read once for any number of loads. Threads may share one.

    It takes the sources that `load` takes. It never mixes two saves: after a save over its files,
    a load gives the old tensors or raises `FileChangedError`.

    Opening raises `FormatError` for a plain pickle, a Git LFS pointer, an error page or a truncated
    download, and says which it is. So it does for a safetensors file with repeated names, holes,
    overlaps or trailing bytes. `<headrace/model.hpp>` has the rules for shards, and the limits.
    """

    def __init__(self, path: Source, *, engine: Engine | None = None) -> None:
        paths = [self._locate(each) for each in listed_paths(path)]
        self._core: _core.Model | None = _core.Model(paths, core_engine(engine))
        self._checkpoint = read_checkpoint(self._core)
        if not is_one_path(path):  # The type of a result must not depend on what a glob finds.
            self._checkpoint = replace(self._checkpoint, is_bare_array=False)
        self.format = self._core.format()
        """As in `ModelInfo`, like `files`, `tensors`, `metadata` and `ties`."""
        self.files = [os.fsdecode(file) for file in self._core.files()]
        self.ties = dict(self._checkpoint.ties)

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        model = self._open()
        return {
            spec.name: TensorInfo(
                dtype=spec.numpy_type or spec.dtype,
                shape=spec.shape,
                nbytes=spec.nbytes,
                file=self.files[spec.file],
                has_checksum=spec.has_checksum,
                compressed_bytes=spec.compressed_bytes,
            )
            for spec in map(model.at, model.names())
        }

    @functools.cached_property
    def metadata(self) -> dict[str, str]:
        return {key: it for key, it in self._open().metadata().items() if key not in OWN_KEYS}

    def load(self, **options: Any) -> Any:
        """As `headrace.load`, with all its options but `engine`."""
        return self.load_async(**options).wait()

    def load_async(self, **options: Any) -> PendingLoad:
        """Starts such a load. A bad argument raises here, and a failed read in `wait`.

        With `progress=True`, it is `wait` that shows the bar.
        """
        if unknown := options.keys() - LoadOptions._fields:
            raise ArgumentTypeError(f"there is no option {min(unknown)!r}")
        return self._start(LoadOptions(**options))

    def read(
        self,
        reads: Iterable[Read],
        *,
        casting: str = "checked",
        verify: bool = True,
        stream: Any = None,
        route: str | None = None,
        cache: str | None = None,
    ) -> Report:
        """Fills the memory of all the reads, on any devices, as one transfer. A name may repeat.

        No two reads may fill the same element, and the memory between the elements of a view stays
        as it is. Only with `casting="unsafe"` do floats fill integers, and is a NumPy void array
        taken for a float8 type. The options are as in `load`.
        """
        listed = list(reads) if isinstance(reads, Iterable) else [reads]
        for read in listed:
            if not isinstance(read, Read):
                raise wrong_type("each of the reads", "a headrace.Read", read)
        options = LoadOptions(
            casting=casting, verify=verify, stream=stream, route=route, cache=cache
        )
        model = self._open()
        return PendingLoad(model, plan_reads(model, listed, options)).transfer.wait()

    def close(self) -> None:
        """Lets go of the files. Loads that have started go on."""
        self._core = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _locate(self, path: bytes) -> bytes:
        return fetch_model(path)

    def _open(self) -> _core.Model:
        model = self._core
        if model is None:
            raise ArgumentError("the model is closed")
        return model

    def _start(self, options: LoadOptions) -> PendingLoad:
        model = self._open()
        if options.progress:
            require_tqdm()
        plan = plan_load(apply_naming(model, options, self._checkpoint), self._checkpoint, options)
        return PendingLoad(model, plan, options.progress)


class _InspectedModel(Model):
    """Its weights are never read, so they need not be downloaded from the Hub."""

    def _locate(self, path: bytes) -> bytes:
        return path


def load(
    path: Source,
    *,
    device: Any = None,
    framework: str | None = None,
    prefix: str | None = None,
    rename: Rename = None,
    names: Names = None,
    slices: Any = None,
    dtype: Any = None,
    casting: str = "checked",
    into: Any = None,
    strict: bool = True,
    verify: bool = True,
    progress: bool = False,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Any:
    """Gives what was saved: a dict of tensors, a checkpoint's structure, or a `.npy` file's array.

    Each tensor owns its memory, and those that were tied are one object if they are loaded alike
    and onto one device. `OrderedDict` and `Counter` keep their types, unless the whole save was one
    flat mapping of tensors, and a state dict keeps its `_metadata`. Other mappings come back as
    dicts, named tuples as tuples, and NumPy scalars as 0-d tensors. In a nested checkpoint, dense
    PyTorch tensors get their strides back, such as channels_last. All others are in C order.

    Views that overlap in a PyTorch file, and those with gaps or broadcast axes, keep their strides
    and share memory as in `torch.load`. That needs the framework "torch" or "numpy", and a load
    without `names`, `rename`, `slices`, `dtype` or a dict of devices. The file's NumPy values come
    back as NumPy's, whatever the framework, and are not among its tensors.

    An entry of an index that no shard holds, and a member of an `.npz` file that is an object array
    or no array, are left out with a warning. Naming one in `names` is an error.

    An object of a foreign class in a PyTorch file is never rebuilt. It raises `UnsupportedError`
    only if the result would hold it, so `prefix`, `names` and `into` get past it. So does a type,
    device or size of PyTorch where that is not installed.

    Args:
        path: A safetensors, PyTorch, `.npy` or `.npz` file, an index of shards, or a folder.
            It may be a URL, or a list of files that together hold the model. A list of `.npy`
            files gives a dict by their stems.
        device: "cpu", "cuda:N", or "saved" for where each tensor was. By default the host, or for
            CuPy its current GPU. A dict maps names, their prefixes before a dot, or "" to devices,
            and the longest key wins. It must cover every tensor. A key that matches nothing is an
            error if a shorter one would take the tensors that it was meant for. A list of any of
            these gives a list of results, from one read, and a device may repeat.
        framework: "torch", "numpy", "cupy" or "jax". By default the tensors are `Array`s. JAX gets
            64-bit tensors as they are stored, even with x64 off.
        prefix: Takes only what is below this key, such as "model" or "state_dict.model.", and
            strips it from the names. It is whole keys, and a last dot makes no difference. A
            checkpoint gives its structure below the key. That nothing is there is an error.
        rename: New names for those that `prefix` leaves, which then come as a flat dict: a dict for
            some of them, or a function of each. No two may become one. The other options all
            take the new names.
        names: The tensors to load, which then come as a flat dict: a list, or a function that says
            whether a name is wanted. In a checkpoint, a name is the keys and indices that lead to
            the tensor, joined by dots.
        slices: An index for some names, by NumPy's basic indexing. Only those bytes are moved.
            For a `.npy` file it may be the index itself. A slice of float4 or float6 counts single
            elements, though PyTorch counts float4 in pairs, and must cover whole bytes. A slice may
            need at most 4,194,304 strided ranges, which only steps on many axes can exceed.
        dtype: Casts on the way. A floating type applies to the floating tensors, and so for
            integer and complex ones, but not to 0-d tensors. A dict gives a type for some names,
            of any kind, and so does one type for a `.npy` file. Floats need a dict if any of them
            is of 8 bits or fewer. bool, the integers and the floats of 8 bits or more can be cast
            to each other, except to float8_e8m0fnu. NumPy saves bfloat16 and float8 as void arrays,
            and for those this says which type they have.
        casting: "checked" raises `UnsupportedError` for a value that its new type cannot hold,
            such as NaN in an integer, or infinity in a type that has none. "unsafe" lets it
            overflow.
        into: A module or a dict whose tensors are filled in place, or for a file of one bare tensor
            the tensor itself. It is also the result. A list of them is filled from one read.
        strict: `False` fills those tensors of `into` that the file can, and leaves the rest as they
            are, with a warning for integers whose stored tensors are floats. The file's other
            tensors are not read. A load that fills nothing is still an error.
        verify: Checks stored checksums, and raises `ChecksumError` for a damaged tensor.
        progress: Shows a progress bar on standard error. It needs the package tqdm.
        stream: The load follows its earlier work. By default the framework's current stream. The
            call waits for the current stream of each GPU that this one is not on.
        route: Forces a route, to measure or debug.
        cache: What to do about the page cache: "auto", "keep" or "bypass".
        engine: By default `default_engine()`.

    Each tensor of `into` must be in the file, or be tied to one that is, and may be a strided view.
    A dict selects what it names, and `names` narrows either kind. A module must have a place for
    every stored layer and parameter, so a stored bias is an error where it has `bias=False`. A
    stray buffer, such as GPT-2's `attn.bias`, and a name that transformers ignores give only a
    warning. One error lists the first five names of each side that do not match, before any byte
    moves. A module on the meta device is refused, since only its constructor can set the buffers
    that no file holds.

    A dict for `into` may nest dicts, lists, tuples, namespaces and modules, whose tensors are named
    as in a checkpoint. Any other value, such as a step's number, cannot be filled. It is an error
    unless `names` leaves it out, and with `strict=False` a warning. Stored tensors that belong into
    an optimizer's state or an empty container, and have no place there, are an error even then.
    The "_orig_mod." that `torch.compile` puts into names is ignored, in the file and in `into`. A
    function for `names` gets the names of `into` as they are, while `slices`, `dtype` and `device`
    take those of the file.

    The tensors of `into` decide the types. Floats fill integers only by a dict for `dtype`, or with
    `casting="unsafe"`. Such a dict is also needed to fill float8 from a void array, and to cast a
    tensor of 8 bits or fewer to a float while one beside it, which may be its scale, stays unread.
    Damage and overflow show only after the read, and leave unspecified values in the tensors.
    """
    path = list(path) if isinstance(path, Iterator) else path
    names = list(names) if isinstance(names, Iterator) else names
    options = LoadOptions(
        device, framework, names, slices, dtype, casting, into, strict, verify, stream, route, cache
    )._replace(prefix=prefix, rename=rename, progress=progress)
    path = _fetch_selected(path, options)
    attempts = _ATTEMPTS
    while True:
        with Model(path, engine=engine) as model:
            try:
                return model._start(options).wait()
            except FileChangedError:
                # Local shards are opened as they are needed, so a save may have replaced one.
                attempts -= 1
                if (
                    not attempts
                    or len(model.files) < 2
                    or any(map(_core.is_url, listed_paths(path)))
                ):
                    raise


def iter_tensors(
    path: Source,
    *,
    device: Any = None,
    framework: str | None = None,
    prefix: str | None = None,
    rename: Rename = None,
    names: Names = None,
    slices: Any = None,
    dtype: Any = None,
    casting: str = "checked",
    read_ahead: int | str | None = None,
    verify: bool = True,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Generator[tuple[str, Any], None, None]:
    """Yields names and tensors, in the order of the files or of `names`. Each owns its memory.

    `read_ahead` bounds the memory of the tensors that are not yet yielded, though it always allows
    for one. By default it is 1 GiB on a GPU and 256 MiB on the host. Tied names come one after
    another, with one tensor. The rest is as in `load`, with one device.
    """
    names = list(names) if isinstance(names, Iterator) else names
    options = LoadOptions(
        device, framework, names, slices, dtype, casting, None, True, verify, stream, route, cache
    )._replace(prefix=prefix, rename=rename)
    model = Model(_fetch_selected(path, options), engine=engine)._open()
    selection = select(apply_naming(model, options), options, in_file_order=True)
    selection.find_aliases()
    loader = Loader(options)
    limit = loader.read_ahead if read_ahead is None else size(read_ahead, "read_ahead")

    def start(batch: _core.Selection) -> tuple[Iterable[tuple[str, Any]], Transfer]:
        tensors, transfer = loader.start(model, batch)
        return batch.by_name(tensors).items(), transfer

    batches = selection.split(limit // BATCHES_AHEAD)
    return in_order(((it.costs(), functools.partial(start, it)) for it in batches), limit)


def inspect(path: Source) -> ModelInfo:
    """What `load` would find at the path. It reads only headers."""
    with _InspectedModel(path) as model:
        warn(model._open().warning())
        return ModelInfo(
            format=model.format,
            files=model.files,
            tensors=model.tensors,
            metadata=model.metadata,
            ties=model.ties,
        )


def _fetch_selected(path: Any, options: LoadOptions) -> Any:
    """Of a model on the Hub, only the shards that hold a list of names are needed."""
    # The keys of a map of devices are checked against all the model's tensors.
    devices = options.device if isinstance(options.device, list | tuple) else [options.device]
    if (
        not is_one_path(path)
        or options.prefix is not None  # The index has the stored names.
        or options.rename is not None
        or not isinstance(options.names, list | tuple | set | frozenset)
        or any(isinstance(device, Mapping) for device in devices)
    ):
        return path
    files = fetch_tensors(path_bytes(path), options.names)
    if len(files) == 1:
        return files[0]
    # Between two copies of a tensor the index decides, and opening that takes every shard.
    names = [name for file in files for name in _core.Model([file], core_engine(None)).names()]
    return files if len(names) == len(set(names)) else path
