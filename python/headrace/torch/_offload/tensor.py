"""The tensor that stands for a streamed weight in its module."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from headrace._errors import UnsupportedError
from headrace.torch._offload.layer import Layer
from headrace.torch._offload.operators import (
    instances_in,
    keeps_arguments,
    map_instances,
    written_by,
)
from headrace.torch._offload.streamer import Streamer
from headrace.torch._offload.window import tensor_in

aten = torch.ops.aten

_NEED_COPIES = {aten._conj, aten._neg_view, aten.set_}
"""These would share the weight's memory in a way that another `StreamedTensor` cannot express."""

_NEED_NO_VALUES = {
    aten.empty_like.default,
    aten.new_empty.default,
    aten.new_full.default,
    aten.new_ones.default,
    aten.new_zeros.default,
    aten.ones_like.default,
    aten.zeros_like.default,
}

_NO_ADDRESS = (
    "a streamed weight has no lasting address, so only PyTorch's operators can read it. Give other "
    "code its clone()."
)


@dataclass(frozen=True)
class Source:
    """Where a weight and all its views get their values."""

    name: str
    streamer: Streamer
    layer: Layer


class StreamedTensor(torch.Tensor):  # type: ignore[misc]
    """It has a weight's shape, type and device, but no memory.

    PyTorch hands each operation on it to `__torch_dispatch__`, whoever calls it, and so no hook on
    a module is needed. A view of it is another such tensor. So nothing points into the window but
    the arguments of one operation, and every write is seen.
    """

    source: Source
    meta: torch.Tensor
    """The same view of a meta tensor that stands for the whole weight."""

    # PyTorch leaves some fused kernels if an argument has this method, and its results then differ.
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, source: Source, meta: torch.Tensor, device: torch.device) -> StreamedTensor:
        self: StreamedTensor = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        # Or an extension, or a tensor that is given this one as its `data`, would read address 0.
        torch._C._set_storage_data_ptr_access_error_msg(self.untyped_storage()._cdata, _NO_ADDRESS)
        self.source, self.meta = source, meta
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `torch.compile` must not trace the scheduling. Importing it only to say so takes seconds.
        dispatch = _untraced_dispatch if "torch._dynamo" in sys.modules else _dispatch
        return dispatch(op, args, kwargs or {})

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        if value is not self:
            self.refuse_write()

    def data_ptr(self) -> NoReturn:
        raise UnsupportedError(f"cannot point to {self.source.name!r}: {_NO_ADDRESS}")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._plain_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __format__(self, specification: str) -> str:
        return format(self.item() if self.ndim == 0 else repr(self), specification)

    def __repr__(self) -> str:
        facts = f"size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        return f"StreamedTensor({self.source.name!r}, {facts})"

    def refuse_write(self) -> NoReturn:
        raise UnsupportedError(
            f"cannot change the streamed weight {self.source.name!r}, which comes from its file "
            "for each use. Save the changed model and offload that, or if a norm is updating its "
            "statistics, call eval()."
        )

    def _plain_copy(self) -> Any:
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy


def refuse_backward(name: str, _gradient: object = None) -> NoReturn:
    raise UnsupportedError(
        f"a backward pass has reached the streamed weight {name!r}, but an offloaded module is for "
        "inference only."
    )


def _dispatch(op: Any, args: Any, kwargs: Any) -> Any:
    if op is aten._has_compatible_shallow_copy_type.default:
        # `Module.to` then assigns to `data`, which judges the new value.
        return isinstance(args[0], StreamedTensor)
    if op.is_view and isinstance(args[0], StreamedTensor):
        return _view(op, args, kwargs)
    if op in _NEED_NO_VALUES:
        device = kwargs.get("device") or args[0].device
        return op(args[0].meta, *args[1:], **kwargs | {"device": device})
    if op is aten._to_copy.default:
        _stop_autocast_cache()
    for written in written_by(op, args, kwargs, StreamedTensor):
        written.refuse_write()
    return _run(op, args, kwargs)


_untraced_dispatch = torch._disable_dynamo(_dispatch)


def _stop_autocast_cache() -> None:
    """It would keep a cast copy of every weight. The end of the autocast block undoes this."""
    torch.autocast_increment_nesting()
    if torch.autocast_decrement_nesting() > 0:
        torch.set_autocast_cache_enabled(False)


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    base, *rest = args
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return op.decompose(*args, **kwargs)  # It may copy instead, as `reshape` and `to` do.
    # Autograd ties a view to its base, and both must be inference tensors or neither.
    with torch.inference_mode(base.is_inference()), torch.no_grad():
        if op.overloadpacket in _NEED_COPIES:
            return op(base.clone(), *rest, **kwargs)
        views = op(base.meta, *rest, **kwargs)
        return map_instances(
            lambda meta: StreamedTensor(base.source, meta, base.device), views, torch.Tensor
        )


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    tensors = instances_in((args, kwargs), StreamedTensor)
    first = tensors[0].source
    if torch._C._current_graph_task_id() != -1:
        refuse_backward(first.name)
    layers = list({tensor.source.layer: None for tensor in tensors})
    streamer = first.streamer
    if (
        op.overloadpacket in _NEED_COPIES
        or keeps_arguments(op)
        or any(tensor.source.streamer is not streamer for tensor in tensors)
        or sum(layer.size for layer in layers) > streamer.window.size
    ):
        args, kwargs = map_instances(torch.clone, (args, kwargs), StreamedTensor)
        return op(*args, **kwargs)

    with streamer.lock, _as_outside_dispatch():
        streamer.fetch(layers)
        args, kwargs = map_instances(_in_window, (args, kwargs), StreamedTensor)
        window = streamer.window.memory.untyped_storage()

        def detached(result: torch.Tensor) -> torch.Tensor:
            # Some operators give back their argument though their schema does not say so, and a
            # sparse tensor keeps those that it was made from.
            may_alias = result.layout != torch.strided or result.untyped_storage() is window
            return result.clone() if may_alias else result

        return map_instances(detached, op(*args, **kwargs), torch.Tensor)


def _as_outside_dispatch() -> Any:
    """In inference mode, `linear` and `matmul` arrive whole, and still have to choose a kernel.

    They go by whether a view of the weight requires a gradient, which autograd must then track.
    """
    if torch.is_inference_mode_enabled():
        return torch.overrides.enable_reentrant_dispatch()
    return contextlib.nullcontext()


def _in_window(tensor: StreamedTensor) -> torch.Tensor:
    source = tensor.source
    window = source.streamer.window
    offset = window.offsets[source.layer] + source.layer.offsets[source.name]
    if not (tensor.requires_grad and torch.is_inference_mode_enabled()):
        return tensor_in(window.memory, offset, tensor.meta)
    with torch.inference_mode(mode=False):
        return tensor_in(window.memory, offset, tensor.meta).requires_grad_()
