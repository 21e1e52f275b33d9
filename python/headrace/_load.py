"""Loads a model."""

from collections.abc import Iterable
from typing import Any

from headrace._arguments import Path
from headrace._engine import Engine
from headrace._frameworks import framework_named
from headrace._inspect import open_model
from headrace._into import by_device, plan_fillings, require_agreement
from headrace._loader import Loader
from headrace._options import core_options, stream_for
from headrace._transfer import Transfer
from headrace._wanted import choose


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
    """Gives a dict of tensors, or for a `.npy` file its array. Each owns its memory.

    Args:
        path: A safetensors, `.npy` or `.npz` file, an index of shards, or a model's folder.
        device: "cpu" or "cuda:N". By default the host, or for CuPy its current GPU.
        framework: "torch", "numpy", "cupy" or "jax". By default the tensors are `Array`s.
        names: The tensors to load. By default all.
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
    if into is None:
        wanted = choose(model, names, slices, dtype, in_file_order=False)
        loader = Loader(framework, device, stream, route, cache, verify)
        tensors, transfer = loader.start(model, wanted)
        transfer.wait()
        if model.format() == "npy" and tensors:
            return tensors[0]
        return dict(zip(wanted, tensors, strict=True))

    framework_named(framework)
    fillings = plan_fillings(model, into, names, slices)
    require_agreement(model, fillings, device, dtype)
    for group in by_device(fillings):
        views = [filling.view for filling in group]
        forms = {filling.name: filling.form for filling in group}
        options = core_options(stream_for(views, stream), route, cache, verify=verify)
        Transfer(model.load(forms, [view.address for view in views], options, views)).wait()
    return into
