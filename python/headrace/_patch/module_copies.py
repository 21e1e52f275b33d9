"""Speeds up PyTorch's calls that copy a whole module or optimizer to a GPU, or from it.

PyTorch's own code still runs, under `fast_copies`. This module only decides whether that pays, and
whether the copies may be batched.
"""

from __future__ import annotations

import functools
import importlib

import torch

from headrace._patch.patcher import Patcher, require

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from types import ModuleType
    from typing import Any

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))

# PyTorch has copied this much by the time that the engine has its threads and pinned memory.
_WORTH_STARTING = 128 << 20
# It copies this much in the time that Python takes to queue one tensor.
_WORTH_QUEUING = 1 << 20

_MODULE_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_OPTIMIZER_HOOKS = ("_optimizer_load_state_dict_post_hooks",)


def patch(patcher: Patcher, module: ModuleType) -> None:
    require(torch._C._nn, "_parse_to")
    require(torch.overrides, "_get_current_function_mode_stack")
    require(torch.autograd.forward_ad, "_current_level")
    require(importlib.import_module("torch.utils._device"), "DeviceContext")
    for name in ("_dispatch_keys", "_len_torch_dispatch_stack", "_set_grad_enabled", "TensorBase"):
        require(torch._C, name)
    require(torch.jit, "is_tracing")
    require(torch, "_has_compatible_shallow_copy_type")
    patcher.wrap(module.nn.Module, "to", functools.partial(_move, None))
    patcher.wrap(module.nn.Module, "cuda", functools.partial(_move, "cuda"))
    patcher.wrap(module.nn.Module, "cpu", functools.partial(_move, "cpu"))
    patcher.wrap(module.nn.Module, "load_state_dict", _load_module)
    patcher.wrap(module.optim.Optimizer, "load_state_dict", _load_optimizer)


def crosses_pcie(one: str, other: str) -> bool:
    """For a copy between two types of device."""
    return one != other and {one, other} == {"cpu", "cuda"}


def _move(place: str | None, original: Callable[..., Any], self: Any, *args: Any, **kw: Any) -> Any:
    call = functools.partial(original, self, *args, **kw)
    if torch.compiler.is_compiling():
        return call()
    if place is None:
        device, _, non_blocking, _ = torch._C._nn._parse_to(*args, **kw)
        if device is None or (non_blocking and device.type == "cpu"):  # That gives pinned memory.
            return call()
        place = device.type
    if not _pays(_tensors_of(self), {place}):
        return call()
    return _run("module.to", call, _is_stock_module(self, "_apply"))


def _load_module(original: Callable[..., Any], self: Any, *args: Any, **kw: Any) -> Any:
    call = functools.partial(original, self, *args, **kw)
    state = args[0] if args else kw.get("state_dict")
    assigns = args[2] if len(args) > 2 else kw.get("assign")
    if assigns or torch.compiler.is_compiling():
        return call()
    # Looking at the values of any other mapping could load them.
    tensors = list(dict.values(state)) if isinstance(state, dict) else []
    if not _pays(tensors, _places_of(_tensors_of(self))):
        return call()
    is_stock = _is_stock_module(self, "_load_from_state_dict", "set_extra_state", *_MODULE_HOOKS)
    return _run("load_state_dict", call, is_stock and _are_plain(tensors))


def _load_optimizer(original: Callable[..., Any], self: Any, *args: Any, **kw: Any) -> Any:
    call = functools.partial(original, self, *args, **kw)
    if torch.compiler.is_compiling():
        return call()
    tensors = list(_leaves(args[0] if args else kw.get("state_dict")))
    parameters = list(_leaves(self.param_groups))
    if not _pays(tensors, _places_of(parameters)):
        return call()
    is_stock = _is_stock(self, "__setstate__", *_OPTIMIZER_HOOKS)
    return _run("load_state_dict", call, is_stock and _are_plain(tensors + parameters))


def _run(what: str, call: Callable[[], Any], is_stock: bool) -> Any:
    from headrace._patch.fast_copies import fast_copies

    with fast_copies(what, batched=is_stock):
        return call()


def _modules_of(module: torch.nn.Module) -> Iterable[Any]:
    """Some models have a list called `modules`, which hides the method. PyTorch's move works."""
    return (each for _, each in torch.nn.Module.named_modules(module))


def _tensors_of(module: torch.nn.Module) -> Iterator[Any]:
    """Cheaper than `parameters()`, since some programs call `to` at every step."""
    for each in _modules_of(module):
        yield from each._parameters.values()
        yield from each._buffers.values()


def _leaves(value: object) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in dict.values(value) if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _places_of(values: Iterable[Any]) -> set[str]:
    return {it.device.type for it in values if type(it) in PLAIN_TYPES}


def _pays(values: Iterable[Any], places: set[str]) -> bool:
    """Whether enough of these tensors would be staged on their way to such devices."""
    has_cuda = torch.cuda.is_initialized()
    from_gpu = has_cuda and any(crosses_pcie("cuda", place) for place in places)
    from_host = any(crosses_pcie("cpu", place) for place in places)
    total = 0
    for it in values if from_gpu or from_host else ():
        if type(it) not in PLAIN_TYPES or not (from_gpu if it.is_cuda else from_host and it.is_cpu):
            continue
        if it.layout == torch.strided and not (has_cuda and it.is_cpu and it.is_pinned()):
            total += it.nbytes - _WORTH_QUEUING
    return total >= _WORTH_STARTING


def _are_plain(values: Iterable[Any]) -> bool:
    return all(type(it) in PLAIN_TYPES for it in values if isinstance(it, torch.Tensor))


def _is_stock_module(module: torch.nn.Module, *names: str) -> bool:
    is_stock = all(_is_stock(each, *names) for each in _modules_of(module))
    return is_stock and _are_plain(_tensors_of(module))


def _is_stock(owner: object, *names: str) -> bool:
    """Whether each of these attributes is a method of PyTorch's own, or an empty dict of hooks."""
    return all(
        not value
        if isinstance(value, dict)
        else getattr(value, "__globals__", {}).get("__name__", "").startswith("torch.")
        for value in (getattr(owner, name, None) for name in names)
    )
