"""Loads a model."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec

from headrace import _core
from headrace._arguments import HOST, Path, Stream, listed_devices, one_stream, stream_from
from headrace._errors import ArgumentError, FileChangedError
from headrace._io.engine import Engine
from headrace._io.options import load_options, stream_for
from headrace._io.transfer import Transfer
from headrace._memory.frameworks import framework_named
from headrace._models.checkpoint import Checkpoint, read_checkpoint
from headrace._models.inspect import open_model
from headrace._models.into import plan_fillings, require_agreement
from headrace._models.load_places import is_saved, places_of, require_known_keys
from headrace._models.loader import Loader
from headrace._models.wanted import Form, Wanted, choose, listed_names, take_twins

_Arguments = ParamSpec("_Arguments")


def _starts_over(once: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """A save may replace the shards of a model that has too many to keep open."""

    @functools.wraps(once)
    def repeated(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Any:
        if isinstance(names := options.get("names"), Iterator):
            options["names"] = list(names)
        for _ in range(4):
            with contextlib.suppress(FileChangedError):
                return once(*arguments, **options)
        return once(*arguments, **options)

    return repeated


@_starts_over
def load(
    path: Path,
    *,
    device: Any = None,
    framework: str | None = None,
    names: Iterable[str] | None = None,
    slices: Any = None,
    dtype: Any = None,
    casting: str = "checked",
    into: Any = None,
    strict: bool = True,
    verify: bool = True,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Any:
    """Gives what was saved: a dict of tensors, a checkpoint's structure, or a `.npy` file's array.

    Each tensor owns its memory, and those that were tied are one object if they are loaded alike.

    Args:
        path: A safetensors, `.npy` or `.npz` file, an index of shards, or a model's folder.
            It may be a URL.
        device: "cpu", "cuda:N", or "saved" for where each tensor was. By default the host, or for
            CuPy its current GPU. A dict maps names, their prefixes before a dot, or "" to devices,
            and the longest key wins. A list of any of these gives a list of results, from one read.
        framework: "torch", "numpy", "cupy" or "jax". By default the tensors are `Array`s.
        names: The tensors to load, which then come as a flat dict. In a checkpoint, a name is the
            keys and indices that lead to the tensor, joined by dots.
        slices: An index for some names, by NumPy's basic indexing. Only those bytes are moved.
            For a `.npy` file it may be the index itself.
        dtype: Casts on the way. A floating type applies to the floating tensors, and so for
            integer and complex ones, but not to 0-d tensors. A dict gives a type for some names,
            of any kind, and so does one type for a `.npy` file. Floats need a dict if any of them
            is of 8 bits or fewer.
        casting: "checked" raises `UnsupportedError` for a value that its new type cannot hold.
            "unsafe" lets it overflow.
        into: A module or a dict whose tensors are filled in place, cast to their own types. It is
            also the result. Each must be in the file, or be tied to one that is. A list of
            them is filled from one read. A module must have a submodule for each of the file's
            tensors, while a dict selects what it names. Floats fill integers only by a dict
            for `dtype`, or with `casting="unsafe"`. Such a dict is also needed to cast a tensor of
            8 bits or fewer to a float while one beside it, which may be its scale, stays unread.
        strict: `False` fills those tensors of `into` that the file can, and leaves the rest.
        verify: Checks stored checksums, and raises `ChecksumError` for a damaged tensor.
        stream: The load follows its earlier work. By default the framework's current stream.
        route: Forces a route, to measure or debug.
        cache: What to do about the page cache: "auto", "keep" or "bypass".
        engine: By default `default_engine()`.
    """
    model = open_model(path, engine)
    checkpoint = read_checkpoint(model)
    is_several = isinstance(device, list | tuple)
    devices = listed_devices(device)
    for each in devices:
        if isinstance(each, Mapping):
            require_known_keys(each, [*model.forms(False, Form), *checkpoint.ties])
    how = _How(framework, stream, route, cache, verify, casting)
    if into is not None:
        _load_into(model, checkpoint, into, device, names, slices, dtype, strict, how)
        return into

    wanted = choose(model, names, slices, dtype, in_file_order=False, ties=checkpoint.ties)
    if is_several or isinstance(device, Mapping) or is_saved(device):
        loads = _load_spread(model, checkpoint, wanted, devices, how)
    else:
        loads = [_load_on_one(model, checkpoint, wanted, device, how)]

    def as_saved(loaded: dict[str, Any]) -> Any:
        if model.format() == "npy" and loaded:
            return loaded.popitem()[1]
        return checkpoint.rebuild(loaded) if names is None else loaded

    return [as_saved(loaded) for loaded in loads] if is_several else as_saved(loads[0])


class _How(NamedTuple):
    framework: str | None
    stream: Any
    route: str | None
    cache: str | None
    verify: bool
    casting: str

    def loader(self, device: Any, stream: Any) -> Loader:
        return Loader(
            self.framework, device, stream, self.route, self.cache, self.verify, self.casting
        )

    def options(self, stream: Stream | None) -> _core.Options:
        return load_options(stream, self.route, self.cache, self.verify, self.casting)


def _load_on_one(
    model: _core.Model, checkpoint: Checkpoint, wanted: Wanted, device: Any, how: _How
) -> dict[str, Any]:
    loaded = dict.fromkeys(wanted)
    twins = take_twins(wanted, checkpoint.ties)
    tensors, transfer = how.loader(device, how.stream).start(model, wanted)
    transfer.wait()
    loaded.update(zip(wanted, tensors, strict=True))
    loaded.update({name: loaded[first] for name, first in twins.items()})
    return loaded


def _load_spread(
    model: _core.Model, checkpoint: Checkpoint, wanted: Wanted, devices: list[Any], how: _How
) -> list[dict[str, Any]]:
    """Gives the tensors by name, for each of `devices`."""
    loaders: dict[int, Loader] = {}
    layouts = [
        _by_device(wanted, places_of(each, wanted, checkpoint), how, loaders) for each in devices
    ]
    loads = [dict.fromkeys(wanted) for _ in devices]
    places: list[tuple[str, Form, int]] = []
    owners = []
    for loaded, layout in zip(loads, layouts, strict=True):
        for device, part in layout.items():
            twins = take_twins(part, checkpoint.ties)
            tensors, addresses = loaders[device].allocate(model, part)
            places += zip(part, part.values(), addresses, strict=True)
            owners += tensors
            loaded.update(zip(part, tensors, strict=True))
            loaded.update({name: loaded[first] for name, first in twins.items()})

    gpu = next((device for device in loaders if device != HOST), HOST)
    given = None if how.stream is None else stream_from(how.stream, gpu)
    # A caching allocator hands out memory that its stream's queued kernels still use.
    stream = one_stream([given, *(loader.stream for loader in loaders.values())])
    Transfer(model.load_each(places, how.options(stream), owners)).wait()
    return loads


def _by_device(
    wanted: Wanted, places: dict[str, Any], how: _How, loaders: dict[int, Loader]
) -> dict[int, Wanted]:
    """Adds a loader for each new device, which checks that the device can be used."""
    numbers: dict[str, int] = {}
    parts: dict[int, Wanted] = {}
    for name, place in places.items():
        key = repr(place)  # Not every framework's devices can be hashed.
        if key not in numbers:
            loader = how.loader(place, None)
            numbers[key] = loaders.setdefault(loader.device, loader).device
        parts.setdefault(numbers[key], {})[name] = wanted[name]
    return parts


def _load_into(
    model: _core.Model,
    checkpoint: Checkpoint,
    into: Any,
    device: Any,
    names: Iterable[str] | None,
    slices: Any,
    dtype: Any,
    strict: bool,
    how: _How,
) -> None:
    framework_named(how.framework)
    holders = into if isinstance(into, list | tuple) else [into]
    devices = device if isinstance(device, list | tuple) else [device] * len(holders)
    if len(devices) != len(holders):
        raise ArgumentError(f"device= has {len(devices)} places, but into= has {len(holders)}")
    chosen = None if names is None else listed_names(names)
    everything = []
    for holder, place in zip(holders, devices, strict=True):
        fillings = plan_fillings(
            model,
            holder,
            chosen,
            slices,
            checkpoint.ties,
            strict=strict,
            dtype=dtype,
            casting=how.casting,
        )
        filled = [filling.name for filling in fillings]
        asked = places_of(None if is_saved(place) else place, filled, checkpoint)
        require_agreement(model, fillings, asked, dtype, checkpoint.ties)
        everything += fillings
    places = [(name, form, view.address) for name, form, view in everything]
    views = [filling.view for filling in everything]
    Transfer(model.load_each(places, how.options(stream_for(views, how.stream)), views)).wait()
