"""Saves a model or a checkpoint."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping
from typing import Any

from headrace import _core
from headrace._arguments import Path, metadata_strings, path_bytes, size, text, wrong_type
from headrace._errors import ArgumentError
from headrace._io.engine import Engine, core_engine
from headrace._io.options import core_options, stream_for
from headrace._io.transfer import Report, Transfer, finished
from headrace._memory import buffers
from headrace._memory.view import View
from headrace._models.background import start_background_save
from headrace._models.checkpoint import OWN_KEYS, Checkpoint
from headrace._models.flatten import flatten, named_views
from headrace._models.into import tensors_of
from headrace._models.progress import progress_bar
from headrace._models.structure import items_of


def save(
    tensors: Any,
    path: Path,
    *,
    format: str | None = None,
    compress: bool = False,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    repeat_tied: bool | None = None,
    progress: bool = False,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Report:
    """Saves atomically and durably, with checksums. A failure leaves one whole model.

    The tensors are read as they are written. To go on changing them, use `save_async`. It
    stores the values that you see, and copies only tensors that are not contiguous, or are lazily
    conjugated or negated. All other values go into the header, which holds 100 MB.

    A save to "model.safetensors" or "diffusion_pytorch_model.safetensors" may become shards and an
    index of that stem, which the same path loads. A save of the single file removes those shards.
    The same holds for those names with ".hrz", and a save in either format removes the other.
    New weights get the permissions that all the previous ones had. Links are replaced, not
    followed.

    An iterator of `(name, tensor)` pairs may be larger than memory, since each tensor is written
    before the next is asked for. They are collected in a temporary file beside the path, so the
    save needs twice their size on the disk. No ties or devices are recorded. An empty iterator is
    an error, so that one that is used up never replaces a model. With `compress`, the temporary
    file holds the plain bytes, and the host encodes them.

    Args:
        tensors: A module, or dicts, lists, tuples, deques and namespaces around any frameworks'
            tensors, on any devices. Numbers, strings, bytes, None, paths, and PyTorch's types,
            devices and sizes may be values, keys or items of sets, and so may tuples of them. Any
            other value is an error that names its keys. An `.npz` file takes only a dict of
            tensors, and is not compressed. A `.npy` file takes one array. An iterator yields names
            and tensors.
        path: A file that ends in `.safetensors`, `.hrz`, `.npy` or `.npz`, or else a folder. A
            folder is made if need be, and keeps all but its previous weights, compressed or not.
            For a folder of diffusers or PEFT, give the file of its weights. A "file://" URL is a
            path, and any other is refused.
        format: "safetensors", "hrz", "npy" or "npz" saves such a file under any name, as
            "last.ckpt". A compressed file cannot have the suffix of one of the others.
        compress: Stores the tensors in `.hrz` files, without loss. Only Headrace loads them. A path
            that ends in `.hrz` implies it. Tensors on a GPU are encoded there, in at most 192 MiB
            of its memory. `max_shard_size` counts the plain bytes, like the report's `bytes`. A
            folder with a "pytorch_model.bin" is refused, since other libraries would load that.
        max_shard_size: The most bytes of tensors in one file, such as "5GB". It is for a folder,
            or for a file with the name that transformers or diffusers gives its weights.
        metadata: Strings for the header. "format" is "pt" unless it is given.
        repeat_tied: Whether a tensor with several names is stored under each, for other readers.
            By default it is in a module or a flat dict, except for the ties that a transformers
            model declares, and is not in a nested checkpoint. Headrace always loads one tensor.
        progress: Shows a progress bar on standard error. It needs the package tqdm.
        stream: The save follows its earlier work. By default the frameworks' current streams.
        route: Forces a route, to measure or debug.
        cache: "keep" leaves the files in the page cache.
        engine: By default `default_engine()`.
    """
    options = save_options(format, compress, max_shard_size, metadata, route, cache)
    if isinstance(tensors, Iterator | ItemsView):
        if repeat_tied is not None and not repeat_tied:
            raise ArgumentError("an iterator's ties are not known. For repeat_tied, save a dict.")
        name, writes = path_bytes(path), _writes_from(tensors, stream)
        with progress_bar("Saving", progress) as show:
            fields = _core.save_iterator(
                name, lambda: next(writes, None), options, core_engine(engine), show
            )
        return finished(fields)
    prepared = PreparedSave(tensors, path, options, repeat_tied, stream, engine)
    with progress_bar("Saving", progress) as show:
        return finished(_core.save(*prepared.arguments(), show))


def save_async(
    tensors: Any,
    path: Path,
    *,
    format: str | None = None,
    compress: bool = False,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    repeat_tied: bool | None = None,
    snapshot_limit: int | str | None = None,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Transfer:
    """As `save`, but it returns once the tensors are copied to host memory, and may change again.

    The save goes on if the result is dropped or its wait interrupted, and the exit waits for it.
    Until it has ended, a load gives the previous checkpoint. Saves to one path end in call order,
    those by `save` too. It takes no iterator.

    A failure that no `wait` raised is raised by the next save, after that has done its own work. If
    none comes, the program prints it and ends with status 1. A child of `multiprocessing` prints it
    at once. In a daemonic one, such as a `Pool`'s worker, the call waits for the save, since its
    parent may terminate it at any time.

    `snapshot_limit` bounds all snapshots together, by default to half of the available memory. Past
    it the call waits for the disk. Their memory is pinned if a tensor is on a GPU, and is kept for
    reuse until `free_snapshot_memory`. With `compress`, tensors on a GPU are encoded on their way
    to the snapshot, which still has room for their plain bytes, and others in the background.
    """
    options = save_options(format, compress, max_shard_size, metadata, route, cache)
    if snapshot_limit is not None:
        options.snapshot_limit = size(snapshot_limit, "snapshot_limit")
    prepared = PreparedSave(tensors, path, options, repeat_tied, stream, engine)
    return start_background_save(lambda: _core.save_async(*prepared.arguments()))


def free_snapshot_memory() -> None:
    """Frees the host memory that background saves and compressed ones have left for the next."""
    _core.free_snapshot_memory()


def save_options(
    format: str | None,
    compress: bool,
    max_shard_size: int | str | None,
    metadata: Mapping[str, str] | None,
    route: str | None,
    cache: str | None,
) -> _core.SaveOptions:
    return _core.SaveOptions(
        None if format is None else text(format, "format"),
        bool(compress),
        None if max_shard_size is None else size(max_shard_size, "max_shard_size"),
        user_metadata(metadata),
        core_options(None, route, cache),
    )


def user_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    strings = {} if metadata is None else metadata_strings(metadata)
    for key in OWN_KEYS:
        strings.pop(key, None)  # It describes the file that it was copied from.
    return strings


def write_of(name: str, view: View) -> tuple[Any, ...]:
    """A tensor to save, as the core takes it."""
    return name, view.dtype, view.shape, view.region, view.numpy_type


def _writes_from(pairs: Iterable[Any], stream: Any) -> Iterator[tuple[Any, ...]]:
    """Keeps each tensor alive until the next is asked for."""
    is_empty = True
    for pair in pairs:
        is_empty = False
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise wrong_type("each item of an iterator", "a pair of a name and a tensor", pair)
        name = text(pair[0], "a tensor's name")
        view = buffers.values(pair[1], f"the tensor {name!r}", stream)
        if (producer := stream_for([view], stream)) is not None:
            _core.synchronize(producer)
        yield write_of(name, view)
        del pair, view  # Otherwise two tensors would be alive while the next is made.
    if is_empty:
        raise ArgumentError("the iterator yields no tensor. It may have been used up.")


class PreparedSave:
    """The arguments for the core, and the views that keep their memory alive.

    It completes `options` with the stream to follow and the checkpoint's metadata.
    """

    def __init__(
        self,
        tensors: Any,
        path: Path,
        options: _core.SaveOptions,
        repeat_tied: bool | None,
        stream: Any,
        engine: Engine | None,
    ) -> None:
        self.path, self.options, self.engine = path_bytes(path), options, core_engine(engine)
        self.checkpoint = Checkpoint()
        named = tensors_of(tensors)
        kind = _core.save_format(self.path, options)
        if kind == "npy":
            self.views = named_views({"array": tensors} if named is None else named, stream)
        elif named is None and (kind == "npz" or items_of(tensors) is None):
            raise wrong_type("what is saved, except in a .npy file,", "a dict or a module", tensors)
        elif named is not None and kind == "npz":
            self.views = named_views(named, stream)
        else:
            state = tensors if named is None else named
            self.views, self.checkpoint = flatten(tensors, state, stream, repeat_tied)
        self.writes = [write_of(name, view) for name, view in self.views.items()]
        options.metadata |= self.checkpoint.metadata()
        options.follow(stream_for(list(self.views.values()), stream))

    def arguments(self) -> tuple[bytes, list[tuple[Any, ...]], _core.SaveOptions, _core.Engine]:
        return self.path, self.writes, self.options, self.engine
