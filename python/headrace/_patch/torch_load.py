"""Patches `torch.load`. PyTorch still builds the result, and the engine supplies the storages.

Only names that `torch.load` looks up as it runs are replaced. So `from torch import load` is sped
up too, and warnings still point at the caller.
"""

from __future__ import annotations

import functools
import io
import os
import stat
import weakref
from collections.abc import Callable
from typing import IO, Any

from headrace._patch import tally
from headrace._patch.patcher import Patcher, require, untraced

WHAT = "torch.load"
SMALLEST_FILE = 32 << 20
"""Starting the engine takes about as long as PyTorch needs for this much."""

# The file of each open archive, and where in it the archive starts.
_sources: weakref.WeakKeyDictionary[Any, tuple[IO[bytes], int]] = weakref.WeakKeyDictionary()


def patch(patcher: Patcher, serialization: Any) -> None:
    require(serialization, "_load", ["zip_file", "map_location", "overall_storage"])
    require(serialization, "_package_registry")
    patcher.wrap(serialization, "_is_zipfile", _is_zipfile)
    patcher.wrap(require(serialization, "_open_zipfile_reader"), "__init__", _open_archive)
    patcher.wrap(serialization, "_load", functools.partial(untraced, _load))


def _is_zipfile(original: Callable[..., bool], f: Any) -> bool:
    is_zip = original(f)
    if not is_zip and _is_plain(f):
        tally.not_sped_up(WHAT, "the file has the format from before PyTorch 1.6")
    return is_zip


def _open_archive(original: Callable[..., None], opener: Any, name_or_buffer: Any) -> None:
    start = name_or_buffer.tell() if _is_plain(name_or_buffer) else None
    original(opener, name_or_buffer)
    if start is not None:
        _sources[opener.file_like] = name_or_buffer, start


def _is_plain(file: Any) -> bool:
    """Whether it gives its descriptor's bytes, unlike a gzip file or a subclass that decrypts."""
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    return type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)


def _load(
    original: Callable[..., Any], zip_file: Any, map_location: Any, *args: Any, **kwargs: Any
) -> Any:
    is_mapped = kwargs.get("overall_storage") is not None
    file, start = _sources.pop(zip_file, (None, 0))
    if file is None:
        tally.not_sped_up(WHAT, "it was given no plain file")
    elif os.fstat(file.fileno()).st_size - start < SMALLEST_FILE:
        tally.not_sped_up(WHAT, "the file is too small to gain")
    else:
        from headrace._patch.torch_archive import Archive

        with Archive(zip_file, file, start, map_location) as archive:
            # On the host a mapping is read only when touched, and the caller has asked for that.
            if not is_mapped or archive.is_all_for_gpus():
                return original(archive, map_location, *args, **kwargs | {"overall_storage": None})
    return original(zip_file, map_location, *args, **kwargs)
