"""transformers' `from_pretrained` and `load_adapter`, and so all that is built on them.

transformers first decides each stored tensor's slice, type and device, and only then builds the
model's weights from them. It gets lazy tensors for the first step, and its decisions go into a
`ReadQueue` instead of its thread pool. Renaming, merging, quantising and tying remain its own.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import json
import zipfile
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from transformers import integrations, utils

from headrace._patch.patcher import LibraryChangedError, Patcher, require
from headrace._patch.tally import not_sped_up

if TYPE_CHECKING:
    from headrace._patch.lazy_tensor import LazyTensor
    from headrace._patch.read_queue import ReadQueue

WHAT = "from_pretrained"

_HUB_ACCESS = {"cache_dir", "local_files_only", "proxies", "revision", "token"}

Original = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class DropIn:
    """A call of `headrace.transformers.from_pretrained`. Only Headrace opens its weights."""

    device: str | None
    """Where the weights go that transformers would leave on the host."""
    record: Callable[[LazyTensor], Any] | None = None
    """Under a memory limit, it gives what transformers gets in place of each weight."""


@dataclass(frozen=True)
class _Load:
    queue: ReadQueue
    mapped_files: list[str]
    """Those that transformers opens itself."""
    device: str | None


drop_in: ContextVar[DropIn | None] = ContextVar("drop_in", default=None)
_load: ContextVar[_Load | None] = ContextVar("load", default=None)


def patch(patcher: Patcher, module: ModuleType) -> None:
    def wrap(owner: object, name: str, replacement: Original) -> None:
        # A replacement names the parameters that it needs, and passes the others on.
        _, *ours = inspect.signature(replacement).parameters.values()
        names = [each.name for each in ours if each.kind is each.POSITIONAL_OR_KEYWORD]
        if list(inspect.signature(require(owner, name)).parameters)[: len(names)] != names:
            raise LibraryChangedError(f"this version's {name} has other parameters")
        patcher.wrap(owner, name, replacement)

    require(module, "convert_and_load_state_dict_in_model")  # transformers 4 lacks it.
    require(module, "_is_on_hf_mount")
    require(module, "LoadStateDictConfig", ["device_map", "disable_mmap", "hf_quantizer"])
    require(module, "LoadStateDictConfig", ["download_kwargs", "pretrained_model_name_or_path"])
    require(module, "_get_resolved_checkpoint_files", ["download_kwargs", "is_remote_code"])
    wrap(module, "_get_resolved_checkpoint_files", _find_files)
    wrap(module, "load_state_dict", _load_state_dict)
    wrap(module.PreTrainedModel, "_load_pretrained_model", _load_weights)
    wrap(module, "convert_and_load_state_dict_in_model", _convert)
    wrap(
        importlib.import_module("transformers.core_model_loading"),
        "spawn_materialize",
        _materialize,
    )


def _find_files(
    original: Original, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    """A patched program gets a compressed model only if transformers finds no weights itself."""
    name = pretrained_model_name_or_path
    if args or name is None or options.get("gguf_file") or options.get("use_safetensors") is False:
        return original(name, *args, **options)
    if Path(name).is_file():
        return original(name, **options)
    if drop_in.get():
        options["is_remote_code"] = True  # Or the Hub would be asked to convert the model.
        return _find_compressed(str(name), options) or original(name, **options)
    try:
        return original(name, **options)
    except OSError:
        if compressed := _find_compressed(str(name), options):
            return compressed
        raise


def _find_compressed(name: str, options: dict[str, Any]) -> tuple[list[str], Any] | None:
    from headrace._patch.compressed_files import fetch_compressed, first_found, plain_names

    hub = _hub_options(options.get("download_kwargs"))
    explicit = options.get("transformers_explicit_filename")
    if explicit and (Path(explicit).is_absolute() or ".." in Path(explicit).parts):
        return None
    names = [explicit] if explicit else plain_names("model", options.get("variant"))
    fetch = functools.partial(_fetch, name, hub)
    plain = _in_one_format(name, names, hub) if drop_in.get() else names
    if first_found(plain, fetch) or not (path := fetch_compressed(names, fetch)):
        return None
    is_index = path.endswith(".json")
    return [path], json.loads(Path(path).read_bytes()).get("metadata") if is_index else None


def _compressed_extra_files(model: Any, files: list[str], load_config: Any) -> list[str]:
    """Some models have a head in a file of its own. If it is missed, it gets random weights."""
    from headrace._patch.compressed_files import fetch_compressed, first_found, is_compressed

    if not any(map(is_compressed, files)):
        return []
    hub = _hub_options(load_config.download_kwargs)
    fetch = functools.partial(_fetch, str(load_config.pretrained_model_name_or_path), hub)
    names = getattr(type(model.config), "extra_files", ())
    paths = (fetch_compressed([name], fetch) for name in names if not first_found([name], fetch))
    return list(filter(None, paths))


def _hub_options(download_kwargs: Any) -> dict[str, Any]:
    hub = dict(download_kwargs or {})
    hub["revision"] = hub.pop("commit_hash", None) or hub.get("revision")
    return hub


def _fetch(name: str, hub: dict[str, Any], file: str) -> str:
    if (path := utils.cached_file(name, file, **hub)) is None:
        raise FileNotFoundError(f"{name!r} has no {file!r}")
    return str(path)


def _in_one_format(name: str, plain: list[str], hub: dict[str, Any]) -> list[str]:
    """Those of the plain names that may count. One of two formats is stale, so both are refused."""
    from headrace import _core
    from headrace._arguments import path_bytes
    from headrace._errors import ArgumentError

    subfolder = hub.get("subfolder") or ""
    compressed = [each for each in map(_core.compressed_name, plain) if each not in plain]
    if Path(name).is_dir():
        kept = _core.in_one_format(path_bytes(Path(name, subfolder)), [*plain, *compressed])
        return [each for each in plain if each in kept]
    access = {key: hub[key] for key in hub.keys() & _HUB_ACCESS}

    def has(file: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(utils.has_file(name, str(Path(subfolder, file)), **access))
        return False

    if (ours := next(filter(has, compressed), None)) and (rival := next(filter(has, plain), None)):
        raise ArgumentError(
            f"cannot load {name!r}: it holds a model in both formats, as {rival!r} and as "
            f"{ours!r}. Remove the one that is stale."
        )
    return plain


def _load_state_dict(
    original: Original, checkpoint_file: Any, map_location: Any = "cpu", *args: Any, **kwargs: Any
) -> Any:
    """transformers calls it to find a model's type, and to load under DeepSpeed."""
    if not _needs_headrace([checkpoint_file]):
        return original(checkpoint_file, map_location, *args, **kwargs)
    tensors = _open_lazily([checkpoint_file]).items()
    if map_location == "meta":
        return {key: torch.empty(it.shape, dtype=it.dtype, device="meta") for key, it in tensors}
    return {key: tensor.to(map_location) for key, tensor in tensors}


