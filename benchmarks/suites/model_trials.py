"""The trials of models.py. They run in a worker, and check the bytes after the clock stops."""

import importlib
import json
import mmap
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from harness.synthetic import Model, Tensors
from harness.timing import gpu_memory_peak, timed
from harness.worker import Values
from suites.loaders import HEADRACE, Contender


def load(contender: Contender, model: Model, device: str, iterate: bool = False) -> Values:
    """With `iterate`, each tensor is copied into a parameter that exists already."""
    library = importlib.import_module(contender.library)
    tensors = model.zeros(device) if iterate else {}
    with mock.patch.dict(os.environ, contender.environment), ExitStack() as stack:
        reports = stack.enter_context(library.record()) if contender.library == "headrace" else []
        with timed(model.size, device) as values:
            if iterate:
                for name, tensor in contender.read(model, device, True):
                    tensors[name].copy_(tensor)
            else:
                tensors.update(contender.read(model, device, False))
    if moved := sum(sum(report.routes.values()) for report in reports):
        values["cached_share"] = sum(report.cached_bytes for report in reports) / moved
    model.check(tensors, device, contender.dtype)
    return values


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fdatasync(file.fileno())  # Dirty pages cannot be dropped.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_cold(model: Model) -> None:
    for path in model.files:
        evict(Path(path))


def load_cold(contender: Contender, model: Model, device: str) -> Values:
    make_cold(model)
    return load(contender, model, device)


def tensors_in(content: torch.Tensor) -> Tensors:
    length = int.from_bytes(content[:8].cpu().numpy().tobytes(), "little")
    header = json.loads(content[8 : 8 + length].cpu().numpy().tobytes())
    header.pop("__metadata__", None)
    data = content[8 + length :]
    return {
        name: data[slice(*entry["data_offsets"])].view(torch.bfloat16).view(entry["shape"])
        for name, entry in header.items()
    }


def raw_read(model: Model, device: str) -> Values:
    import headrace as hr

    sizes = {path: Path(path).stat().st_size for path in model.files}
    buffers = {path: torch.zeros(n, dtype=torch.uint8, device=device) for path, n in sizes.items()}
    with timed(sum(sizes.values()), device) as values, ExitStack() as stack:
        files = {path: stack.enter_context(hr.File(path)) for path in buffers}
        for transfer in [files[path].read_async(buffers[path], offset=0) for path in buffers]:
            transfer.wait()
    tensors = {name: t for content in buffers.values() for name, t in tensors_in(content).items()}
    model.check(tensors, device, torch.bfloat16)
    return values


def load_replicas(model: Model, device: str, devices: list[str] | None, one_read: bool) -> Values:
    """Without `devices`, every GPU gets a replica."""
    import headrace as hr

    gpus = [] if device == "cpu" else [f"cuda:{number}" for number in range(hr.gpu_count())]
    devices = devices or gpus or [device]
    load_to = partial(hr.load, model.folder, framework="torch")
    with timed(model.size * len(devices), device) as values:
        replicas = load_to(device=devices) if one_read else [load_to(device=it) for it in devices]
    for replica in replicas:
        model.check({name: it.to(device) for name, it in replica.items()}, device, torch.bfloat16)
    return values


def save(model: Model, device: str, shard_size: str = "5GB") -> Values:
    import headrace as hr

    tensors = model.tensors(device)
    shutil.rmtree(model.folder, ignore_errors=True)
    model.folder.mkdir()
    with timed(model.size, device) as values:
        hr.save(tensors, model.folder, max_shard_size=shard_size, compress=model.is_compressed)
    return values


def save_and_cache(model: Model, device: str, shard_size: str) -> Values:
    save(model, device, shard_size)
    return load(HEADRACE, model, device)


def gpu_memory(model: Model, device: str) -> Values:
    """The peak beyond the tensors, less what PyTorch's allocator holds but has not handed out."""
    with gpu_memory_peak(device) as peak:
        tensors = dict(HEADRACE.read(model, device, False))
    outside = peak["device_bytes"] - torch.cuda.max_memory_reserved()
    inside = torch.cuda.max_memory_allocated() - model.size
    model.check(tensors, device, torch.bfloat16)
    return {"device_bytes": outside + inside, "from_torch_bytes": inside}


def gpu_memory_to_save(model: Model, device: str) -> Values:
    import headrace as hr

    tensors = model.tensors(device)
    torch.cuda.empty_cache()  # A save that took memory from PyTorch's cache would hide it.
    with gpu_memory_peak(device) as peak:
        hr.save(tensors, model.folder, compress=model.is_compressed)
    model.check(hr.load(model.folder, device=device, framework="torch"), device, torch.bfloat16)
    return peak


def direct(path: Path, size: int, call: Callable[[int, list[mmap.mmap], int], int]) -> Values:
    """The disk's own throughput, with the settings of `headrace bench`."""
    threads, step = 16, 4 << 20
    step = min(step, size // mmap.PAGESIZE * mmap.PAGESIZE)
    size -= size % step
    offsets = iter(range(0, size, step))
    buffers = [mmap.mmap(-1, step, flags=mmap.MAP_PRIVATE) for _ in range(threads)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(step))

    def work(buffer: mmap.mmap) -> None:
        for offset in offsets:
            if call(descriptor, [buffer], offset) != step:
                raise OSError(f"a short transfer at byte {offset} of {path}")

    with ExitStack() as stack:
        descriptor = os.open(path, os.O_RDWR | os.O_DIRECT)
        stack.callback(os.close, descriptor)
        with timed(size, "cpu") as values, ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, buffers))
            os.fdatasync(descriptor)
    return values


def disk_read(model: Model) -> Values:
    make_cold(model)
    (path,) = map(Path, model.files)
    return direct(path, path.stat().st_size, os.preadv)


def disk_write(model: Model) -> Values:
    path = model.folder.with_suffix(".limit")
    path.unlink(missing_ok=True)
    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, model.size)
    return direct(path, model.size, os.pwritev)
