"""Loads of a cached `.pt` file, beside the same weights as safetensors and `torch.load`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from harness.bench import Bench, Job, Peer
from harness.synthetic import Model, Tensors, transformer
from harness.timing import timed
from harness.worker import Values
from suites.model_trials import evict

Loader = Callable[[Model, str], Tensors]


def pt_file(model: Model) -> Path:
    return model.folder / "model.pt"


def headrace_pt(model: Model, device: str) -> Tensors:
    import headrace as hr

    return dict(hr.load(pt_file(model), device=device, framework="torch"))


def headrace_safetensors(model: Model, device: str) -> Tensors:
    import headrace as hr

    return dict(hr.load(model.folder / "model.safetensors", device=device, framework="torch"))


def torch_load(model: Model, device: str) -> Tensors:
    return dict(torch.load(pt_file(model), map_location=device))


def torch_mmap(model: Model, device: str) -> Tensors:
    """On the host this reads nothing, so it is measured only with a GPU."""
    return dict(torch.load(pt_file(model), map_location=device, mmap=True))


def torch_mmap_and_copy(model: Model, device: str) -> Tensors:
    mapped = torch.load(pt_file(model), map_location="cpu", mmap=True)
    return {name: it.to(device, non_blocking=True, copy=True) for name, it in mapped.items()}


def load(loader: Loader, model: Model, device: str) -> Values:
    with timed(model.size, device) as values:
        tensors = loader(model, device)
    model.check(tensors, device, torch.bfloat16)
    return values


def create(model: Model, device: str) -> Values:
    """Both files enter the page cache in the same way, which decides the size of its pages."""
    import headrace as hr

    model.folder.mkdir(exist_ok=True)
    tensors = model.tensors(device)
    hr.save(tensors, model.folder / "model.safetensors", max_shard_size=2 * model.size)
    torch.save(tensors, pt_file(model))
    del tensors
    evict(pt_file(model))
    load(headrace_safetensors, model, device)
    return load(headrace_pt, model, device)


def cached(bench: Bench) -> None:
    model = transformer(bench.disk / "pytorch", 16, 1, bench.scale)

    def trial(loader: Loader) -> partial[Values]:
        return partial(load, loader, model, bench.device)

    bench.start("headrace", "torch")
    bench.run(Job("create", partial(create, model, bench.device), timeout=180))
    ours = Job("headrace, .pt", trial(headrace_pt))
    same = Job("headrace, safetensors", trial(headrace_safetensors))
    loaders = {"torch.load": torch_load, "torch.load, mmap then copies": torch_mmap_and_copy}
    if bench.has_gpu:
        loaders["torch.load, mmap"] = torch_mmap
    peers = [Peer(name, trial(loader), "torch", 60) for name, loader in loaders.items()]
    bench.warm_up(ours, same)
    bench.in_turns(dict.fromkeys(peers, 1))
    bench.in_turns({ours: 5, same: 5, max(peers, key=bench.value): 2})
    bench.speedup(".pt / safetensors", ours, same, target=">= 0.9")
    bench.speedup(".pt / torch.load at its best", ours, *peers, target=">= 5")
