"""ZipNN's side of codec.py. It rearranges the bytes that it compresses, so it is given copies."""

import ctypes
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from harness.synthetic import Tensors
from harness.worker import Values

# The options of glibc's mallopt.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def _zipnn(**settings: object) -> Any:
    """Its lossy modes ask for `torch.jit.script` at import, which recent PyTorch lacks."""
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        from zipnn import ZipNN
    return ZipNN(**settings)


def compress(weights: Callable[[], Tensors]) -> Values:
    """By default ZipNN leaves a plane raw that shrinks by under 5%. Here any gain is kept."""
    zipnn = _zipnn(input_format="torch", compression_threshold=1)
    size = stored_size = 0
    for name, tensor in weights().items():
        stored = zipnn.compress(tensor.clone())
        if not torch.equal(zipnn.decompress(stored).view(torch.uint8), tensor.view(torch.uint8)):
            raise ValueError(f"wrong bytes in {name}")
        size, stored_size = size + tensor.nbytes, stored_size + len(stored)
    return {"bytes": size, "compression_ratio": size / stored_size}


@cache
def _compressed_pieces(path: Path, piece_size: int) -> list[bytes]:
    zipnn = _zipnn(bytearray_dtype="bfloat16", threads=1)
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(piece_size), b"")
        return [bytes(zipnn.compress(bytearray(piece))) for piece in pieces]


def _keep_one_heap() -> None:
    """Makes malloc serve every thread and size from one heap, which never shrinks."""
    for option, value in ((M_ARENA_MAX, 1), (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
        ctypes.CDLL(None).mallopt(option, value)


def decode(path: Path, piece_size: int, touches_heap: bool) -> Values:
    """ZipNN allocates its results. With `touches_heap`, that costs it no page faults."""
    if touches_heap:
        _keep_one_heap()
    zipnn, pieces = _zipnn(threads=1), _compressed_pieces(path, piece_size)
    size = path.stat().st_size
    if touches_heap:
        bytearray(size + 2 * piece_size)  # It is filled with zeros, and freed at once.
    start = time.perf_counter()
    decoded = [zipnn.decompress(piece) for piece in pieces]
    seconds = time.perf_counter() - start
    with path.open("rb") as file:
        if any(bytes(piece) != file.read(piece_size) for piece in decoded):
            raise ValueError("wrong bytes")
    return {"bytes": size, "seconds": seconds, "compression_ratio": size / sum(map(len, pieces))}
