"""Work of any size on compressed files, PyTorch's files, checkpoints, offloads and arrays.

A workload takes a count and a device, and puts its files in a folder or on a server. It returns a
function that does the work once and checks each byte. Threads may share that function.
"""

import itertools
import subprocess
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import zarr
from machine import HAS_REAL_GPU
from parts import in_parts
from places import to_numpy
from processes import HEADRACE
from references import assert_same

import headrace as hr
from headrace.torch import offload
from headrace.torch.checkpoint import Reader, Writer

COUNTS = {}
"""For each workload, a count that takes some milliseconds."""


def workload(count):
    def register(function):
        COUNTS[function] = count
        return function

    return register


def matrix(rows, columns=16):
    return np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)


def by_name(rows):
    return {f"layers.{number}.weight": row for number, row in enumerate(rows)}


def assert_rows(tensors, rows):
    assert_same(np.stack([to_numpy(tensors[name]) for name in by_name(rows)]), rows)


def for_torch(device):
    """PyTorch cannot use the fake GPU."""
    return device if HAS_REAL_GPU else "cpu"


def save_and_load(folder, rows, device, save=hr.save, **options):
    tensors = {name: hr.to_device(row, device) for name, row in by_name(rows).items()}

    def run():
        with tempfile.TemporaryDirectory(dir=folder) as path:
            save(tensors, path, compress=True, **options)
            assert_rows(hr.load(path, device=device), rows)

    return run


@workload(100)
def compressed_tensors(count, device, folder, _):
    return save_and_load(folder, matrix(count), device)


@workload(10)
def compressed_shards(count, device, folder, _):
    def save(*arguments, **options):
        hr.save_async(*arguments, **options).wait()

    return save_and_load(folder, matrix(count), device, save, max_shard_size=1)


@workload(2)
def compressed_blocks(count, device, folder, _):
    return save_and_load(folder, matrix(1, count << 16), device)


@workload(40)
def compressed_rows(count, device, folder, _):
    """A row costs the decoding of its block, so the smallest count fills one."""
    rows, order = matrix(count, 1 << 13), np.random.default_rng(0).permutation(count)
    hr.save({"rows": rows}, folder / "rows.hrz")
    return lambda: assert_same(
        hr.open_array(folder / "rows.hrz").read(order, device=device).numpy(), rows[order]
    )


@workload(3)
def shards_behind_urls(count, device, folder, web):
    rows = matrix(count)
    hr.save(by_name(rows), folder, compress=True, max_shard_size=1)
    url = web.put_folder(folder.name, folder)
    return lambda: assert_rows(hr.load(url, device=device), rows)


@workload(100)
def pytorch_tensors(count, device, folder, _):
    rows = matrix(count)
    torch.save(by_name(map(torch.tensor, rows)), folder / "m.pt")
    return lambda: assert_rows(hr.load(folder / "m.pt", device=device), rows)


@workload(100)
def pytorch_views(count, device, folder, _):
    """Each overlaps the next."""
    rows = matrix(count + 1)
    views = torch.tensor(rows).unfold(0, 2, 1)
    torch.save(by_name(views), folder / "m.pt")
    return lambda: assert_rows(
        hr.load(folder / "m.pt", framework="torch", device=for_torch(device)), views.numpy()
    )


@workload(200)
def pytorch_values(count, device, folder, _):
    log = [{"step": step, "loss": step / 7, "tags": ("a", str(step))} for step in range(count)]
    torch.save({"log": log, "w": torch.ones(1)}, folder / "m.pt")

    def run():
        is_right = hr.load(folder / "m.pt", device=device)["log"] == log
        assert is_right

    return run


@workload(100)
def converted_tensors(count, device, folder, _):
    rows = matrix(count)
    torch.save(by_name(map(torch.tensor, rows)), folder / "m.pt")

    def run():
        with tempfile.TemporaryDirectory(dir=folder) as name:
            paths = [folder / "m.pt", Path(name, "m.hrz")]
            for command in "convert", "diff":
                subprocess.run([HEADRACE, command, *paths], check=True, capture_output=True)
            assert_rows(hr.load(paths[1], device=device), rows)

    return run


