"""A drop-in for `torch.cuda.gds` that also works without GDS, and for storages on the host.

It differs from `torch.cuda.gds` in these ways:
- `is_available()` is always true. Any buffer is accepted, on the host too, where the `_async` calls
  wait.
- The engine decides about `O_DIRECT`, and `fd` lacks it. `O_APPEND`, `O_PATH` and `O_TMPFILE` are
  refused. Files must be regular, and readable even with `O_WRONLY`.
- Registering a buffer only checks the argument, and deregistering it waits for its GPU, so repeated
  or unpaired calls pass. `handle` is the descriptor, or None while deregistered.
- A short write is an error. So is a file that another program changes during a read.
- The `_async` calls are queued wherever that is safe, and a load measures the file when it is
  called. Their count is a read-only tensor subclass, any use of which waits for the transfer. The
  file and the count keep the storage alive.
- Errors have the same built-in types, are also `hr.Error`s, and have other messages.
"""

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

import headrace as hr
from headrace import _core
from headrace._arguments import HOST, Path, natural, path_bytes
from headrace._errors import from_core
from headrace._memory import buffers

__all__ = ["GdsFile", "gds_deregister_buffer", "gds_register_buffer", "is_available"]


# Each error is also of the built-in type that `torch.cuda.gds` raises in its place.
class RegistrationError(hr.Error, AssertionError):
    """The file is registered already, or is not registered."""


class TransferError(hr.Error, RuntimeError):
    """A load or a save was refused or failed. Its cause is Headrace's own error."""


class ExistsError(hr.StorageError, FileExistsError):
    """`O_EXCL` found the file."""


_CODES = {errno.ENOENT: "not_found"} | dict.fromkeys(
    (errno.EACCES, errno.EPERM), "permission_denied"
)


def _open_failure(error: OSError, path: bytes) -> hr.Error:
    message = f"cannot open {os.fsdecode(path)!r}: {error.strerror}"
    number = error.errno or 0
    if number != errno.EEXIST:
        return from_core(_CODES.get(number, "io"), message, path, None, number)
    exists = ExistsError(message)
    exists.errno, exists.strerror, exists.path = number, error.strerror, os.fsdecode(path)
    return exists


@contextlib.contextmanager
def _as_runtime_errors() -> Iterator[None]:
    try:
        yield
    except (hr.DeviceError, hr.ArgumentTypeError):
        raise
    except hr.Error as error:
        failure = TransferError(str(error))
        failure.path, failure.offset = error.path, error.offset
        raise failure from error


class _Count(torch.Tensor):  # type: ignore[misc]
    """A 0-d int64 tensor of the bytes moved, or of minus the errno. Any use waits for the transfer.

    The stream continues before the host knows how the transfer ended. So a plain tensor, filled by
    another thread, could still be stale when the user has synchronized.
    """

    _transfer: hr.Transfer

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*_settled(args), **_settled(kwargs or {}))


def _settled(value: Any) -> Any:
    """The same, with a plain tensor for each `_Count`."""
    if type(value) in (list, tuple):
        return type(value)(map(_settled, value))
    if isinstance(value, dict):
        return {name: _settled(item) for name, item in value.items()}
    if not isinstance(value, _Count):
        return value
    try:
        number = value._transfer.wait().bytes
    except hr.Error as error:
        number = -(getattr(error, "errno", None) or 1)
    return torch.tensor(number, dtype=torch.int64, device="cpu")


def is_available() -> bool:
    """Always true, since the calls work with GDS or without it."""
    return True


def gds_register_buffer(s: Any) -> None:
    """Only checks that it is given memory: the engine needs no registration."""
    buffers.view_of(s, "the storage")


def gds_deregister_buffer(s: Any) -> None:
    """Waits for the storage's GPU, and so for the transfers that are queued on it."""
    device = buffers.view_of(s, "the storage").device
    if device != HOST and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)


