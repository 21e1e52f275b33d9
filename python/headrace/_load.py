"""Loads a model."""

from collections.abc import Iterable
from typing import Any

from headrace._arguments import Path, device_name
from headrace._checkpoint import Checkpoint, read_checkpoint
from headrace._engine import Engine
from headrace._frameworks import framework_named
from headrace._inspect import open_model
from headrace._into import by_device, plan_fillings, require_agreement
from headrace._loader import Loader
from headrace._options import core_options, stream_for
from headrace._transfer import Transfer
from headrace._wanted import Wanted, choose, take_twins


def load(
    path: Path,
    *,
    device: Any = None,
    framework: str | None = None,
    names: Iterable[str] | None = None,
    slices: Any = None,
    dtype: Any = None,
    into: Any = None,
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
        device: "cpu", "cuda:N", or "saved" for where each tensor was. By default the host, or for
            CuPy its current GPU.
        framework: "torch", "numpy", "cupy" or "jax". By default the tensors are `Array`s.
        names: The tensors to load, which then come as a flat dict. In a checkpoint, a name is the
            keys and indices that lead to the tensor, joined by dots.
        slices: An index for some names, by NumPy's basic indexing. Only those bytes are moved.
            For a `.npy` file it may be the index itself.
        dtype: Casts on the way. A floating type applies to the floating tensors, and so for
            integer and complex ones. A dict gives a type for some names, of any kind, and so does
            one type for a `.npy` file.
        into: A module or a dict whose tensors are filled in place, cast to their own types. It is
            also the result. Each must be in the file, or be tied to one that is.
        verify: Checks stored checksums, and raises `ChecksumError` for a damaged tensor.
        stream: The load follows its earlier work. By default the framework's current stream.
        route: Forces a route, to measure or debug.
        cache: What to do about the page cache: "auto", "keep" or "bypass".
        engine: By default `default_engine()`.
    """
    model = open_model(path, engine)
    checkpoint = read_checkpoint(model)
    if into is None:
        wanted = choose(model, names, slices, dtype, in_file_order=False, ties=checkpoint.ties)
        loaded = dict.fromkeys(wanted)
        twins = take_twins(wanted, checkpoint.ties)
        loads = [
            (Loader(framework, place, stream, route, cache, verify), part)
            for place, part in _by_place(wanted, device, checkpoint)
        ]
        for loader, part in loads:
            tensors, transfer = loader.start(model, part)
            transfer.wait()
            loaded.update(zip(part, tensors, strict=True))
        loaded.update({name: loaded[first] for name, first in twins.items()})
        if model.format() == "npy" and loaded:
            return loaded.popitem()[1]
        return checkpoint.rebuild(loaded) if names is None else loaded

    framework_named(framework)
    fillings = plan_fillings(model, into, names, slices, checkpoint.ties)
    require_agreement(model, fillings, device, dtype, checkpoint.ties)
    for group in by_device(fillings):
        views = [filling.view for filling in group]
        forms = {filling.name: filling.form for filling in group}
        options = core_options(stream_for(views, stream), route, cache, verify=verify)
        Transfer(model.load(forms, [view.address for view in views], options, views)).wait()
    return into


def _by_place(wanted: Wanted, device: Any, checkpoint: Checkpoint) -> Iterable[tuple[Any, Wanted]]:
    if not (isinstance(device, str) and device == "saved"):
        return [(device, wanted)]
    parts: dict[str, Wanted] = {}
    for name, form in wanted.items():
        parts.setdefault(device_name(checkpoint.device_of(name)), {})[name] = form
    return parts.items()
