"""Opens one safetensors file, or the one that an .hrz file holds, and lists it as it is stored."""

import contextlib
import errno
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from headrace import _core
from headrace._arguments import Path, path_bytes, text
from headrace._core import TensorSpec
from headrace._errors import FormatError
from headrace._io.engine import core_engine
from headrace._io.hub import fetch_file
from headrace.safetensors._errors import SafetensorError, raising

_ATTEMPTS = 100
_LENGTH_SIZE = 8
_HEADER_STARTS = {"safetensors": 0, "hrz": 32}


@dataclass(frozen=True)
class Contents:
    path: str
    model: _core.Model
    specs: dict[str, TensorSpec]
    """In the order of the data."""
    metadata: dict[str, str] | None
    starts: dict[str, int]
    """Of each tensor's plain bytes, counted from the end of the header."""

    def spec(self, name: str) -> TensorSpec:
        if text(name, "a tensor's name") not in self.specs:
            raise SafetensorError(f"{self.path!r} does not contain the tensor {name!r}")
        return self.specs[name]


@contextlib.contextmanager
def opened(filename: Path) -> Iterator[tuple[Contents, int]]:
    """The contents, and for the length of the block a descriptor of the very same file."""
    path = os.fsdecode(_core.local_path(fetch_file(path_bytes(filename))))
    for _ in range(_ATTEMPTS):
        with _descriptor_of(path) as descriptor:
            with raising(SafetensorError, instead_of=(FormatError,)):
                model = _core.Model([path_bytes(path)], core_engine(None))
            # Otherwise a save has replaced the file between the two openings.
            if _leads_to(path, descriptor):
                yield _contents(path, model, descriptor), descriptor
                return
    raise SafetensorError(f"cannot open {path!r}: it was replaced each time that it was opened")


@contextlib.contextmanager
def _descriptor_of(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Or a pipe would wait for a writer.
    try:
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        yield descriptor
    finally:
        os.close(descriptor)


def _leads_to(path: str, descriptor: int) -> bool:
    return os.path.samestat(os.stat(path), os.fstat(descriptor))  # noqa: PTH116


def _contents(path: str, model: _core.Model, descriptor: int) -> Contents:
    """The model has checked the header, but does not tell its metadata as it is stored."""
    start = _HEADER_STARTS.get(model.format())
    if start is None or model.files() != [path_bytes(path)]:
        raise SafetensorError(f"{path!r} is not a safetensors file. Use headrace.load for it.")
    size = int.from_bytes(os.pread(descriptor, _LENGTH_SIZE, start), "little")
    entries = json.loads(os.pread(descriptor, size, start + _LENGTH_SIZE))
    metadata = entries.pop("__metadata__", None)
    starts = {name: entry["data_offsets"][0] for name, entry in entries.items()}
    specs = sorted(map(model.at, model.names()), key=lambda spec: (starts[spec.name], spec.nbytes))
    return Contents(path, model, {spec.name: spec for spec in specs}, metadata, starts)
