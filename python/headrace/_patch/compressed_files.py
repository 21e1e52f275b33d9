"""Finds a compressed model for a library that looks only for safetensors files."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath

from headrace import _core
from headrace._arguments import path_bytes

Fetch = Callable[[str], str]
"""Gives the local path of one of a model's files, by the library's own means, or an `OSError`."""


def is_compressed(path: object) -> bool:
    """Whether it is the path of an .hrz file, or of an index of those."""
    name = PurePath(path).name if isinstance(path, str | os.PathLike) else ""
    return name.endswith(".hrz") or (".hrz.index." in name and name.endswith(".json"))


def plain_names(stem: str, variant: str | None) -> list[str]:
    """What the libraries call a model's one file, and its index."""
    infix = f".{variant}" if variant else ""
    return [f"{stem}{infix}.safetensors", f"{stem}.safetensors.index{infix}.json"]


def first_found(names: Iterable[str], fetch: Fetch) -> str | None:
    for name in names:
        with contextlib.suppress(OSError):
            return fetch(name)
    return None


def fetch_compressed(names: Sequence[str], fetch: Fetch) -> str | None:
    """The compressed form of the first of these plain names that has one. An index gets its shards.

    A library takes the path for that of a single file, and Headrace opens it as the whole model.
    """
    compressed = [name for name in map(_core.compressed_name, names) if name not in names]
    if (path := first_found(compressed, fetch)) is None:
        return None
    folder = PurePath(compressed[0]).parent
    for shard in sorted({*(_core.shards_by_tensor(path_bytes(path)) or {}).values()}):
        fetch(str(folder / shard))
    return path