@workload(100)
def copied_buffers(count, device, *_):
    rows = matrix(count)

    def run():
        there = [hr.empty(row.shape, "int32", device=device) for row in rows]
        back = np.zeros_like(rows)
        hr.copy(there, list(rows))
        hr.copy(list(back), there)
        assert_same(back, rows)

    return run


@workload(10)
def patched_tensors(count, device, folder, _):
    rows = matrix(count, 1 << 14)
    torch.save(by_name(map(torch.tensor, rows)), folder / "m.pt")

    def run():
        module = torch.nn.Module()
        with hr.patch():
            loaded = torch.load(folder / "m.pt", map_location=for_torch(device))
            for number, tensor in enumerate(loaded.values()):
                module.register_buffer(str(number), tensor)
            module.cpu().to(for_torch(device))
        assert_rows(by_name(module.buffers()), rows)

    return run


@workload(25)
def offloaded_layers(count, device, folder, _):
    """Each layer rotates its input by its own number of places."""
    width, there = 128, for_torch(device)
    layers = (torch.eye(width).roll(number, 0) for number in range(count))
    hr.save({f"{n}.weight": layer for n, layer in enumerate(layers)}, folder, compress=True)
    start = torch.arange(width, dtype=torch.float32)

    def run():
        model = torch.nn.Sequential(
            *(torch.nn.Linear(width, width, bias=False, device="meta") for _ in range(count))
        )
        with offload(model, folder, device=there, memory_limit="256KiB"), torch.no_grad():
            for _ in range(2):
                assert torch.equal(model(start.to(there)).cpu(), start.roll(sum(range(count))))

    return run


@workload(20)
def checkpoint_tensors(count, device, folder, _):
    rows = matrix(count)
    state = by_name(torch.tensor(row, device=for_torch(device)) for row in rows)

    def run():
        loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        with tempfile.TemporaryDirectory(dir=folder) as path:
            dcp.save(state, storage_writer=Writer(path, compress=True), no_dist=True)
            dcp.load(loaded, storage_reader=Reader(path), no_dist=True)
        assert_rows(loaded, rows)

    return run


@workload(10)
def checkpoint_parts(count, device, folder, _):
    rows = matrix(count)
    state = {"w": in_parts(torch.tensor(rows), range(1, count), [5])}
    for name, writer in {"ours": Writer, "theirs": dcp.FileSystemWriter}.items():
        dcp.save(state, storage_writer=writer(folder / name), no_dist=True)

    def run():
        for name in "ours", "theirs":
            assert_same(hr.load(folder / name, device=device)["w"].numpy(), rows)

    return run


def read_and_train(path, rows, device):
    """It reads the array whole, begins an epoch and drops it, and then takes a whole one."""

    def run():
        array = hr.open_array(path)
        assert_same(array.read(device=device).numpy(), rows)
        loader = hr.batches(array, 16, shuffle=True, with_rows=True, device=device)
        next(iter(loader))
        order, batches = zip(*loader, strict=True)
        order = list(itertools.chain(*order))
        assert_same(np.sort(order), np.arange(len(rows)))
        assert_same(np.concatenate([batch.numpy() for batch in batches]), rows[order])

    return run


@workload(1000)
def array_rows(count, device, folder, _):
    np.save(folder / "rows.npy", matrix(count))
    return read_and_train(folder / "rows.npy", matrix(count), device)


@workload(30)
def array_files(count, device, folder, _):
    rows = matrix(4 * count)
    for number, part in enumerate(np.split(rows, count)):
        np.save(folder / f"{number}.npy", part)
    return read_and_train(folder / "*.npy", rows, device)


@workload(10)
def zarr_chunks(count, device, folder, _):
    rows = matrix(4 * count)
    zarr.create_array(folder, data=rows, chunks=(4, 16))
    return read_and_train(folder, rows, device)


@workload(4)
def zarr_shards(count, device, folder, _):
    rows = matrix(8 * count)
    zarr.create_array(folder, data=rows, chunks=(4, 8), shards=(8, 16))
    return read_and_train(folder, rows, device)


@workload(100)
def hdf5_chunks(count, device, folder, _):
    rows = matrix(2 * count)
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("rows", data=rows, chunks=(4, 8), compression="gzip")
    return read_and_train(folder / "rows.h5", rows, device)
