"""Unmodified loads of transformers and diffusers from tmpfs, with and without `hr.patch()`.

Each is the first load of a new process, which has started CUDA and imported the model's class.
"""

import contextlib
import importlib
import json
import math
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.bench import Bench, Job, summarise
from harness.timing import timed
from harness.worker import Values
from suites.drop_ins import llama

MAPPED, MOVED = "device_map", "then .to(device)"


class Library(NamedTuple):
    name: str
    model_class: str
    create: Callable[[Path, str, float], Values]


def create_llama(folder: Path, device: str, scale: float) -> Values:
    """Llama 3 8B, of 16 GB."""
    model = llama(32, device, scale)
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    return _save_shards(model, folder, "model", "5GB")


def create_flux(folder: Path, device: str, scale: float) -> Values:
    """FLUX.1's transformer, of 24 GB."""
    from diffusers import FluxTransformer2DModel

    root = math.sqrt(scale)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        model = FluxTransformer2DModel(
            num_layers=math.ceil(19 * root),
            num_single_layers=math.ceil(38 * root),
            num_attention_heads=math.ceil(24 * math.sqrt(root)),
        )
    model.save_config(folder)
    return _save_shards(model, folder, "diffusion_pytorch_model", "10GB")


def _save_shards(model: Any, folder: Path, stem: str, shard_size: str) -> Values:
    """The files that `save_pretrained` would write, in far less time."""
    from huggingface_hub import split_torch_state_dict_into_shards

    import headrace as hr
    from headrace.safetensors.torch import save_file

    state = model.state_dict()
    shards = split_torch_state_dict_into_shards(
        state, filename_pattern=stem + "{suffix}.safetensors", max_shard_size=shard_size
    )
    for file, names in shards.filename_to_tensors.items():
        save_file({name: state[name] for name in names}, folder / file, {"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    hr.load(folder, device=model.device, framework="torch")  # The first read is slower than others.
    return {}


def _model_class(library: Library) -> Any:
    return getattr(importlib.import_module(library.name), library.model_class)


def import_library(library: Library) -> Values:
    """In each worker, since the import may start CUDA, which their parent must never do."""
    _model_class(library)
    importlib.import_module(library.name).utils.logging.disable_progress_bar()
    return {}


def time_load(library: Library, way: str, is_patched: bool, folder: Path, device: str) -> Values:
    import headrace as hr
    from headrace._patch import tally

    model_class = _model_class(library)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    with hr.patch() if is_patched else contextlib.nullcontext(), timed(size, device) as values:
        if way == MAPPED:
            model = model_class.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
        else:
            model = model_class.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    if is_patched:
        values["read_seconds"] = sum(seconds for _, seconds in tally.take()[0].values())
    for name, stored in hr.load(folder, device=device, framework="torch").items():
        if not torch.equal(model.get_parameter(name), stored):
            raise ValueError(f"wrong values in {name}")
    return values


def _compare(bench: Bench, library: Library) -> None:
    folder = bench.tmpfs / library.name
    rows = {
        (way, is_patched): [
            Job(
                f"{way}, patched" if is_patched else way,
                partial(time_load, library, way, is_patched, folder, bench.device),
                worker=f"{way} {is_patched} {turn}",
                timeout=60,
            )
            for turn in range(bench.rounds(3 if is_patched else 1))
        ]
        for way in (MAPPED, MOVED)
        for is_patched in (False, True)
    }
    workers = ["create", *(job.worker for jobs in rows.values() for job in jobs)]
    if not bench.has_gpu:
        import_library(library)  # With no CUDA to start, the workers can share one import.
    bench.start(*workers)
    with ThreadPoolExecutor(len(workers)) as pool:
        imports = [Job("import", partial(import_library, library), it, 120) for it in workers]
        list(pool.map(bench.run, imports))

    create = partial(library.create, folder, bench.device, bench.scale)
    bench.run_and_stop(Job("create", create, "create", timeout=120))
    for jobs in rows.values():
        bench.add_row(jobs[0].name, summarise(list(map(bench.run_and_stop, jobs))))
    for way in (MAPPED, MOVED):
        ours, theirs = rows[way, True][0], rows[way, False][0]
        bench.speedup(f"{way}, patched / unpatched", ours, theirs, target=">= 7")
    shutil.rmtree(folder)


def transformers(bench: Bench) -> None:
    _compare(bench, Library("transformers", "LlamaForCausalLM", create_llama))


def diffusers(bench: Bench) -> None:
    _compare(bench, Library("diffusers", "FluxTransformer2DModel", create_flux))
