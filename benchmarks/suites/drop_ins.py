"""Runs the same calls through each drop-in and its original, with the bytes checked."""

import importlib
import math
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from harness.bench import Bench, Job, Peer
from harness.synthetic import Model, transformer
from harness.timing import timed
from harness.worker import Values
from suites import model_trials

HEADRACE = "headrace"
MAPPED = "transformers, device_map"
SERIAL = "transformers, device_map, one thread"
MOVED = "transformers, then .to(device)"
ORIGINAL, DROP_IN = "safetensors", "headrace.safetensors"


def create_file(model: Model, device: str) -> Values:
    """The original writes the file that both load, which leaves it in the page cache."""
    from safetensors.torch import save_file

    save_file(model.tensors(device), model.folder / "model.safetensors")
    with Path(model.files[0]).open("rb") as file:
        os.fdatasync(file.fileno())  # Or writing it back would disturb the first rounds.
    return {}


def time_load_file(library: str, model: Model, device: str) -> Values:
    module = importlib.import_module(f"{library}.torch")
    with timed(model.size, device) as values:
        tensors = module.load_file(model.files[0], device=device)
    model.check(tensors, device, torch.bfloat16)
    return values


def time_get_tensor(library: str, model: Model, device: str) -> Values:
    safe_open = importlib.import_module(library).safe_open
    with timed(model.size, device) as values, safe_open(model.files[0], "pt", device) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    model.check(tensors, device, torch.bfloat16)
    return values


def time_save_file(library: str, model: Model, device: str) -> Values:
    """To a new path. Neither waits for the disk."""
    from safetensors.torch import load_file

    module = importlib.import_module(f"{library}.torch")
    tensors, path = model.tensors(device), model.folder / "saved"
    with timed(model.size, device) as values:
        module.save_file(tensors, path)
    model.check(load_file(path, device=device), device, torch.bfloat16)
    path.unlink()
    return values


def time_read_on_cpu(library: str, model: Model, device: str) -> Values:
    module = importlib.import_module(f"{library}.torch")
    with timed(model.size, "cpu") as values:
        tensors = module.load_file(model.files[0])
        for tensor in tensors.values():
            tensor.view(torch.int16).max()
    model.check({name: t.to(device) for name, t in tensors.items()}, device, torch.bfloat16)
    return values


@cache
def _safetensors_file(bench: Bench) -> Model:
    model = transformer(bench.disk, 7, 1, bench.scale)
    bench.run(Job("create", partial(create_file, model, bench.device), ORIGINAL, 60))
    for library in (DROP_IN, ORIGINAL):
        bench.warm_up(Job(library, partial(time_load_file, library, model, bench.device), library))
    return model


def _compare(bench: Bench, trial: Callable[[str, Model, str], Values], target: str) -> None:
    ours, theirs = (
        Job(library, partial(trial, library, _safetensors_file(bench), bench.device), library, 60)
        for library in (DROP_IN, ORIGINAL)
    )
    bench.in_turns({ours: 3, theirs: 3})
    bench.speedup("drop-in / original", ours, theirs, target=target)


load_file = partial(_compare, trial=time_load_file, target=">= 8")
get_tensor = partial(_compare, trial=time_get_tensor, target=">= 6")
save_file = partial(_compare, trial=time_save_file, target=">= 8")
read_on_cpu = partial(_compare, trial=time_read_on_cpu, target=">= 1")


def time_cufile_read(library: str, model: Model, device: str, threads: int = 0) -> Values:
    module = importlib.import_module(library)
    if threads:
        importlib.import_module(f"{library}.defaults").set("num_threads", threads)
    (path,) = model.files
    content = torch.zeros(Path(path).stat().st_size, dtype=torch.uint8, device=device)
    buffer = content.numpy() if device == "cpu" else content
    open_file = module.File if library == "headrace" else module.CuFile
    with timed(content.nbytes, device) as values, open_file(path) as file:
        file.read(buffer)
    model.check(model_trials.tensors_in(content), device, torch.bfloat16)
    return values


def cufile_read(bench: Bench) -> None:
    model = transformer(bench.disk / "model", 7, 1, bench.scale)
    bench.run(Job("create", partial(model_trials.save, model, bench.device), timeout=60))
    read = partial(time_cufile_read, model=model, device=bench.device)
    own = Job("headrace File.read", partial(read, "headrace"))
    ours = Job("headrace.kvikio", partial(read, "headrace.kvikio"))
    originals = [
        Peer(f"kvikio threads={n}", partial(read, "kvikio", threads=n), "kvikio") for n in (1, 16)
    ]
    bench.warm_up(own, ours, originals[0])
    bench.in_turns({own: 9, ours: 9} | dict.fromkeys(originals, 3))
    bench.speedup("drop-in / File.read", ours, own, target=">= 0.98")
    bench.speedup("drop-in / original", ours, *originals)


def llama(layers: int, device: str, scale: float) -> Any:
    """Llama 3 8B with this many of its 32 layers, and random weights."""
    import transformers  # Here, since the parent of the workers must never start CUDA.

    transformers.logging.disable_progress_bar()
    groups = math.ceil(8 * math.sqrt(scale))
    config = transformers.LlamaConfig(
        vocab_size=math.ceil(128256 * scale * 8 / groups),
        hidden_size=512 * groups,
        intermediate_size=math.ceil(14336 * scale * 8 / groups),
        num_hidden_layers=math.ceil(layers * math.sqrt(scale)),
        num_attention_heads=4 * groups,
        num_key_value_heads=groups,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def create_llama(folder: Path, device: str, scale: float) -> Values:
    llama(14, device, scale).save_pretrained(folder)
    for file in folder.iterdir():  # Or the write-back would run beside the trials.
        with file.open("rb") as written:
            os.fsync(written.fileno())
    return {}


def time_from_pretrained(way: str, folder: Path, device: str) -> Values:
    from safetensors import safe_open
    from transformers import AutoModelForCausalLM

    from headrace.transformers import from_pretrained

    files = list(folder.glob("*.safetensors"))
    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD=str(int(way == SERIAL))),
        timed(sum(file.stat().st_size for file in files), device) as values,
    ):
        if way == HEADRACE:
            model = from_pretrained(AutoModelForCausalLM, folder, device=device)
        elif way == MOVED:
            model = AutoModelForCausalLM.from_pretrained(folder).to(device)
        else:
            model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    for file in files:
        with safe_open(file, "pt", device) as stored:
            for name in stored.offset_keys():
                if not torch.equal(model.get_parameter(name), stored.get_tensor(name)):
                    raise ValueError(f"wrong values in {name}")
    return values


def from_pretrained(bench: Bench) -> None:
    """The fastest way of transformers counts. On a GPU, that may be one that needs accelerate."""
    trial = partial(time_from_pretrained, folder=bench.disk, device=bench.device)
    ours = Job(HEADRACE, partial(trial, HEADRACE), timeout=60)
    ways = [Peer(way, partial(trial, way), timeout=60) for way in (MAPPED, SERIAL, MOVED)]
    create = partial(create_llama, bench.disk, bench.device, bench.scale)
    bench.run(Job("create", create, timeout=180))
    bench.warm_up(ours, *ways)  # This pays for the imports, and fills the page cache.
    bench.in_turns(dict.fromkeys([ours, *ways], 3))
    best = bench.value(*ways) if bench.value(ways[0]) or not bench.has_gpu else 0
    bench.ratio("drop-in / original at its best", bench.value(ours), best, ">= 3")
