"""Unmodified loads of transformers and diffusers from tmpfs, with and without `hr.patch()`.

Each is the first load of a new process, which has started CUDA and imported the model's class.
"""

import contextlib
import importlib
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
from suites.drop_ins import create_llama

MAPPED, MOVED = "device_map", "then .to(device)"


class Library(NamedTuple):
    name: str
    model_class: str
    create: Callable[[Path, str, float], Values]


def create_flux(folder: Path, device: str, scale: float) -> Values:
    """FLUX.1's transformer with 8 of its 19 double blocks, and 10 of its 38 single ones."""
    from diffusers import FluxTransformer2DModel

    root = math.sqrt(scale)
    with torch.device(device):
        model = FluxTransformer2DModel(
            num_layers=math.ceil(8 * root),
            num_single_layers=math.ceil(10 * root),
            num_attention_heads=math.ceil(24 * root),
        )
    model.bfloat16().save_pretrained(folder, max_shard_size="5GB")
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
    bench.start(*workers)
    with ThreadPoolExecutor(len(workers)) as pool:
        imports = [Job("import", partial(import_library, library), it, 120) for it in workers]
        list(pool.map(bench.run, imports))

    def run_and_stop(job: Job) -> Values:
        values = bench.run(job)
        bench.stop(job.worker)
        return values

    create = partial(library.create, folder, bench.device, bench.scale)
    run_and_stop(Job("create", create, "create", timeout=120))
    for jobs in rows.values():
        bench.add_row(jobs[0].name, summarise(list(map(run_and_stop, jobs))))
    for way in (MAPPED, MOVED):
        ours, theirs = rows[way, True][0], rows[way, False][0]
        bench.speedup(f"{way}, patched / unpatched", ours, theirs, target=">= 7")
    shutil.rmtree(folder)


def transformers(bench: Bench) -> None:
    _compare(bench, Library("transformers", "LlamaForCausalLM", create_llama))


def diffusers(bench: Bench) -> None:
    _compare(bench, Library("diffusers", "FluxTransformer2DModel", create_flux))
