"""Headrace's back end for torch.distributed.checkpoint beside PyTorch's, on one rank's DTensors."""

import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from harness.bench import Bench, Job, Peer
from harness.synthetic import Model, Tensors, transformer
from harness.timing import pcie, timed
from harness.worker import Values
from suites.checkpoints import pcie_to_host, spoil
from suites.model_trials import disk_write

BackEnd = Callable[[Any], Any]
"""Makes a writer or a reader for a folder."""


def writer(folder: Any) -> Any:
    from headrace.torch.checkpoint import Writer

    return Writer(folder)


def reader(folder: Any) -> Any:
    from headrace.torch.checkpoint import Reader

    return Reader(folder)


@cache
def mesh_on(kind: str) -> Any:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return DeviceMesh.from_group(dist.group.WORLD, kind)


def sharded(tensors: Tensors, device: str) -> dict[str, Any]:
    """They share their memory with `tensors`."""
    mesh = mesh_on(torch.device(device).type)
    return {name: DTensor.from_local(it, mesh, [Shard(0)]) for name, it in tensors.items()}


def load(back_end: BackEnd, model: Model, device: str) -> Values:
    tensors = model.zeros(device)
    state = sharded(tensors, device)
    with timed(model.size, device) as values:
        dcp.load(state, storage_reader=back_end(model.folder))
    model.check(tensors, device, torch.bfloat16)
    return values


def save(back_end: BackEnd, model: Model, device: str) -> Values:
    shutil.rmtree(model.folder, ignore_errors=True)
    state = sharded(model.tensors(device), device)
    with timed(model.size, device) as values:
        dcp.save(state, storage_writer=back_end(model.folder))
    load(reader, model, device)
    return values


def plain_save(model: Model, device: str, files: int) -> Values:
    import headrace as hr

    tensors = model.tensors(device)
    with timed(model.size, device) as values:
        hr.save(tensors, model.folder, max_shard_size=model.size // files)
    spoil(tensors)
    model.check(hr.load(model.folder, into=tensors), device, torch.bfloat16)
    shutil.rmtree(model.folder)
    return values


def background_save(model: Model, device: str, is_nested: bool = False) -> Values:
    """PyTorch logs a call for each top-level key. The nested state has one, and the same names."""
    shutil.rmtree(model.folder, ignore_errors=True)
    tensors = model.tensors(device)
    state = sharded(tensors, device)
    if is_nested:
        state = {"model": {name.removeprefix("model."): it for name, it in state.items()}}
    with timed(model.size, device) as values:
        saving = dcp.async_save(state, storage_writer=writer(model.folder))
    spoil(tensors)
    saving.result()
    load(reader, model, device)
    return values


def _state(bench: Bench, name: str) -> tuple[Model, str]:
    return transformer(bench.tmpfs / name, 16, 1, bench.scale), bench.device


def tmpfs(bench: Bench) -> None:
    """Each back end loads what it has saved. Plain saves show what one file's lock costs."""
    ours, theirs, plain = (_state(bench, name) for name in ("headrace", "torch", "plain"))
    saves = Job("headrace save", partial(save, writer, *ours))
    loads = Job("headrace load", partial(load, reader, *ours))
    writers = {count: partial(dcp.FileSystemWriter, thread_count=count) for count in (8, 16)}
    their_saves = [
        Peer(f"torch save, {count} threads", partial(save, back_end, *theirs), "torch")
        for count, back_end in writers.items()
    ]
    their_load = Peer("torch load", partial(load, dcp.FileSystemReader, *theirs), "torch")
    of_theirs = Job("headrace load, PyTorch's files", partial(load, reader, *theirs))
    in_one = Job("hr.save, one file", partial(plain_save, *plain, 1))
    in_many = Job("hr.save, 16 files", partial(plain_save, *plain, 16))
    bench.start("headrace", "torch")
    bench.in_turns({saves: 3, **dict.fromkeys(their_saves, 1), in_one: 1, in_many: 1})
    bench.in_turns({loads: 5, their_load: 1, of_theirs: 2})
    bench.stop("torch")
    shutil.rmtree(theirs[0].folder, ignore_errors=True)
    bench.speedup("save / torch at its best", saves, *their_saves, target=">= 5")
    bench.speedup("load / torch", loads, their_load)
    if bench.has_gpu:
        limit = Job("PCIe", partial(pcie, ours[0].size, bench.device))
        bench.in_turns({limit: 3})
        bench.speedup("load / PCIe", loads, limit, target=">= 0.8")
    most = max(bench.value(job, key="host_bytes") for job in (saves, loads))
    bench.ratio("host memory of a save or a load / 1 GB", max(most, 1), 1e9, "<= 1")


def pause(bench: Bench) -> None:
    state = _state(bench, "headrace")
    limit = Job("PCIe, to the host", partial(pcie_to_host, *state))
    first = Job("headrace async_save, the first", partial(background_save, *state))
    later = Job("headrace async_save", partial(background_save, *state))
    nested = Job("headrace async_save, nested", partial(background_save, *state, is_nested=True))
    bench.in_turns({first: 1})
    bench.in_turns({limit: 3, later: 3, nested: 3})
    bench.speedup("pause / the bytes over PCIe", limit, later, target="<= 1.1")
    bench.speedup("pause, nested / the bytes over PCIe", limit, nested, target="<= 1.1")


def disk(bench: Bench) -> None:
    """With half the state, since the disk is slow. The load that checks it is slow too."""
    model = transformer(bench.disk / "sharded", 9, 0, bench.scale)
    limit = Job("disk, writing", partial(disk_write, model))
    ours = Job("headrace save", partial(save, writer, model, bench.device))
    bench.in_turns({limit: 2, ours: 2})
    bench.speedup("save / disk", ours, limit, target=">= 0.9")
