"""What Headrace asks of a framework."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from headrace import _core
from headrace._arguments import HOST, Stream
from headrace._errors import UnsupportedError
from headrace._memory.dtypes import void_bits
from headrace._memory.launch_fields import Fields
from headrace._memory.view import View
from headrace._models.wanted import Form

Read: TypeAlias = Callable[[Any], Fields]
QuickRead: TypeAlias = Read | _core.QuickReader


class Framework(ABC):
    name: str
    has_host = True
    has_gpu = True
    has_streams = False
    has_own_queue = False
    """Its work may not have reached the driver when a call returns."""

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether the value is one of its tensors."""

    @abstractmethod
    def view(self, tensor: Any) -> View: ...

    @abstractmethod
    def maker(self, form: Form, device: int) -> Callable[[], Any]:
        """Makes one or more dense tensors of that form, from the framework's own allocator."""

    @abstractmethod
    def address_of(self, tensor: Any) -> int:
        """Of a tensor that a maker has just given."""

    def bulk_maker(self, form: Form, device: int, count: int) -> Callable[[], Any]:
        """A maker for just `count` tensors of a large load, which may make some ahead of time."""
        return self.maker(form, device)

    def recycled(self, form: Form, device: int, recycler: _core.Recycler) -> Any:
        """A new tensor that is freed without a wait for the GPU, as most allocators' are."""
        return self.maker(form, device)()

    def dense(self, tensor: Any) -> Any:
        """A tensor whose memory holds the values that the user sees, in C order."""
        return tensor

    def identity(self, tensor: Any) -> object:
        """Equal for views that see one memory alike. None where the dense address says as much."""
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
        """For one with its own queue: waits for those of its tensors that `result` holds."""

    def quick_reader(self, kind: type, read_slowly: Read) -> QuickRead | None:
        """For a type of its own. A `view` takes as long as a whole launch should."""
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
