"""Saves tensors with the original's bytes, and loads them from `bytes`."""

import contextlib
import os
import pathlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from headrace import _core
from headrace._arguments import HOST, Path, metadata_strings, path_bytes, text, wrong_type
from headrace._errors import ArgumentError, UnsupportedError
from headrace._io.extents import Extent, write_extents
from headrace._io.file import File
from headrace._memory import buffers
from headrace._memory.frameworks import framework_of
from headrace._models.save import write_of
from headrace.safetensors._errors import SafetensorError, raising
from headrace.safetensors._open import safe_open

Metadata = Mapping[str, str] | None


def to_file(tensors: Mapping[str, Any], metadata: Metadata, filename: Path) -> None:
    """Like the original's save, it survives a kill but not a power cut, and waits for no disk."""
    path = os.fsdecode(_core.without_secrets(path_bytes(filename)))
    try:
        with File(filename, "replace") as file:
            _write(tensors, metadata, file, path)
            file._open().commit_without_sync()
            file.close()
    except OSError as error:
        failure = SafetensorError(f"cannot save {path!r}: {error.strerror or error}")
        failure.path = path
        raise failure from error


def to_bytes(tensors: Mapping[str, Any], metadata: Metadata) -> bytes:
    with _memory_file() as file:
        _write(tensors, metadata, file, "<bytes>")
        return pathlib.Path(file.path).read_bytes()


def from_bytes(data: bytes, framework: str) -> dict[str, Any]:
    with _memory_file() as file:
        file.write(data)
        try:
            with safe_open(file.path, framework, backend="pread") as tensors:
                return tensors.get_tensors()
        except SafetensorError as error:
            raise SafetensorError(str(error).replace(file.path, "<bytes>")) from None


@contextlib.contextmanager
def _memory_file() -> Iterator[File]:
    """With a file in memory, `bytes` need no reader or writer of their own."""
    descriptor = os.memfd_create("headrace")
    try:
        with File(f"/proc/self/fd/{descriptor}", "r+") as file:
            yield file
    finally:
        os.close(descriptor)


def _write(tensors: Mapping[str, Any], metadata: Metadata, file: File, shown_path: str) -> None:
    if not isinstance(tensors, Mapping):
        raise wrong_type("what is saved", "a dict", tensors)
    dense = {text(name, "a tensor's name"): _dense(name, tensors[name]) for name in tensors}
    views = {name: buffers.source(it, f"the tensor {name!r}") for name, it in dense.items()}
    writes = [write_of(name, view) for name, view in views.items()]
    strings = None if metadata is None else list(metadata_strings(metadata).items())
    with raising(SafetensorError, instead_of=(ArgumentError, UnsupportedError)):
        header, names = _core.safetensors_header(path_bytes(shown_path), writes, strings)

    by_device = defaultdict(list, {HOST: [Extent(file, 0, len(header), header)]})
    offset = len(header)
    for name in names:
        if size := views[name].nbytes:
            by_device[views[name].device].append(Extent(file, offset, size, dense[name]))
            offset += size
    # The devices are written side by side, and each is waited for, even if another fails.
    with contextlib.ExitStack() as waits:
        for extents in by_device.values():
            waits.callback(write_extents(extents).wait)


def _dense(name: str, tensor: object) -> object:
    framework = framework_of(tensor)
    if framework is None:
        raise wrong_type(f"the value under {name!r}", "a tensor or an array", tensor)
    try:
        return framework.dense(tensor)
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot save the tensor {name!r}: {error}") from None
