"""CuPy."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from headrace import _core
from headrace._arguments import Shape, Stream
from headrace._core import TensorSpec
from headrace._memory.dtypes import CODES, DLPACK, TYPESTR, name_of, numpy_dtype
from headrace._memory.frameworks.base import Framework, Read
from headrace._memory.view import NOT_CONTIGUOUS, View


class _Handle:
    """A stream, by the CUDA stream protocol."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class CuPy(Framework):
    name = "CuPy"
    module = "cupy"
    oldest_version = (14, 0)  # For `Stream.from_external`.
    has_host = False
    has_streams = True

    def owns(self, value: object) -> bool:
        return isinstance(value, self._module.ndarray)

    def view(self, tensor: Any) -> View:
        dtype, numpy_type = name_of(tensor.dtype)
        device = tensor.device.id
        return View(
            tensor,
            tensor.data.ptr,
            tensor.nbytes,
            dtype,
            tensor.shape,
            device,
            self.current_stream(device),
            flaw="" if tensor.flags.c_contiguous else NOT_CONTIGUOUS,
            numpy_type=numpy_type,
        ).with_strides(tensor.strides, tensor.itemsize)

    def maker(self, spec: TensorSpec, device: int) -> Callable[[], Any]:
        if spec.dtype not in DLPACK:
            raise self.lacks(spec.dtype, spec.numpy_type)
        element = numpy_dtype(spec.dtype)

        def make(shape: Shape = spec.shape) -> Any:
            with self._module.cuda.Device(device):
                return self._module.empty(shape, element)

        try:
            make((0,))
        except (TypeError, ValueError) as error:
            raise self.lacks(spec.dtype, spec.numpy_type) from error
        return make

    def address_of(self, tensor: Any) -> int:
        return int(tensor.data.ptr)

    def dense(self, tensor: Any) -> Any:
        return tensor if tensor.flags.c_contiguous else tensor.copy(order="C")

    def identity(self, tensor: Any) -> object:
        return tensor.data.ptr, tensor.strides

    def current_gpu(self) -> int:
        return int(self._module.cuda.runtime.getDevice())

    def current_stream(self, device: int) -> Stream:
        with self._module.cuda.Device(device):
            return self._module.cuda.get_current_stream().ptr, device

    @contextlib.contextmanager
    def making_current(self, stream: Stream) -> Iterator[None]:
        cuda, (handle, device) = self._module.cuda, stream
        with cuda.Device(device), cuda.Stream.from_external(_Handle(handle)):
            yield

    def stream_in_use(self) -> Stream | None:
        if not _core.gpu_count():
            return None
        try:
            return self.current_stream(self.current_gpu())
        except self._module.cuda.runtime.CUDARuntimeError:  # As when it needs a newer driver.
            return None

    def quick_reader(self, kind: type, read_slowly: Read) -> _core.QuickReader | None:
        # The reader needs a private attribute, which a later CuPy may drop.
        if kind is not self._module.ndarray or not hasattr(kind, "_c_contiguous"):
            return None
        codes = {numpy_dtype(name): CODES[name] for name in TYPESTR}
        return _core.QuickReader.for_cupy(codes, self._module.cuda.get_current_stream, read_slowly)
