"""diffusers' `ModelMixin.from_pretrained`, and so its pipelines.

diffusers casts and places one tensor after another. It gets lazy tensors for that, and the calls
that would place them go into a `ReadQueue`. They are made at the end of each file.
"""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from diffusers.models import model_loading_utils

from headrace._patch.patcher import Patcher, require
from headrace._patch.tally import not_sped_up

if TYPE_CHECKING:
    from headrace._patch.read_queue import ReadQueue

WHAT = "from_pretrained"

Original = Callable[..., Any]

# A class that overrides one of these would see the lazy tensors.
_HANDLERS = ("_fix_state_dict_keys_on_load", "_load_pretrained_model")

_found_files: ContextVar[list[str] | None] = ContextVar("found_files", default=None)
"""Within `from_pretrained`, what it has looked up. The first is the model's own file."""

_shard: ContextVar[tuple[ReadQueue, list[Callable[[], Any]]] | None] = ContextVar(
    "shard", default=None
)
"""While a file is loaded, its queue and the calls that wait for it."""


def patch(patcher: Patcher, module: ModuleType) -> None:
    for name in _HANDLERS:
        require(module.ModelMixin, name)
    require(module, "_get_model_file", ["weights_name"])
    options = ["shard_file", "hf_quantizer", "low_cpu_mem_usage", "disable_mmap"]
    require(model_loading_utils, "_load_shard_file", options)
    patcher.wrap(module.ModelMixin, "from_pretrained", _from_pretrained)
    patcher.wrap(module, "_get_model_file", _find_file)
    patcher.wrap(module, "load_state_dict", _open_only_file)
    patcher.wrap(model_loading_utils, "_load_shard_file", _load_shard, also=[module])
    if hasattr(model_loading_utils, "set_module_tensor_to_device"):  # It comes with accelerate.
        patcher.wrap(model_loading_utils, "set_module_tensor_to_device", _place)


def _from_pretrained(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    owners = {base.__name__ for base in cls.__mro__ for name in _HANDLERS if name in vars(base)}
    token = _found_files.set([] if owners == {"ModelMixin"} else None)
    try:
        return original(cls, *args, **kwargs)
    finally:
        _found_files.reset(token)


def _find_file(original: Original, *args: Any, weights_name: str, **kwargs: Any) -> Any:
    """A compressed model ranks after safetensors files, and before PyTorch's."""
    from headrace._patch.compressed_files import fetch_compressed, plain_names

    def fetch(name: str) -> Any:
        return original(*args, weights_name=name, **kwargs)

    try:
        path = fetch(weights_name)
    except OSError:
        stem, _, variant = weights_name.removesuffix(".safetensors").partition(".")
        names = plain_names(stem, variant)
        if weights_name != names[0] or (path := fetch_compressed(names, fetch)) is None:
            raise
    if (found := _found_files.get()) is not None:
        found.append(path)
    return path


def _open_only_file(original: Original, checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
    """Other callers than `from_pretrained`, such as a model's constructor, get real tensors."""
    from headrace._patch.compressed_files import is_compressed
    from headrace._patch.lazy_tensor import made_real, open_lazily

    if (found := _found_files.get()) and checkpoint_file is found[0]:
        return _open(original, checkpoint_file, *args, **kwargs)
    if is_compressed(checkpoint_file):
        return {name: made_real(it) for name, it in open_lazily(checkpoint_file).items()}
    return original(checkpoint_file, *args, **kwargs)


def _open(load_state_dict: Original, path: str, disable_mmap: bool = False) -> Any:
    from headrace._patch.compressed_files import is_compressed
    from headrace._patch.lazy_tensor import make_lazy, open_lazily

    if is_compressed(path):
        return open_lazily(path)
    tensors = load_state_dict(path, disable_mmap=disable_mmap)
    if disable_mmap or not (str(path).endswith(".safetensors") or zipfile.is_zipfile(path)):
        not_sped_up(WHAT, "diffusers reads whole files where it does not map them")
    elif isinstance(tensors, dict):
        tensors.update(make_lazy(tensors, [path], WHAT))  # The dict carries the file's metadata.
    return tensors


def _load_shard(original: Original, shard_file: Any, *args: Any, **options: Any) -> Any:
    """`shard_file` is a path, or the tensors of the only file. diffusers may call it in a pool."""
    from headrace._patch.lazy_tensor import made_real
    from headrace._patch.read_queue import ReadQueue

    if args or options.get("hf_quantizer") is not None or not options.get("low_cpu_mem_usage"):
        if options.get("hf_quantizer") is not None:
            not_sped_up(WHAT, "diffusers' quantisers place the weights")
        if isinstance(shard_file, dict):
            shard_file.update({name: made_real(it) for name, it in shard_file.items()})
        return original(shard_file, *args, **options)
    if not isinstance(shard_file, dict):
        disable_mmap = options.get("disable_mmap", False)
        shard_file = _open(model_loading_utils.load_state_dict, shard_file, disable_mmap)
    calls: list[Callable[[], Any]] = []
    with ReadQueue(WHAT) as queue:
        token = _shard.set((queue, calls))
        try:
            result = original(shard_file, **options)
        finally:
            _shard.reset(token)
        for call in calls:
            call()
    return result


def _place(
    original: Original, module: Any, tensor_name: str, device: Any, value: Any = None, **kwargs: Any
) -> None:
    """Stands for accelerate's `set_module_tensor_to_device`."""
    from headrace._patch.lazy_tensor import LazyTensor, made_real

    if isinstance(value, LazyTensor) and (shard := _shard.get()):
        queue, calls = shard
        if queue.serves(value, place := torch.device(device)):
            request = queue.add(value, place)
            calls.append(lambda: original(module, tensor_name, device, queue.take(request), **kwargs))
            return
    original(module, tensor_name, device, made_real(value), **kwargs)
