"""How long a checkpoint blocks training, beside PyTorch's own ways, with the bytes checked."""

import shutil
import warnings
from dataclasses import replace
from functools import partial

import torch

from harness.bench import Bench, Job, Peer
from harness.synthetic import Model, Tensors, transformer
from harness.timing import timed
from harness.worker import Values


def spoil(tensors: Tensors) -> None:
    """Changes the tensors as the next training step would. A save must not see that."""
    for tensor in tensors.values():
        tensor.zero_()


def pcie_to_host(model: Model, device: str) -> Values:
    source = torch.zeros(min(model.size, 1 << 30), dtype=torch.uint8, device=device)
    target = torch.zeros(len(source), dtype=torch.uint8, pin_memory=device != "cpu")
    with timed(4 * len(source), device) as values:
        for _ in range(4):
            target.copy_(source, non_blocking=True)
    return values


def headrace_pause(model: Model, device: str) -> Values:
    import headrace as hr

    tensors = model.tensors(device)
    with timed(model.size, device) as values:
        saving = hr.save_async(tensors, model.folder)
    spoil(tensors)
    saving.wait()
    model.check(hr.load(model.folder, into=tensors), device, torch.bfloat16)
    shutil.rmtree(model.folder)
    return values


def torch_save_pause(model: Model, device: str) -> Values:
    tensors, path = model.tensors(device), model.folder.with_suffix(".pt")
    with timed(model.size, device) as values:
        torch.save(tensors, path)
    model.check(torch.load(path, map_location=device), device, torch.bfloat16)
    path.unlink()
    return values


_stagers: list[object] = []


def async_save_pause(model: Model, device: str) -> Values:
    """With one stager for all rounds, which keeps its pinned memory as Headrace does."""
    from torch.distributed import checkpoint

    warnings.filterwarnings("ignore", "torch.distributed is")
    if not _stagers:
        _stagers.append(checkpoint.staging.BlockingAsyncStager(cache_staged_state_dict=True))
    tensors, stager = model.tensors(device), _stagers[0] if device != "cpu" else None
    with timed(model.size, device) as values:
        saving = checkpoint.async_save(
            tensors, checkpoint_id=model.folder, async_stager=stager, no_dist=True
        )
    spoil(tensors)
    saving.result()
    checkpoint.load(tensors, checkpoint_id=model.folder, no_dist=True)
    model.check(tensors, device, torch.bfloat16)
    shutil.rmtree(model.folder)
    return values


def pause(bench: Bench) -> None:
    """The files are on tmpfs, since a disk would add only waiting outside the pause."""
    arguments = transformer(bench.tmpfs / "checkpoint", 16, 1, bench.scale), bench.device
    limit = Job("PCIe, to the host", partial(pcie_to_host, *arguments))
    ours = Job("headrace save_async", partial(headrace_pause, *arguments), timeout=90)
    theirs = Peer("torch async_save", partial(async_save_pause, *arguments), "torch", 90)
    plain = Peer("torch.save", partial(torch_save_pause, *arguments), "torch", 90)
    bench.in_turns({replace(job, name=f"{job.name}, the first"): 1 for job in (ours, theirs)})
    bench.in_turns({limit: 3, ours: 3, theirs: 2, plain: 1})
    bench.speedup("pause / the bytes over PCIe", limit, ours, target="<= 1.3")
