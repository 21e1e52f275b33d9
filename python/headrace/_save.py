"""Saves a model."""

from collections.abc import Mapping
from typing import Any

from headrace import _buffers, _core
from headrace._arguments import Path, path_bytes, size, text, wrong_type
from headrace._engine import Engine, core_engine
from headrace._into import tensors_of
from headrace._options import core_options, stream_for
from headrace._report import Report
from headrace._transfer import finished


def save(
    tensors: Any,
    path: Path,
    *,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Report:
    """Saves atomically and durably, with checksums. A failure leaves the previous model whole.

    Args:
        tensors: A dict of any frameworks' tensors, on any devices, or a module. For a `.npy` file,
            one array.
        path: A file that ends in `.safetensors`, `.npy` or `.npz`, or else a folder. A folder is
            made if need be, and keeps all but its previous weights.
        max_shard_size: For a folder: the most bytes of tensors in one file, such as "5GB".
        metadata: Strings for the header of safetensors. "format" is "pt" unless it is given.
        stream: The save follows its earlier work. By default the frameworks' current streams.
        route: Forces a route, to measure or debug.
        cache: "keep" leaves the files in the page cache.
        engine: By default `default_engine()`.
    """
    name = path_bytes(path)
    named = tensors_of(tensors)
    if named is None:
        if not name.lower().endswith(b".npy"):
            raise wrong_type("what is saved, but for a .npy file,", "a dict or a module", tensors)
        named = {"array": tensors}
    if not isinstance(metadata, Mapping | None):
        raise wrong_type("metadata", "a dict of strings", metadata)
    strings = {
        text(key, "a key of the metadata"): text(value, f"the metadata under {key!r}")
        for key, value in (metadata or {}).items()
    }
    limit = None if max_shard_size is None else size(max_shard_size, "max_shard_size")

    views = {
        text(key, "a tensor's name"): _buffers.values(value, f"the tensor {key!r}", stream)
        for key, value in named.items()
    }
    writes = [(key, it.dtype, it.shape, it.region, it.numpy_type) for key, it in views.items()]
    options = core_options(stream_for(list(views.values()), stream), route, cache)
    return finished(_core.save(name, writes, limit, strings, options, core_engine(engine)))