class GdsFile:
    """A regular file, opened with the `flags` of `os.open`. It is thread-safe.

    Each call moves a whole storage, after the earlier work on its GPU's current stream. `O_SYNC`
    and `O_DSYNC` make saves durable. `O_APPEND` is refused, since it would defeat `offset`.
    """

    def __init__(self, filename: Path, flags: int) -> None:
        path = _core.local_path(path_bytes(filename))
        if natural(flags, "flags", 2**31) & (os.O_APPEND | os.O_PATH):
            raise hr.UnsupportedError("cannot honour O_APPEND or O_PATH. Leave it out of flags.")
        if b"\0" in path:
            raise hr.ArgumentError(f"cannot open {filename!r}: the path holds a null byte")
        self.filename = filename
        self.flags = flags
        try:
            # The engine decides about O_DIRECT. Not blocking, so that a pipe is refused.
            self.fd = os.open(path, flags & ~os.O_DIRECT | os.O_NONBLOCK)
        except OSError as error:
            raise _open_failure(error, path) from None
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.set_blocking(self.fd, True)
        self._file = hr.File(path, "r" if flags & os.O_ACCMODE == os.O_RDONLY else "r+")
        self._lock = threading.Lock()
        self._queued: list[hr.Transfer] = []  # Dropping one would wait for it.
        self.handle: int | None = self.fd

    def __del__(self) -> None:
        if getattr(self, "handle", None) is not None:
            self.deregister_handle()

    def register_handle(self) -> None:
        """Undoes `deregister_handle`. A new file is registered already."""
        if self.handle is not None:
            raise RegistrationError(f"{self._file.path!r} is registered already")
        self.handle = self.fd

    def deregister_handle(self) -> None:
        """Waits for the queued transfers, and refuses further ones."""
        self._require_registered()
        self.handle = None
        with self._lock:
            queued, self._queued = self._queued, []
        for transfer in queued:
            transfer._join_or_abandon()  # A failure shows in its count, or in a warning.

    def load_storage(self, storage: Any, offset: int = 0) -> int:
        """Returns the bytes read, which are fewer than the storage's at the end of the file."""
        self._require_readable()
        with _as_runtime_errors():
            return self._file.read(storage, offset).bytes

    def save_storage(self, storage: Any, offset: int = 0) -> int:
        """Returns the bytes written, which are all of the storage's."""
        self._require_registered()
        with _as_runtime_errors():
            return self._file.write(storage, offset, durable=self._is_durable).bytes

    def load_storage_async(self, storage: Any, offset: int = 0) -> torch.Tensor:
        """Queues a load on the current stream. Returns its count, negative if it fails."""
        self._require_readable()
        return self._enqueue(self._file.read_async, storage, offset)

    def save_storage_async(self, storage: Any, offset: int = 0) -> torch.Tensor:
        """Queues a save on the current stream. Returns its count, negative if it fails."""
        self._require_registered()
        return self._enqueue(self._file.write_async, storage, offset, durable=self._is_durable)

    @property
    def _is_durable(self) -> bool:
        return bool(self.flags & os.O_DSYNC)  # O_SYNC includes this bit.

    def _require_registered(self) -> None:
        if self.handle is None:
            raise RegistrationError(f"{self._file.path!r} is not registered. Call register_handle.")

    def _require_readable(self) -> None:
        self._require_registered()
        if self.flags & os.O_ACCMODE == os.O_WRONLY:
            raise TransferError(f"cannot read {self._file.path!r}: it was opened with O_WRONLY")

    def _enqueue(
        self, start: Callable[..., hr.Transfer], storage: Any, offset: int, **options: bool
    ) -> torch.Tensor:
        with _as_runtime_errors():
            is_on_gpu = buffers.view_of(storage, "the storage").device != HOST
            transfer = start(storage, offset, enqueue=is_on_gpu, **options)
            if not is_on_gpu:  # No stream would order the host's later work after it.
                transfer.wait()
        with self._lock:
            self._queued = [*(other for other in self._queued if not other.done()), transfer]
        count: _Count = torch.zeros((), dtype=torch.int64, device="cpu").as_subclass(_Count)
        count._transfer = transfer
        return count
