"""Unmodified loads of transformers and diffusers from tmpfs, with and without `hr.patch()`.

Each is the first load of a new process, which has started CUDA and imported the model's class.
"""

import contextlib
import importlib
import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.bench import Bench, Job
from harness.timing import timed
from harness.worker import Values
from suites.drop_ins import create_llama

MAPPED, MOVED = "device_map", "then .to(device)"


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


def time_load(model_class: Any, way: str, is_patched: bool, folder: Path, device: str) -> Values:
    from safetensors import safe_open

    import headrace as hr

    files = list(folder.glob("*.safetensors"))
    load = partial(_load, model_class, folder, torch_dtype=torch.bfloat16)
    with (
        hr.patch() if is_patched else contextlib.nullcontext(),
        timed(sum(file.stat().st_size for file in files), device) as values,
    ):
        model = load(device_map=device) if way == MAPPED else load().to(device)
    for file in files:
        with safe_open(file, "pt") as stored:
            for name in stored.offset_keys():
                if not torch.equal(model.get_parameter(name), stored.get_tensor(name).to(device)):
                    raise ValueError(f"wrong values in {name}")
    return values


def _load(model_class: Any, folder: Path, **options: Any) -> Any:
    """It looks the method up once the patch is in force."""
    return model_class.from_pretrained(folder, **options)


def _compare(bench: Bench, model_class: Any, create: Callable[..., Values]) -> None:
    folder = bench.tmpfs / model_class.__name__
    bench.run(Job("create", partial(create, folder, bench.device, bench.scale), "create", 120))
    bench.stop("create")
    for way in (MAPPED, MOVED):
        ours, theirs = (
            Job(name, partial(time_load, model_class, way, is_patched, folder, bench.device), name, 60)
            for name, is_patched in ((f"{way}, patched", True), (way, False))
        )
        bench.in_turns({ours: 3, theirs: 1})
        bench.speedup(f"{way}, patched / unpatched", ours, theirs, target=">= 7")
    shutil.rmtree(folder)


def transformers(bench: Bench) -> None:
    _compare(bench, importlib.import_module("transformers").LlamaForCausalLM, create_llama)


def diffusers(bench: Bench) -> None:
    _compare(bench, importlib.import_module("diffusers").FluxTransformer2DModel, create_flux)
