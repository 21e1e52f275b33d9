"""The interface to a framework, and its implementation for Headrace's own arrays."""

import contextlib
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from headrace import _core
from headrace._arguments import HOST, Shape, Stream
from headrace._core import TensorSpec
from headrace._errors import UnsupportedError
from headrace._memory.array import Array
from headrace._memory.dtypes import import_optional, void_bits
from headrace._memory.view import Fields, View

Read: TypeAlias = Callable[[Any], Fields]


class Framework(ABC):
    name: str
    module: str
    oldest_version: tuple[int, ...] = ()
    has_host = True
    has_gpu = True
    has_streams = False
    has_views = False
    has_own_queue = False
    """Its work may not have reached the driver when a call returns."""

    def __init__(self) -> None:
        self._module = import_optional(self.module, f'framework="{self.module}"')

    @functools.cached_property
    def is_too_old(self) -> bool:
        return tuple(map(int, re.findall(r"\d+", self._module.__version__))) < self.oldest_version

    def require_supported(self) -> "Framework":
        if self.is_too_old:
            raise UnsupportedError(
                f"{self.name} {self._module.__version__} is too old for Headrace. "
                f"Upgrade it to {'.'.join(map(str, self.oldest_version))} or later."
            )
        return self

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether the value is one of its tensors."""

    @abstractmethod
    def view(self, tensor: Any) -> View: ...

    @abstractmethod
    def maker(self, spec: TensorSpec, device: int) -> Callable[[], Any]:
        """Makes one or more dense tensors of that spec, from the framework's own allocator."""

    @abstractmethod
    def address_of(self, tensor: Any) -> int:
        """The address of a tensor that a maker has just made."""

    def bulk_maker(self, spec: TensorSpec, device: int, count: int) -> Callable[[], Any]:
        """A maker for just `count` tensors of a large load, which may make some ahead of time."""
        return self.maker(spec, device)

    def recycling_maker(
        self, spec: TensorSpec, device: int, recycler: _core.Recycler
    ) -> Callable[[], Any]:
        """Its tensors are freed without a wait for the GPU, as most allocators' are."""
        return self.maker(spec, device)

    def dense(self, tensor: Any) -> Any:
        """A tensor whose memory holds the values that the user sees, in C order."""
        return tensor

    def as_strided(self, dense: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        """With `has_views`: a view of a new tensor's memory. The numbers count elements."""
        raise NotImplementedError

    def zeros_beside(self, tensor: Any, count: int) -> Any:
        """With `has_views`: that many zeros, of the tensor's type and on its device."""
        raise NotImplementedError

    def identity(self, tensor: Any) -> object:
        """A key that is equal for tied tensors, or None if the address alone identifies them."""
        return None

    def current_gpu(self) -> int:
        return 0

    def current_stream(self, device: int) -> Stream | None:
        return None

    def making_current(self, stream: Stream) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def stream_in_use(self) -> Stream | None:
        """The current stream of the current GPU, if the framework has started one."""
        return None

    def await_result(self, result: object) -> None:  # noqa: B027
        """With `has_own_queue`: waits until the framework's tensors in `result` are computed."""

    def quick_reader(self, kind: type, read_slowly: Read) -> _core.QuickReader | None:
        """Reads arrays of type `kind` for a launch, since `view` would double the launch's time."""
        return None

    def mark_changed(self, tensor: Any) -> None:  # noqa: B027
        """Called for a tensor that is filled in place."""

    def require_device(self, device: int) -> None:
        if not (self.has_host if device == HOST else self.has_gpu):
            place = "on the host" if device == HOST else "on a GPU"
            raise UnsupportedError(f"{self.name} has no arrays {place}. Choose another framework.")

    def lacks(self, dtype: str, numpy_type: str) -> UnsupportedError:
        hint = 'Load it with framework="numpy".' if numpy_type else "Leave out framework=."
        if bits := void_bits(numpy_type):
            saved = "bfloat16" if bits == 16 else "float8_e4m3fn"
            hint = f"If it holds a type such as {saved}, say so: dtype={{name: {saved!r}}}."
        return UnsupportedError(f"{self.name} has no type {numpy_type or dtype}. {hint}")


class Native(Framework):
    name = "hr.Array"
    module = "headrace"

    def owns(self, value: object) -> bool:
        return isinstance(value, Array)

    def view(self, tensor: Array) -> View:
        return tensor._view()

    def maker(self, spec: TensorSpec, device: int) -> Callable[..., Any]:
        if spec.numpy_type:
            raise self.lacks(spec.dtype, spec.numpy_type)
        memory = _core.MemoryKind.pageable if device == HOST else _core.MemoryKind.device
        return functools.partial(Array, spec.shape, spec.dtype, device, memory)

    def recycling_maker(
        self, spec: TensorSpec, device: int, recycler: _core.Recycler
    ) -> Callable[[], Any]:
        return functools.partial(self.maker(spec, device), recycler)

    def address_of(self, tensor: Array) -> int:
        return tensor._view().address
