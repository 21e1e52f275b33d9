"""Between tensors and `bytes`. A file in memory lets them take the same way as any other."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from headrace._io.file import File
from headrace.safetensors._errors import SafetensorError
from headrace.safetensors._open import safe_open
from headrace.safetensors._writer import Writer


def to_bytes(writer: Writer) -> bytes:
    with _memory_file() as file:
        writer.write(file)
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
    descriptor = os.memfd_create("headrace")
    try:
        with File(f"/proc/self/fd/{descriptor}", "r+") as file:
            yield file
    finally:
        os.close(descriptor)
