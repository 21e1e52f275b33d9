"""The trials of matmul.py. They run in a worker, and check the result against float64."""

import ctypes
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch

from harness.timing import gpu_memory_peak, timed
from harness.worker import Values

BLOCK_ELEMENTS = 1 << 27


@dataclass(frozen=True)
class Matrix:
    """Random float32 in a `.npy` file. The seed gives the same values without the file."""

    path: Path
    shape: tuple[int, ...]
    seed: int

    @property
    def size(self) -> int:
        return 4 * math.prod(self.shape)

    def blocks(self, device: str) -> Iterator[torch.Tensor]:
        generator = torch.Generator(device).manual_seed(self.seed)
        rows, *rest = self.shape
        height = max(1, BLOCK_ELEMENTS // math.prod(rest))
        for first in range(0, rows, height):
            shape = (min(height, rows - first), *rest)
            yield torch.randn(shape, generator=generator, device=device)

    def values(self, device: str) -> torch.Tensor:
        return torch.cat(list(self.blocks(device)))


@dataclass(frozen=True)
class Matmul:
    a: Matrix
    b: Matrix
    device: str
    memory_limit: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.a.shape[0], *self.b.shape[1:])


def create(matrix: Matrix, device: str) -> Values:
    import headrace as hr

    offset = numpy.lib.format.open_memmap(matrix.path, "w+", "float32", matrix.shape).offset
    with hr.File(matrix.path, "r+") as file, timed(matrix.size, device) as values:
        for block in matrix.blocks(device):
            offset += file.write(block, offset=offset).bytes
    return values


@functools.cache
def reference(matmul: Matmul) -> torch.Tensor:
    right = matmul.b.values(matmul.device).double()
    return torch.cat([(rows.double() @ right).float() for rows in matmul.a.blocks(matmul.device)])


def check(matmul: Matmul, result: torch.Tensor) -> None:
    """Sums of n normal terms in float32 err by well under 16 n epsilons. In TF32 they err more."""
    tolerance = 16 * matmul.a.shape[1] * torch.finfo(torch.float32).eps
    for ours, exact in zip(result.split(2048), reference(matmul).split(2048), strict=True):
        if not (error := (ours.to(matmul.device) - exact).abs().max()) <= tolerance:
            raise ValueError(f"wrong values: an error of {error:.3g}, above {tolerance:.3g}")


@contextmanager
def timed_matmul(matmul: Matmul) -> Iterator[Values]:
    with timed(matmul.a.size + matmul.b.size, matmul.device) as values:
        yield values
    operations = 2 * math.prod(matmul.shape) * matmul.a.shape[1]
    values["operations_per_second"] = operations / values["seconds"]


@functools.cache
def _host_array(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(numpy.empty(shape, "float32"))


def touched(shape: tuple[int, ...]) -> torch.Tensor:
    """Pageable memory, as NumPy allocates it, with no right value in it."""
    return _host_array(shape).fill_(math.nan)


def _multiply(matmul: Matmul, out: Any) -> Values:
    import headrace as hr

    paths = matmul.a.path, matmul.b.path
    with timed_matmul(matmul) as values:
        report = hr.matmul(*paths, out, device=matmul.device, memory_limit=matmul.memory_limit)
    for name in ("read_seconds", "arithmetic_seconds", "write_seconds", "read_bytes"):
        values[name] = getattr(report, name)
    values["cached_share"] = report.cached_bytes / report.read_bytes
    limits = ("storage", "link", "arithmetic")
    return values | {f"limited_by_{limit}": report.limit == limit for limit in limits}


def into_array(matmul: Matmul) -> Values:
    out = touched(matmul.shape)
    values = _multiply(matmul, out.numpy())
    check(matmul, out)
    return values


def into_file(matmul: Matmul, path: Path) -> Values:
    import headrace as hr

    values = _multiply(matmul, path)
    check(matmul, hr.load(path, device=matmul.device, framework="torch"))
    path.unlink()
    return values


def peak_memory(matmul: Matmul) -> Values:
    """As a process's first matmul, so that all that Headrace and cuBLAS take counts."""
    if matmul.device == "cpu":
        return into_array(matmul)
    out = touched(matmul.shape)
    with gpu_memory_peak(matmul.device) as peak:
        values = _multiply(matmul, out.numpy())
    check(matmul, out)
    return peak | {"host_bytes": values["host_bytes"]}


def resident(matmul: Matmul) -> Values:
    """cuBLAS, or PyTorch's BLAS on the host, with all three matrices in the device's memory."""
    torch.set_float32_matmul_precision("highest")
    a, b = matmul.a.values(matmul.device), matmul.b.values(matmul.device)
    out = torch.full(matmul.shape, math.nan, device=matmul.device)
    with timed_matmul(matmul) as values:
        torch.matmul(a, b, out=out)
    check(matmul, out)
    return values


def raw_read(matrix: Matrix, device: str) -> Values:
    import headrace as hr

    memory = torch.zeros(matrix.shape, device=device)
    header = matrix.path.stat().st_size - matrix.size
    with timed(matrix.size, device) as values, hr.File(matrix.path) as file:
        file.read(memory, offset=header)
    first = 0
    for block in matrix.blocks(device):
        if not torch.equal(memory[first : first + len(block)], block):
            raise ValueError("wrong bytes")
        first += len(block)
    return values


@functools.cache
def _pinned(matmul: Matmul) -> list[torch.Tensor]:
    import headrace as hr

    shapes = matmul.a.shape, matmul.b.shape, matmul.shape
    a, b, out = (torch.from_numpy(hr.empty(shape, memory="pinned").numpy()) for shape in shapes)
    return [
        a.copy_(matmul.a.values(matmul.device)),
        b.copy_(matmul.b.values(matmul.device)),
        out,
    ]


def _call(name: str, *arguments: object) -> None:
    """In the cuBLAS that PyTorch has loaded."""
    library = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}")
    if status := getattr(library, name)(*arguments):
        raise RuntimeError(f"{name} gave the status {status}")


@functools.lru_cache(maxsize=1)
def _xt_handle(gpu: int, block: int | None) -> ctypes.c_void_p:
    """Kept, so that a second round finds the handle's memory allocated."""
    handle = ctypes.c_void_p()
    _call("cublasXtCreate", ctypes.byref(handle))
    _call("cublasXtDeviceSelect", handle, 1, (ctypes.c_int * 1)(gpu))
    if block:
        _call("cublasXtSetBlockDim", handle, block)
    return handle


def cublas_xt(matmul: Matmul, block: int | None) -> Values:
    """From pinned memory into pinned memory, and with no memory limit: its best case."""
    reference(matmul)
    a, b, out = _pinned(matmul)
    out.fill_(math.nan)
    handle = _xt_handle(torch.cuda.current_device(), block)
    rows, depth, columns = map(ctypes.c_size_t, (*matmul.a.shape, matmul.b.shape[1]))
    left, right, sums = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (a, b, out))
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    # In Fortran order, the factors are swapped.
    factors = (right, columns, left, depth)
    with timed_matmul(matmul) as values:
        _call(
            "cublasXtSgemm", handle, 0, 0, columns, rows, depth, one, *factors, zero, sums, columns
        )
    check(matmul, out)
    return values