def _load_weights(
    original: Original,
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from headrace._patch.read_queue import ReadQueue, keeps_mappings

    files = list(map(str, checkpoint_files or [])) if state_dict is None else []
    if keeps_mappings(load_config.device_map) and not _needs_headrace(files):
        files = []
    if files and (reason := _reason_to_stand_aside(files, load_config)):
        not_sped_up(WHAT, reason)
        files = []
    if files and _needs_headrace(files):
        files += _compressed_extra_files(model, files, load_config)
        state_dict, files = _open_lazily(files), []
    call = drop_in.get()
    is_placed = load_config.device_map is not None or load_config.hf_quantizer is not None
    with ReadQueue(WHAT) as queue:
        token = _load.set(_Load(queue, files, call.device if call and not is_placed else None))
        try:
            return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
        finally:
            _load.reset(token)


def _reason_to_stand_aside(files: list[str], load_config: Any) -> str | None:
    from transformers.modeling_utils import _is_on_hf_mount

    if integrations.is_deepspeed_zero3_enabled():
        return "DeepSpeed ZeRO-3 places the weights"
    if _needs_headrace(files):
        return None
    if load_config.disable_mmap or _is_on_hf_mount(files[0]):
        return "transformers reads whole files where it may not map them"
    if not files[0].endswith(".safetensors") and not zipfile.is_zipfile(files[0]):
        return "the weights are in PyTorch's legacy format"
    return None


def _needs_headrace(files: list[Any]) -> bool:
    from headrace._patch.compressed_files import is_compressed

    return drop_in.get() is not None or any(map(is_compressed, files))


def _open_lazily(files: list[Any]) -> dict[str, Any]:
    from headrace._patch.lazy_tensor import open_lazily

    each = [open_lazily(file, with_ties=drop_in.get() is not None) for file in files]
    return {name: tensor for tensors in each for name, tensor in tensors.items()}


def _convert(original: Original, model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers has opened the files by now, and so has raised its own errors for them."""
    from headrace._patch.lazy_tensor import make_lazy

    if (load := _load.get()) and load.mapped_files:
        state_dict = make_lazy(state_dict, load.mapped_files, WHAT)
    return original(model, state_dict, *args, **kwargs)


def _materialize(
    original: Original,
    thread_pool: Any,
    tensor: Any,
    device: Any = None,
    dtype: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Gives a future of the tensor, or without a pool a function that reads it."""
    from headrace._patch.lazy_tensor import LazyTensor

    if (load := _load.get()) is None or not isinstance(tensor, LazyTensor):
        return original(thread_pool, tensor, device, dtype, *args, **kwargs)
    queue, place = load.queue, torch.device(load.device or ("cpu" if device is None else device))
    # Without a device, transformers' job only records. It gives None for another rank's expert.
    lazy = original(None, tensor, None, dtype, *args, **kwargs)()
    if (call := drop_in.get()) and call.record:
        return functools.partial(call.record, lazy)
    if not isinstance(lazy, LazyTensor) or not queue.serves(lazy, place):
        move = functools.partial(_moved, lazy, place)
        return move if thread_pool is None else thread_pool.submit(move)
    if thread_pool is None:  # transformers is short of memory, so nothing may be read ahead.
        return lambda: queue.take(queue.add(lazy, place))
    return _Arrival(queue, lazy, place)


def _moved(tensor: Any, device: torch.device) -> Any:
    return None if tensor is None else tensor.to(device)


class _Arrival(Future[Any]):
    """The thread that asks for the result does the waiting, so no thread contends for the GIL.

    It stands for a job of transformers' pool, whose threads are never in inference mode.
    """

    def __init__(self, queue: ReadQueue, lazy: LazyTensor, device: torch.device) -> None:
        super().__init__()
        self._queue = queue
        with torch.inference_mode(mode=False):
            self._request = queue.add(lazy, device)

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            with torch.inference_mode(mode=False):
                self.set_result(self._queue.take(self._request))
        return super().result(timeout)
