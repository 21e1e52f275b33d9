"""Opens one safetensors file, and lists it as it is stored."""

import contextlib
import errno
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from headrace import _core
from headrace._arguments import Path, path_bytes, text
from headrace._errors import FormatError
from headrace._models.inspect import open_model
from headrace._models.wanted import Form, Wanted
from headrace.safetensors._errors import SafetensorError, raising

_ATTEMPTS = 100
_LENGTH_SIZE = 8


@dataclass(frozen=True)
class Contents:
    path: str
    model: _core.Model
    forms: Wanted
    """In the order of the data."""
    offsets: dict[str, int]
    metadata: dict[str, str] | None

    def form(self, name: str) -> Form:
        if text(name, "a tensor's name") not in self.forms:
            raise SafetensorError(f"{self.path!r} does not contain the tensor {name!r}")
        return self.forms[name]


@contextlib.contextmanager
def opened(filename: Path) -> Iterator[tuple[Contents, int]]:
    """The contents, and for the length of the block a descriptor of the very same file."""
    path = os.fsdecode(_core.local_path(path_bytes(filename)))
    for _ in range(_ATTEMPTS):
        with _descriptor_of(path) as descriptor:
            with raising(SafetensorError, instead_of=(FormatError,)):
                model = open_model(path, None)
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
    """The model has checked the header, but tells neither offsets nor the metadata as stored."""
    if model.format() != "safetensors" or model.files() != [path_bytes(path)]:
        raise SafetensorError(f"{path!r} is not a safetensors file. Use headrace.load for it.")
    size = int.from_bytes(os.pread(descriptor, _LENGTH_SIZE, 0), "little")
    entries = json.loads(os.pread(descriptor, size, _LENGTH_SIZE))
    metadata = entries.pop("__metadata__", None)
    names = sorted(entries, key=lambda name: entries[name]["data_offsets"])
    forms = model.forms(False, Form)
    offsets = {name: _LENGTH_SIZE + size + entries[name]["data_offsets"][0] for name in names}
    return Contents(path, model, {name: forms[name] for name in names}, offsets, metadata)
