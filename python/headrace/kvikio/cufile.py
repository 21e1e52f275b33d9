"""kvikIO's local file, and its futures."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from fcntl import F_GETFL, fcntl
from typing import TYPE_CHECKING, Any, TypeVar

import headrace as hr
from headrace import _core
from headrace._arguments import HOST, Path, Stream, path_bytes, stream_from
from headrace._memory import buffers
from headrace._memory.view import View
from headrace.kvikio import defaults
from headrace.kvikio._errors import UnusableError, as_runtime_errors, unsigned
from headrace.kvikio.defaults import CompatMode

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["CuFile", "IOFuture", "IOFutureStream"]

_Result = TypeVar("_Result")

_FLAGS = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "w+": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
}
_GPU_ROUTES = {CompatMode.OFF: "gds", CompatMode.ON: "staged", CompatMode.AUTO: None}


class IOFuture:
    """What `pread` and `pwrite` return. It keeps the buffer alive, and dropping it waits."""

    def __init__(self, transfer: hr.Transfer) -> None:
        self._transfer = transfer

    def get(self) -> int:
        """Waits, and returns the bytes moved or raises the error."""
        with as_runtime_errors():
            return self._transfer.wait().bytes

    def done(self) -> bool:
        """Whether it has ended, with success or an error."""
        return self._transfer.done()


class IOFutureStream:
    """What the stream calls return. It keeps the buffer alive, and dropping it waits."""

    def __init__(self, transfer: hr.Transfer, stream: Stream) -> None:
        self._future = IOFuture(transfer)
        self._stream = stream

    def check_bytes_done(self) -> int:
        """Waits for the transfer and all of its stream, and returns the bytes moved."""
        count = self._future.get()
        _core.synchronize(self._stream)
        return count


class CuFile:
    """An open regular file. It is thread-safe, and its futures outlive it.

    `flags` is "r", "r+", "w" or "w+". Each call moves `size` bytes, by default all of the buffer,
    which may be on the host or a GPU. A read stops short at the end of the file. The engine sizes
    its own tasks, so `task_size` is only checked.
    """

    def __init__(self, file: Path, flags: str = "r") -> None:
        self._mode = str(flags).replace("b", "", 1)
        if self._mode not in _FLAGS:
            raise hr.ArgumentError(f"there is no mode {flags!r}. Use 'r', 'r+', 'w' or 'w+'.")
        self._gpu_route = _GPU_ROUTES[defaults.get("compat_mode")]
        with as_runtime_errors():
            path = os.fsdecode(_core.local_path(path_bytes(file)))
        if "\0" in path:
            raise hr.ArgumentError(f"cannot open {path!r}: the path holds a null byte")
        with as_runtime_errors():
            # Not blocking, so that a pipe is refused and not waited for.
            self._descriptor = os.open(path, _FLAGS[self._mode] | os.O_NONBLOCK, 0o644)
            self._close_descriptor = weakref.finalize(self, os.close, self._descriptor)
            self._close_descriptor.atexit = False  # Exit handlers may still use the file.
            os.set_blocking(self._descriptor, True)
            self._file = hr.File(path, "r" if self._mode == "r" else "r+")

    @property
    def closed(self) -> bool:
        return self._file.closed

    def close(self) -> None:
        self._close_descriptor()
        with as_runtime_errors():
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        """A descriptor of the file in the given mode, or -1 once it is closed."""
        return -1 if self.closed else self._descriptor

    def open_flags(self) -> int:
        """The status flags of that descriptor."""
        self._require_open()
        return fcntl(self._descriptor, F_GETFL)

    def is_direct_io_supported(self) -> bool:
        """Whether the file takes `O_DIRECT`, and one of the `auto_direct_io` settings is on."""
        is_wanted = defaults.get("auto_direct_io_read") or defaults.get("auto_direct_io_write")
        if self.closed or not is_wanted:
            return False
        try:
            os.close(os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_DIRECT))
        except OSError:
            return False
        return True

    def read(
        self, buf: Any, size: int | None = None, file_offset: int = 0, task_size: int | None = None
    ) -> int:
        """Returns the bytes read."""
        _check_task_size(task_size)
        return self.raw_read(buf, size, file_offset)

    def write(
        self, buf: Any, size: int | None = None, file_offset: int = 0, task_size: int | None = None
    ) -> int:
        """Returns the bytes written."""
        _check_task_size(task_size)
        return self.raw_write(buf, size, file_offset)

    def pread(
        self, buf: Any, size: int | None = None, file_offset: int = 0, task_size: int | None = None
    ) -> IOFuture:
        """Starts a `read`."""
        _check_task_size(task_size)
        window = self._destination(buf, size, 0)
        return IOFuture(self._call(self._file.read_async, window, file_offset))

    def pwrite(
        self, buf: Any, size: int | None = None, file_offset: int = 0, task_size: int | None = None
    ) -> IOFuture:
        """Starts a `write`."""
        _check_task_size(task_size)
        window = self._source(buf, size, 0)
        return IOFuture(self._call(self._file.write_async, window, file_offset))

    def raw_read(
        self, buf: Any, size: int | None = None, file_offset: int = 0, dev_offset: int = 0
    ) -> int:
        """A `read` that starts `dev_offset` bytes into the buffer."""
        window = self._destination(buf, size, dev_offset)
        return self._call(self._file.read, window, file_offset).bytes

    def raw_write(
        self, buf: Any, size: int | None = None, file_offset: int = 0, dev_offset: int = 0
    ) -> int:
        """A `write` that starts `dev_offset` bytes into the buffer."""
        window = self._source(buf, size, dev_offset)
        return self._call(self._file.write, window, file_offset).bytes

    def raw_read_async(
        self,
        buf: Any,
        raw_stream: int,
        size: int | None = None,
        file_offset: int = 0,
        dev_offset: int = 0,
    ) -> IOFutureStream:
        """A `raw_read` into GPU memory, between the stream's earlier and later work."""
        window = self._destination(buf, size, dev_offset)
        return self._enqueue(self._file.read_async, window, file_offset, raw_stream)

    def raw_write_async(
        self,
        buf: Any,
        raw_stream: int,
        size: int | None = None,
        file_offset: int = 0,
        dev_offset: int = 0,
    ) -> IOFutureStream:
        """A `raw_write` from GPU memory, between the stream's earlier and later work."""
        window = self._source(buf, size, dev_offset)
        return self._enqueue(self._file.write_async, window, file_offset, raw_stream)

    def _require_open(self) -> None:
        if self.closed:
            raise UnusableError(f"cannot use {self._file.path!r}: the file is closed")

    def _destination(self, buffer: Any, size: int | None, start: int) -> View:
        self._require_open()
        if self._mode == "w":
            raise UnusableError(f"cannot read {self._file.path!r} in the mode 'w'. Use 'w+'.")
        return _window_of(buffer, size, start, to_fill=True)

    def _source(self, buffer: Any, size: int | None, start: int) -> View:
        self._require_open()
        return _window_of(buffer, size, start, to_fill=False)

    def _call(
        self, move: Callable[..., _Result], window: View, offset: int, **options: Any
    ) -> _Result:
        route = None if window.device == HOST else self._gpu_route
        with as_runtime_errors():
            return move(window, unsigned(offset, "file_offset"), route=route, **options)

    def _enqueue(
        self, start: Callable[..., hr.Transfer], window: View, offset: int, raw_stream: int
    ) -> IOFutureStream:
        if window.device == HOST:
            raise hr.ArgumentError("a stream call needs GPU memory. Use pread or pwrite.")
        stream = stream_from(raw_stream, window.device)
        transfer = self._call(start, window, offset, stream=raw_stream, enqueue=True)
        return IOFutureStream(transfer, stream)


def _window_of(buffer: Any, size: int | None, start: int, *, to_fill: bool) -> View:
    """`size` bytes of the buffer from `start`, by default all the rest. Fortran order is fine."""
    if getattr(getattr(buffer, "flags", None), "f_contiguous", False):
        buffer = buffer.T
    view = buffers.destination(buffer) if to_fill else buffers.source(buffer)
    start = unsigned(start, "dev_offset")
    size = max(view.nbytes - start, 0) if size is None else unsigned(size, "size")
    if start + size > view.nbytes:
        raise hr.OutOfRangeError(
            f"the range ends at {start + size}, but the buffer has only {view.nbytes} bytes"
        )
    return view._replace(address=view.address + start, nbytes=size, dtype="uint8", shape=(size,))


def _check_task_size(task_size: int | None) -> None:
    if task_size is not None:
        unsigned(task_size, "task_size")
