"""Reads a cached Zarr array and an HDF5 one into the device, beside tensorstore and h5py."""

import math
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.bench import Bench, Job, Peer
from harness.timing import timed
from harness.worker import Values

ROUNDS = 3
CHUNK = (16, 128, 128)
"""1 MiB of float32."""


@dataclass(frozen=True)
class Field:
    """Noise that is rounded as measurements are, and so shrinks to about half."""

    path: Path
    shape: tuple[int, int, int]
    device: str

    @property
    def size(self) -> int:
        return 4 * math.prod(self.shape)

    def slabs(self, device: str = "cpu") -> Iterator[tuple[int, torch.Tensor]]:
        """The rows of each chunk along the first axis, and the first one's number."""
        noise = torch.randn(CHUNK[0], *self.shape[1:], generator=torch.Generator().manual_seed(0))
        noise = ((noise * 256).round() / 256).to(device)
        return ((row, noise + row // CHUNK[0]) for row in range(0, self.shape[0], CHUNK[0]))

    def check(self, tensor: torch.Tensor) -> None:
        for row, slab in self.slabs(self.device):
            if not torch.equal(tensor[row : row + len(slab)], slab):
                raise ValueError("wrong values in the array")


def create_zarr(data: Field) -> Values:
    import zarr

    array = zarr.create_array(
        data.path, shape=data.shape, chunks=CHUNK, dtype="f4", compressors=zarr.codecs.ZstdCodec()
    )
    for row, slab in data.slabs():
        array[row : row + len(slab)] = slab.numpy()
    return {}


def create_hdf5(data: Field) -> Values:
    """h5py would compress on one thread."""
    import h5py

    def compressed(slab: Any, corner: tuple[int, int]) -> bytes:
        y, x = corner
        return zlib.compress(slab[:, y : y + CHUNK[1], x : x + CHUNK[2]].tobytes(), 1)

    corners = [
        (y, x) for y in range(0, data.shape[1], CHUNK[1]) for x in range(0, data.shape[2], CHUNK[2])
    ]
    with h5py.File(data.path, "w") as file, ThreadPoolExecutor() as pool:
        dataset = file.create_dataset("x", data.shape, "f4", chunks=CHUNK, compression="gzip")
        for row, slab in data.slabs():
            chunks = pool.map(partial(compressed, slab.numpy()), corners)
            for corner, chunk in zip(corners, chunks, strict=True):
                dataset.id.write_direct_chunk((row, *corner), chunk)
    return {}


def with_headrace(data: Field) -> Values:
    import headrace as hr

    array = hr.open_array(data.path)
    with timed(data.size, data.device) as values:
        tensor = array.read(device=data.device, framework="torch")
    data.check(tensor)
    return values


def _staging(data: Field) -> torch.Tensor:
    """A peer's pinned memory is made and touched before the clock starts."""
    return torch.zeros(data.shape, pin_memory=data.device != "cpu")


def with_tensorstore(data: Field, is_pinned: bool) -> Values:
    import tensorstore

    threads = {"limit": len(os.sched_getaffinity(0))}
    context = tensorstore.Context(
        {"data_copy_concurrency": threads, "file_io_concurrency": threads}
    )
    place = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(data.path)}}
    array = tensorstore.open(place, context=context).result()
    if is_pinned:
        host = _staging(data)
        view = tensorstore.array(host.numpy(), copy=False, write=True, context=context)
    with timed(data.size, data.device) as values:
        if is_pinned:
            view.write(array).result()
        else:
            host = torch.from_numpy(array.read().result())
        tensor = host.to(data.device)
    data.check(tensor)
    return values


def with_h5py(data: Field) -> Values:
    import h5py

    host = _staging(data)
    with h5py.File(data.path) as file, timed(data.size, data.device) as values:
        file["x"].read_direct(host.numpy())
        tensor = host.to(data.device)
    data.check(tensor)
    return values


def _field(bench: Bench, name: str, slabs: int) -> Field:
    side = 128 if bench.options.quick else 1024
    return Field(
        bench.tmpfs / name, (CHUNK[0] * math.ceil(slabs * bench.scale), side, side), bench.device
    )


def zarr(bench: Bench) -> None:
    data = _field(bench, "field.zarr", 32)
    bench.run(Job("create", partial(create_zarr, data), timeout=60))
    ours = Job("headrace", partial(with_headrace, data))
    peers = [
        Peer(
            f"tensorstore, {memory} memory",
            partial(with_tensorstore, data, memory == "pinned"),
            "tensorstore",
        )
        for memory in ("pageable", "pinned")
    ]
    bench.warm_up(ours)
    bench.in_turns(dict.fromkeys([ours, *peers], ROUNDS))
    bench.speedup("read / tensorstore and a copy", ours, *peers, target=">= 1.5")


def hdf5(bench: Bench) -> None:
    data = _field(bench, "field.h5", 16)
    bench.run(Job("create", partial(create_hdf5, data), timeout=60))
    ours = Job("headrace", partial(with_headrace, data))
    peer = Peer("h5py", partial(with_h5py, data), "h5py")
    bench.warm_up(ours)
    bench.in_turns({ours: ROUNDS, peer: 2})
    bench.speedup("read / h5py and a copy", ours, peer, target=">= 5")
