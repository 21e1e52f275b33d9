"""diffusers' `ModelMixin.from_pretrained`, and so its pipelines.

diffusers casts and places one tensor after another. It gets lazy tensors for that, and the calls
that would place them go into a `ReadQueue`. They are made at the end of each file.
"""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from diffusers.models import model_loading_utils

from headrace._patch.patcher import Patcher, require
from headrace._patch.tally import not_sped_up

if TYPE_CHECKING:
    from headrace._patch.read_queue import ReadQueue, Request

WHAT = "from_pretrained"

Original = Callable[..., Any]

# A class that overrides one of these would see the lazy tensors.
_HANDLERS = ("_fix_state_dict_keys_on_load", "_load_pretrained_model")


@dataclass(frozen=True)
class _Call:
    device_map: Any
    found_files: list[str] = field(default_factory=list)
    """What `from_pretrained` has looked up. The first is the model's own file."""


@dataclass(frozen=True)
class _Shard:
    queue: ReadQueue
    placements: list[tuple[Original, Request]] = field(default_factory=list)
    """The calls that wait for the queue, each with the request that gives its tensor."""


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_refuses_pickles = ContextVar("refuses_pickles", default=False)
_shard: ContextVar[_Shard | None] = ContextVar("shard", default=None)


def patch(patcher: Patcher, module: ModuleType) -> None:
    for name in _HANDLERS:
        require(module.ModelMixin, name)
    require(module, "_get_model_file", ["weights_name"])
    options = ["shard_file", "device_map", "hf_quantizer", "low_cpu_mem_usage", "disable_mmap"]
    require(model_loading_utils, "_load_shard_file", options)
    patcher.wrap(module.ModelMixin, "from_pretrained", _from_pretrained)
    patcher.wrap(module, "_get_model_file", _find_file)
    patcher.wrap(module, "load_state_dict", _open_only_file)
    patcher.wrap(model_loading_utils, "_load_shard_file", _load_shard, also=[module])
    if hasattr(model_loading_utils, "set_module_tensor_to_device"):  # It comes with accelerate.
        patcher.wrap(model_loading_utils, "set_module_tensor_to_device", _place)
    if hasattr(module, "_load_shard_file_tp"):
        patcher.wrap(module, "_load_shard_file_tp", _load_slices)


def _from_pretrained(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    owners = {base.__name__ for base in cls.__mro__ for name in _HANDLERS if name in vars(base)}
    token = _call.set(_Call(kwargs.get("device_map")) if owners == {"ModelMixin"} else None)
    pickles_token = _refuses_pickles.set(bool(kwargs.get("use_safetensors")))
    try:
        return original(cls, *args, **kwargs)
    finally:
        _refuses_pickles.reset(pickles_token)
        _call.reset(token)


def _find_file(original: Original, *args: Any, weights_name: str, **kwargs: Any) -> Any:
    """It gives a compressed model only if diffusers would find no weights itself."""
    from headrace._patch.compressed_files import fetch_compressed, first_found, plain_names

    def fetch(name: str) -> Any:
        return original(*args, weights_name=name, **kwargs)

    try:
        path = fetch(weights_name)
    except OSError:
        stem, _, variant = weights_name.removesuffix(".safetensors").partition(".")
        names = plain_names(stem, variant)
        pickles = [] if _refuses_pickles.get() else [names[0].removesuffix("safetensors") + "bin"]
        if weights_name != names[0] or first_found(pickles, fetch):
            raise
        if (path := fetch_compressed(names, fetch)) is None:
            raise
    if call := _call.get():
        call.found_files.append(path)
    return path


def _open_only_file(original: Original, checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
    """Other callers than `from_pretrained`, such as a model's constructor, get real tensors."""
    from headrace._patch.compressed_files import is_compressed
    from headrace._patch.lazy_tensor import made_real, open_lazily

    if (call := _call.get()) and call.found_files and checkpoint_file is call.found_files[0]:
        return _open(original, checkpoint_file, call.device_map, *args, **kwargs)
    if is_compressed(checkpoint_file):
        return {name: made_real(it) for name, it in open_lazily(checkpoint_file).items()}
    return original(checkpoint_file, *args, **kwargs)


def _open(load_state_dict: Original, path: str, device_map: Any, *args: Any, **options: Any) -> Any:
    from headrace._patch.compressed_files import is_compressed
    from headrace._patch.lazy_tensor import make_lazy, open_lazily
    from headrace._patch.read_queue import keeps_mappings

    if is_compressed(path):
        return open_lazily(path)
    tensors = load_state_dict(path, *args, **options)
    if keeps_mappings(device_map) or not isinstance(tensors, dict):
        return tensors
    is_mappable = str(path).endswith(".safetensors") or zipfile.is_zipfile(path)
    if options.get("disable_mmap") or not is_mappable:
        not_sped_up(WHAT, "diffusers reads whole files where it does not map them")
    else:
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
        shard_file = _open(
            model_loading_utils.load_state_dict,
            shard_file,
            options.get("device_map"),
            disable_mmap=options.get("disable_mmap", False),
        )
    with ReadQueue(WHAT) as queue:
        token = _shard.set(shard := _Shard(queue))
        try:
            result = original(shard_file, **options)
        finally:
            _shard.reset(token)
        for place, request in shard.placements:
            place(queue.take(request))
    return result


def _load_slices(original: Original, *args: Any, **kwargs: Any) -> Any:
    not_sped_up(WHAT, "diffusers reads a tensor-parallel model's slices itself")
    return original(*args, **kwargs)


def _place(
    original: Original, module: Any, tensor_name: str, device: Any, value: Any = None, **kwargs: Any
) -> None:
    """Stands for accelerate's `set_module_tensor_to_device`."""
    from headrace._patch.lazy_tensor import LazyTensor, made_real

    place = functools.partial(original, module, tensor_name, device, **kwargs)
    shard = _shard.get()
    if shard and isinstance(value, LazyTensor) and shard.queue.serves(value, torch.device(device)):
        shard.placements.append((place, shard.queue.add(value, torch.device(device))))
    else:
        place(made_real(value))
