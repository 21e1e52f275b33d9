"""Writes tensors as one safetensors file."""

import os
import pathlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from headrace._arguments import HOST, Path, local_path_bytes, metadata_strings, text, wrong_type
from headrace._errors import UnsupportedError
from headrace._io.extents import Extent, write_extents
from headrace._io.file import File
from headrace._memory import buffers
from headrace._memory.frameworks import framework_of
from headrace.safetensors._errors import SafetensorError
from headrace.safetensors._header import lay_out
from headrace.safetensors._replacement import replacing


class Writer:
    """Making one checks all that is to be stored, so that a refusal comes before any file."""

    def __init__(self, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None) -> None:
        if not isinstance(tensors, Mapping):
            raise wrong_type("what is saved", "a dict", tensors)
        self._tensors = {text(key, "a tensor's name"): _dense(key, tensors[key]) for key in tensors}
        self._views = {
            name: buffers.source(tensor, f"the tensor {name!r}")
            for name, tensor in self._tensors.items()
        }
        strings = None if metadata is None else metadata_strings(metadata)
        self._header, self._offsets = lay_out(self._views, strings)

    def write(self, file: File) -> None:
        by_device = defaultdict(list, {HOST: [Extent(file, 0, len(self._header), self._header)]})
        for name, offset in self._offsets.items():
            view = self._views[name]
            if view.nbytes:
                extent = Extent(file, offset, view.nbytes, self._tensors[name])
                by_device[view.device].append(extent)
        for extents in by_device.values():
            write_extents(extents).wait()

    def save(self, filename: Path) -> None:
        path = os.fsdecode(local_path_bytes(filename))
        try:
            with replacing(pathlib.Path(path)) as file:
                self.write(file)
        except OSError as error:
            failure = SafetensorError(f"cannot save {path!r}: {error.strerror or error}")
            failure.path = path
            raise failure from error


def _dense(name: str, tensor: object) -> object:
    framework = framework_of(tensor)
    if framework is None:
        raise wrong_type(f"the value under {name!r}", "a tensor or an array", tensor)
    try:
        return framework.dense(tensor)
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot save the tensor {name!r}: {error}") from None
