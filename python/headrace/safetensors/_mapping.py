"""PyTorch tensors that lie in a private mapping of their file, and are read when touched."""

import ctypes
import functools
import mmap
import os
import weakref
from typing import Any

from headrace._core import TensorSpec
from headrace._memory.dtypes import DLPACK

# Without it, a writable mapping larger than memory is refused. Python names it from 3.13.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_MAP_FAILED = ctypes.c_void_p(-1).value


class Mapping:
    """It lasts as long as any of its tensors. Writing to them leaves the file alone."""

    def __init__(self, descriptor: int, path: str) -> None:
        import torch

        self._torch = torch
        self._memory = _map(descriptor, path)

    def tensor(self, spec: TensorSpec) -> Any | None:
        """None for one that is empty, packed or misaligned, or of a type that PyTorch lacks."""
        dtype = getattr(self._torch, spec.dtype, None) if spec.dtype in DLPACK else None
        if dtype is None or not spec.nbytes or spec.offset % dtype.itemsize:
            return None
        count = spec.nbytes // dtype.itemsize
        flat = self._torch.frombuffer(self._memory, dtype=dtype, count=count, offset=spec.offset)
        return flat.view(spec.shape)


def _map(descriptor: int, path: str) -> memoryview:
    # `mmap.mmap` keeps a descriptor, so the tensors of a thousand files would use them all up.
    size = os.fstat(descriptor).st_size
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
    address = _libc().mmap(None, size, access, flags, descriptor, 0)
    if address == _MAP_FAILED:
        number = ctypes.get_errno()
        raise OSError(number, f'{os.strerror(number)}. Try backend="pread"', path)
    memory = (ctypes.c_ubyte * size).from_address(address)
    unmap = weakref.finalize(memory, _libc().munmap, address, size)
    unmap.atexit = False  # Other exit handlers may still use the tensors.
    return memoryview(memory)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    region = (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = (*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = region
    return libc
