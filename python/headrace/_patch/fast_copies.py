"""A block in which PyTorch's copies between pageable memory and a GPU go through the engine."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from headrace import _core
from headrace._arguments import HOST, Stream
from headrace._io.copy import gapless_order
from headrace._memory.frameworks.torch import on_huge_pages
from headrace._patch import module_copies
from headrace._patch.copy_queue import SMALL, CopyQueue
from headrace._patch.module_copies import PLAIN_TYPES
from headrace._patch.tally import not_sped_up

_SUBCLASS = "some tensors are of a subclass"
_OBSERVED = "the program traces PyTorch's calls"

# What PyTorch calls between the copies of a module. None of it touches a tensor's bytes.
_WITHOUT_BYTES = {
    *(getattr(Tensor, it).__get__ for it in ("device", "dtype", "grad", "is_meta", "shape")),
    vars(torch._C.TensorBase)["data"].__set__,
    Tensor.dim,
    Tensor.is_complex,
    Tensor.is_floating_point,
    torch._C._set_grad_enabled,
    torch._has_compatible_shallow_copy_type,
}


@contextlib.contextmanager
def fast_copies(what: str, *, batched: bool = False) -> Iterator[None]:
    """Speeds up this thread's `Tensor.to`, `.cuda`, `.cpu` and `.copy_`, with the same results.

    `what` names the call in the tally. Each copy is done when it returns, unless they are
    `batched`, which is about twice as fast. Their bytes then arrive before any other use of any
    tensor, and before the block ends, and their sources are kept until it ends. So batch only code
    that reaches tensors' memory through PyTorch alone, on this thread, and makes no new sources.
    """
    with contextlib.closing(CopyQueue(what, batched)) as queue, _FastCopies(queue):
        yield


class _FastCopies(TorchFunctionMode):  # type: ignore[misc]
    """A handler gets arguments that PyTorch has checked. It returns None to leave them to it."""

    def __init__(self, queue: CopyQueue) -> None:
        super().__init__()
        self._queue = queue

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        has_subclass = not PLAIN_TYPES.issuperset(types)
        if func in _WITHOUT_BYTES and not has_subclass:
            return func(*args, **kwargs)
        if func in _HANDLERS:
            if has_subclass or _is_observed():
                not_sped_up(self._queue.what, _SUBCLASS if has_subclass else _OBSERVED)
            elif (result := _HANDLERS[func](self, *args, **kwargs)) is not None:
                return result
        self._queue.finish()
        return func(*args, **kwargs)

    def cuda(self, source: Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
        device = torch.device("cuda") if device is None else torch.device(device)
        return self.to(source, device, None, *args, **kwargs) if device.type == "cuda" else None

    def cpu(self, source: Tensor, **kwargs: Any) -> Tensor | None:
        return self.to(source, "cpu", **kwargs)

    def to(self, source: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        try:
            device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        except (TypeError, RuntimeError):  # It lacks the argument `copy`.
            return None
        if device is None:
            return None
        is_kept = dtype in (None, source.dtype) and memory_format is None
        if is_kept and _is_on(source, device) and not _obstacle_in(source):
            return source  # A tied parameter comes twice, which must not end the batch.
        if not self._suits(source, device, dtype or source.dtype, non_blocking):
            return None
        new = torch.empty_like(source, device=device, dtype=dtype, memory_format=memory_format)
        return new if self._fill(new, source, non_blocking) else None

    def copy_(
        self, destination: Tensor, other: Any, non_blocking: bool = False, **unknown: Any
    ) -> Tensor | None:
        if unknown or not isinstance(other, Tensor):
            return None
        if not self._suits(other, destination.device, destination.dtype, non_blocking):
            return None
        if not self._is_clear(other, _obstacle_in(destination)):
            return None
        is_frozen = destination.is_inference() and not torch.is_inference_mode_enabled()
        if is_frozen or other.shape != destination.shape:
            return None
        if not self._fill(destination, other, non_blocking):
            return None
        if not destination.is_inference():
            torch.autograd.graph.increment_version(destination)
        return destination

    def _suits(
        self, source: Tensor, device: torch.device, dtype: torch.dtype, non_blocking: bool
    ) -> bool:
        """What can be told before a destination is allocated."""
        if not module_copies.crosses_pcie(source.device.type, device.type):
            return False
        if non_blocking and source.is_cuda:
            return False  # PyTorch gives pinned memory, and returns before it is filled.
        if not self._is_clear(source, _obstacle_in(source) or _obstacle_to_cast(source, dtype)):
            return False
        joins_batch = self._queue.is_batched and dtype == source.dtype
        return bool(source.nbytes >= (1 if joins_batch else SMALL))

    def _is_clear(self, source: Tensor, obstacle: str | None) -> bool:
        """Tallies the obstacle, if the copy had anything to gain."""
        if obstacle and (obstacle == _SUBCLASS or source.numel() * source.itemsize >= SMALL):
            not_sped_up(self._queue.what, obstacle)
        return obstacle is None

    def _fill(self, destination: Tensor, source: Tensor, non_blocking: bool) -> bool:
        """Returns False, with nothing written, if PyTorch must make the copy."""
        on_gpu, on_host = (source, destination) if source.is_cuda else (destination, source)
        if _core.device_of(on_host.data_ptr()) != HOST:
            return False  # It is pinned, so PyTorch's copy is as fast, and need not block.
        obstacle = _obstacle_on_gpu(on_gpu) or _obstacle_between(destination, source)
        if not self._is_clear(source, obstacle):
            return False
        stream = _current_stream(on_gpu)
        if destination.dtype == source.dtype:
            self._queue.add(destination, source, stream)
        else:
            self._cast(destination, source, non_blocking, stream)
        return True

    def _cast(
        self, destination: Tensor, source: Tensor, non_blocking: bool, stream: Stream | None
    ) -> None:
        """Takes PyTorch's steps, with its one temporary: the host casts, unless `non_blocking`.

        The host and the GPU give different bits for NaN, so the place is part of the result.
        """
        self._queue.finish()
        if source.is_cpu and not non_blocking:
            cast = on_huge_pages(torch.empty_like(source, dtype=destination.dtype)).copy_(source)
            self._queue.copy_now(destination, cast, stream)
        else:
            uncast = torch.empty_like(destination, dtype=source.dtype)
            self._queue.copy_now(uncast, source, stream)
            (on_huge_pages(destination) if destination.is_cpu else destination).data.copy_(uncast)


_HANDLERS: dict[object, Callable[..., Tensor | None]] = {
    getattr(Tensor, name): getattr(_FastCopies, name) for name in ("to", "cuda", "cpu", "copy_")
}


def _is_observed() -> bool:
    """Whether a tracer, or a mode of the program's, expects to see PyTorch's own copy."""
    modes = torch.overrides._get_current_function_mode_stack()
    return (
        any(not isinstance(mode, _FastCopies | DeviceContext) for mode in modes)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    if tensor.is_cuda and device == torch.device("cuda"):
        device = torch.device("cuda", torch.cuda.current_device())
    return bool(tensor.device == device)


def _obstacle_in(tensor: Tensor) -> str | None:
    """None if its values are its memory, and autograd need not record a copy of them."""
    if type(tensor) not in PLAIN_TYPES:
        return _SUBCLASS
    if tensor.requires_grad and torch.is_grad_enabled():
        return "autograd records some copies"
    is_in_memory = tensor.is_cpu or tensor.is_cuda
    if is_in_memory and torch._C._dispatch_keys(tensor) in _plain_keys(tensor.device):
        return None
    return "some tensors are not plain arrays"


@functools.cache
def _plain_keys(device: torch.device) -> list[object]:
    """A tensor that is sparse, quantised, lazily negated or wrapped has other dispatch keys."""
    keys: list[object] = []
    for is_inference in (False, True):
        with torch.inference_mode(is_inference):
            keys.append(torch._C._dispatch_keys(torch.empty(0, device=device)))
    return keys


def _obstacle_to_cast(source: Tensor, dtype: torch.dtype) -> str | None:
    if dtype == source.dtype or (dtype.is_floating_point and source.is_floating_point()):
        return None
    return "some casts are not between floating types"


def _obstacle_on_gpu(tensor: Tensor) -> str | None:
    if not tensor.is_cuda:
        return None
    if _core.device_of(tensor.data_ptr()) != tensor.get_device():
        return "NVIDIA's driver does not know the memory"
    if _is_integrated(tensor.get_device()):
        return "the GPU shares the host's memory"  # Sources that are kept would take it twice.
    return "a graph is being captured" if torch.cuda.is_current_stream_capturing() else None


@functools.cache
def _is_integrated(gpu: int) -> bool:
    return bool(torch.cuda.get_device_properties(gpu).is_integrated)


def _obstacle_between(destination: Tensor, source: Tensor) -> str | None:
    if destination.is_contiguous() and source.is_contiguous():
        return None
    order = gapless_order(source.shape, source.stride())
    is_alike = order is not None and order == gapless_order(source.shape, destination.stride())
    return None if is_alike and destination.dtype == source.dtype else "some tensors are strided"


def _current_stream(tensor: Tensor) -> Stream | None:
    gpu = tensor.get_device()
    return (torch.cuda.current_stream(gpu).cuda_stream, gpu) if tensor.is_cuda else None
