"""PyTorch."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from headrace import _core
from headrace._arguments import HOST, Shape, Stream
from headrace._core import TensorSpec
from headrace._errors import UnsupportedError
from headrace._memory.dtypes import CODES, DLPACK, FLOAT4
from headrace._memory.frameworks.base import Framework, Read
from headrace._memory.frameworks.torch_blocks import in_blocks
from headrace._memory.view import NOT_CONTIGUOUS, View

HOLDS_A_HUGE_PAGE = 4 << 20  # Memory of this size holds one, however it is aligned.


class Torch(Framework):
    name = "PyTorch"
    module = "torch"
    oldest_version = (2, 8)  # For `float4_e2m1fn_x2`.
    has_streams = True
    has_views = True

    @functools.cached_property
    def _dtypes(self) -> dict[str, Any]:
        theirs = {name: name for name in DLPACK} | {FLOAT4: f"{FLOAT4}_x2"}
        return {ours: getattr(self._module, name) for ours, name in theirs.items()}

    @functools.cached_property
    def _names(self) -> dict[Any, str]:
        return {dtype: name for name, dtype in self._dtypes.items()}

    def owns(self, value: object) -> bool:
        torch = self._module
        return isinstance(value, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage))

    def view(self, tensor: Any) -> View:
        torch = self._module
        if not isinstance(tensor, torch.Tensor):
            storage = tensor.untyped()
            tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._require_plain(tensor)
        dtype, shape = self._names[tensor.dtype], tuple(tensor.shape)
        if dtype == FLOAT4:
            shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
        flaw = "" if tensor.is_contiguous() else NOT_CONTIGUOUS
        if tensor.is_conj() or tensor.is_neg():
            flaw = "lazily conjugated or negated"
        device = tensor.device.index if tensor.is_cuda else HOST
        # An asynchronous copy may still be using pinned memory.
        is_pinned = device == HOST and torch.cuda.is_initialized() and tensor.is_pinned()
        stream = self.current_stream(self.current_gpu() if is_pinned else device)
        # The storage, since the tensor could be given another while the transfer runs.
        owner = tensor.untyped_storage()
        return View(
            owner, tensor.data_ptr(), tensor.nbytes, dtype, shape, device, stream, flaw=flaw
        ).with_strides(element_strides(tensor, dtype) if flaw else ())

    def maker(self, spec: TensorSpec, device: int) -> Callable[[], Any]:
        shape = spec.shape
        if spec.dtype not in self._dtypes:
            raise self.lacks(spec.dtype, spec.numpy_type)
        if spec.dtype == FLOAT4:
            if shape[-1] % 2:
                raise self.lacks(f"{FLOAT4} with an odd last axis", "")
            shape = (*shape[:-1], shape[-1] // 2)
        place = "cpu" if device == HOST else f"cuda:{device}"
        tensors = self._alike(shape, self._dtypes[spec.dtype], place)
        if device == HOST and spec.nbytes >= HOLDS_A_HUGE_PAGE:
            return map(on_huge_pages, tensors).__next__
        return tensors.__next__

    def address_of(self, tensor: Any) -> int:
        return int(tensor.data_ptr())

    def bulk_maker(self, spec: TensorSpec, device: int, count: int) -> Callable[[], Any]:
        make = self.maker(spec, device)
        return make if device == HOST else in_blocks(self._module, make, spec.nbytes, count, device)

    def dense(self, tensor: Any) -> Any:
        if not isinstance(tensor, self._module.Tensor):
            return tensor
        self._require_plain(tensor)
        if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
            return tensor
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    def as_strided(self, dense: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        # Unlike `Tensor.as_strided`, this gives a tensor that autograd does not take for a view.
        return dense.new_empty(0).set_(dense.untyped_storage(), offset, shape, strides)

    def zeros_beside(self, tensor: Any, count: int) -> Any:
        return tensor.new_zeros(count)

    def identity(self, tensor: Any) -> object:
        if not isinstance(tensor, self._module.Tensor):
            return None
        return tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg()

    def current_gpu(self) -> int:
        return self._module.cuda.current_device() if self._module.cuda.is_initialized() else 0

    def current_stream(self, device: int) -> Stream | None:
        if device == HOST:
            return None
        return self._module.cuda.current_stream(device).cuda_stream, device

    def making_current(self, stream: Stream) -> Any:
        cuda, (handle, device) = self._module.cuda, stream
        return cuda.stream(
            cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)
        )

    def stream_in_use(self) -> Stream | None:
        is_started = self._module.cuda.is_initialized()
        return self.current_stream(self.current_gpu()) if is_started else None

    def quick_reader(self, kind: type, read_slowly: Read) -> _core.QuickReader | None:
        torch = self._module
        current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # CPU builds lack it.
        if kind not in (torch.Tensor, torch.nn.Parameter) or current_stream is None:
            return None
        types = [(*fields, CODES[name]) for name, fields in DLPACK.items()]
        return _core.QuickReader.for_torch(kind, types, current_stream, read_slowly)

    def mark_changed(self, tensor: Any) -> None:
        if isinstance(tensor, self._module.Tensor) and not tensor.is_inference():
            self._module.autograd.graph.increment_version(tensor)

    def require_device(self, device: int) -> None:
        if device != HOST and not self._module.cuda.is_available():
            raise UnsupportedError(
                "this PyTorch cannot use CUDA. Install one that is built for it."
            )

    def _alike(self, shape: Shape, dtype: Any, place: str) -> Iterator[Any]:
        first = self._module.empty(shape, dtype=dtype, device=place)
        yield first
        # Parsing those arguments takes as long as allocating does, and `empty_like` has none.
        yield from map(self._module.empty_like, itertools.repeat(first))

    def _require_plain(self, tensor: Any) -> None:
        if tensor.is_meta:
            fault = (
                "on the meta device, with no memory. Build its module on a real device, as under "
                '`with torch.device("cuda")`, which also sets the buffers that no file holds'
            )
        elif not (tensor.is_cuda or tensor.is_cpu):
            fault = f"on {tensor.device}, which is neither the host nor a CUDA GPU"
        elif tensor.layout != self._module.strided or tensor.is_nested:
            fault = "sparse or nested. Make it dense first"
        elif tensor.dtype not in self._names:
            fault = f"of type {tensor.dtype}, which Headrace lacks"
        elif type(tensor).__torch_dispatch__ is not self._module.Tensor.__torch_dispatch__:
            fault = f"a {type(tensor).__name__}, whose values are not its memory"
            if hasattr(tensor, "full_tensor"):
                fault += (
                    ". Save and load it with headrace.torch.checkpoint, or save its full_tensor()"
                )
        elif tensor.numel() and tensor.untyped_storage().nbytes() < bytes_reached(tensor):
            fault = "without memory: its storage has been freed or shrunk"
        else:
            return
        raise UnsupportedError(f"the tensor is {fault}.")


def on_huge_pages(tensor: Any) -> Any:
    """Asks for huge pages, as NumPy does: faults on small pages would cost more than the copy."""
    _core.prefer_huge_pages((tensor.data_ptr(), tensor.nbytes))
    return tensor


def element_strides(tensor: Any, dtype: str) -> Shape:
    """PyTorch counts float4 in pairs. Pairs with gaps between them have no such strides."""
    if dtype != FLOAT4:
        return tuple(tensor.stride())
    *outer, last = tensor.stride() or (1,)
    return (*(2 * stride for stride in outer), 1) if last == 1 else ()


def bytes_reached(tensor: Any) -> int:
    last = tensor.numel() - 1
    if not tensor.is_contiguous():
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return int((tensor.storage_offset() + last + 1) * tensor.element_size())
