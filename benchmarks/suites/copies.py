"""`module.to` under `hr.patch()`, and `hr.copy`, each as the first call of a new process."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import torch

from harness.bench import Bench, Job, summarise
from harness.synthetic import Model, Tensors, transformer
from harness.timing import pcie, timed
from harness.worker import Values

Start = Callable[[Model, str], Tensors]

STORED = torch.bfloat16


def weights_file(model: Model) -> Path:
    return model.folder / "model.safetensors"


def create(model: Model, device: str) -> Values:
    import headrace as hr

    model.folder.mkdir()
    hr.save(model.tensors(device), weights_file(model), max_shard_size=2 * model.size)
    return {}


@cache
def stored_model(bench: Bench) -> Model:
    """It has 8.0 GB in 145 tensors."""
    model = transformer(bench.tmpfs / "copies", 16, 1, bench.scale)
    bench.run(Job("create", partial(create, model, bench.device), timeout=60))
    return model


def mapped(model: Model, device: str) -> Tensors:
    from safetensors.torch import load_file

    stored = load_file(weights_file(model))
    return {name: stored[name] for i in range(len(model.blocks)) for name in model.shapes(i)}


def on_heap(model: Model, device: str) -> Tensors:
    """PyTorch allocates each tensor, on small pages. Threads make them, only to save time."""
    with ThreadPoolExecutor(8) as pool:
        tensors = mapped(model, device)
        return dict(zip(tensors, pool.map(torch.clone, tensors.values()), strict=True))


def on_device(model: Model, device: str) -> Tensors:
    return model.tensors(device)


def check(model: Model, tensors: Tensors, device: str, dtype: torch.dtype = STORED) -> None:
    model.check({name: it.to(device) for name, it in tensors.items()}, device, dtype)


def move(
    model: Model, start: Start, device: str, dtype: torch.dtype = STORED, *, is_patched: bool
) -> Values:
    """The module alone holds its tensors, so the call frees them.

    The patch frees them on a thread after it has returned. `freed_seconds` includes that.
    """
    import headrace as hr

    tensors = start(model, device)
    names = list(tensors)
    module = torch.nn.ParameterList([tensors.pop(name) for name in names])
    # With no GPU, PyTorch still copies what is sent to "cpu:0".
    target = "cpu:0" if device == "cpu" else "cpu" if start is on_device else device
    with hr.patch() if is_patched else nullcontext():
        began = time.perf_counter()
        with timed(model.size, device) as values:
            module.to(target, dtype)
    for thread in threading.enumerate():
        if thread.name == "headrace-release":
            thread.join()
    values["freed_seconds"] = time.perf_counter() - began
    if any(it.device.type != torch.device(target).type for it in module):
        raise ValueError("a tensor has not moved")
    check(model, dict(zip(names, module.state_dict().values(), strict=True)), device, dtype)
    return values


def load(model: Model, device: str, *, is_patched: bool) -> Values:
    import headrace as hr

    tensors = model.zeros(device)
    module = torch.nn.ParameterList(tensors.values())
    state = dict(zip(module.state_dict(), mapped(model, device).values(), strict=True))
    with hr.patch() if is_patched else nullcontext(), timed(model.size, device) as values:
        module.load_state_dict(state)
    check(model, tensors, device)
    return values


def copy(model: Model, start: Start, device: str) -> Values:
    """The destinations exist already, but those on the host are untouched."""
    import headrace as hr

    sources = start(model, device)
    target = "cpu" if start is on_device else device
    tensors = {name: torch.empty_like(it, device=target) for name, it in sources.items()}
    with timed(model.size, device) as values:
        hr.copy(list(tensors.values()), list(sources.values()))
    check(model, tensors, device)
    return values


def limit(bench: Bench, start: Start) -> list[Job]:
    if not bench.has_gpu:
        return []
    is_to_host = start is on_device
    trial = partial(pcie, stored_model(bench).size, bench.device, is_to_host)
    job = Job(f"PCIe to the {'host' if is_to_host else 'GPU'}", trial)
    if not bench.value(job):
        bench.in_turns({job: 3})
    return [job]


def first_calls(bench: Bench, job: Job, count: int) -> Job:
    runs = []
    for _ in range(bench.rounds(count)):
        bench.stop(job.worker)
        runs.append(bench.run(job))
    bench.add_row(job.name, summarise(runs))
    return job


def compare_moves(bench: Bench, start: Start) -> None:
    trial = partial(move, stored_model(bench), start, bench.device)
    ours = first_calls(bench, Job("module.to, patched", partial(trial, is_patched=True)), 2)
    theirs = first_calls(bench, Job("module.to", partial(trial, is_patched=False)), 1)
    bench.speedup("patched / PCIe", ours, *limit(bench, start), target=">= 0.8")
    bench.speedup("patched / unpatched", ours, theirs, target=">= 10")
    freed = partial(bench.value, key="freed_seconds")
    bench.ratio("the same, until the old tensors are freed", freed(theirs), freed(ours))


def from_heap(bench: Bench) -> None:
    compare_moves(bench, on_heap)


def from_file(bench: Bench) -> None:
    compare_moves(bench, mapped)


def to_host(bench: Bench) -> None:
    compare_moves(bench, on_device)


def compare_once(bench: Bench, name: str, trial: Callable[..., Values]) -> None:
    ours = first_calls(bench, Job(f"{name}, patched", partial(trial, is_patched=True)), 1)
    theirs = first_calls(bench, Job(name, partial(trial, is_patched=False)), 1)
    bench.speedup("patched / unpatched", ours, theirs, target=">= 1")


def state(bench: Bench) -> None:
    compare_once(bench, "load_state_dict", partial(load, stored_model(bench), bench.device))


def cast(bench: Bench) -> None:
    """The host casts, which is slow with or without the patch, so four layers are enough."""
    whole = stored_model(bench)
    part = Model(whole.folder, whole.blocks[:5])
    compare_once(bench, "module.to", partial(move, part, mapped, bench.device, torch.float16))


def buffers(bench: Bench) -> None:
    for name, start in {"from a mapped file": mapped, "to the host": on_device}.items():
        trial = partial(copy, stored_model(bench), start, bench.device)
        job = first_calls(bench, Job(f"hr.copy {name}", trial), 1)
        bench.speedup(f"{job.name} / PCIe", job, *limit(bench, start))
