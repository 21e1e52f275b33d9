"""The errors. Each derives from `Error`, and from the built-in that one would catch for it."""

import errno
import os
import sys
import warnings


class Error(Exception):
    """The base of Headrace's errors. `path` and `offset` say where in which file, if any."""

    path: str | None = None
    offset: int | None = None

    def __str__(self) -> str:
        # OSError and KeyError would add quotes or an errno.
        return str(self.args[0]) if self.args else ""


class ArgumentError(Error, ValueError):
    """An argument is invalid. No byte has moved."""


class ArgumentTypeError(Error, TypeError):
    """An argument is of a type that cannot be used. No byte has moved."""


class SignatureError(ArgumentTypeError, ArgumentError):
    """The arguments do not fit the kernel's signature, which the message shows."""


class CompileError(ArgumentError):
    """A kernel's source does not compile. The message ends with the compiler's output."""


class OutOfRangeError(Error, ValueError, IndexError):
    """A range lies outside its file, memory or tensor. No byte has moved."""


class UnsupportedError(Error, ValueError):
    """A forced route, a type, a cast or a framework cannot work here, or a cast overflows."""


class FormatError(Error, ValueError):
    """A file has the wrong format, is damaged, or exceeds a limit."""


class ChecksumError(FormatError):
    """A tensor's bytes are not those that were saved."""


class NoTensorError(Error, KeyError):
    """The model has no tensor of that name."""


class StorageError(Error, OSError):
    """The operating system failed. `errno` says how."""

    def __reduce__(self) -> tuple[object, ...]:
        # OSError pickles only an `errno` that is among its arguments.
        return type(self), self.args, vars(self) | {"errno": self.errno, "strerror": self.strerror}


class NotFoundError(StorageError, FileNotFoundError):
    """The path does not exist."""


class PermissionDeniedError(StorageError, PermissionError):
    """The file may not be read, or may not be written."""


class NoSpaceError(StorageError):
    """The disk is full, or a quota or size limit was reached."""


class FileChangedError(StorageError):
    """Someone else changed the file while it was being read."""


class OutOfMemoryError(Error, MemoryError):
    """Host or GPU memory ran out. A framework's failed allocation raises its own error instead."""


class DeviceError(Error, RuntimeError):
    """The CUDA driver or cuFile failed."""


class NoDeviceError(DeviceError):
    """The GPU that was asked for cannot be used."""


class CancelledError(Error):
    """The transfer was cancelled."""


class _IsADirectoryError(StorageError, IsADirectoryError):
    pass


class _NotADirectoryError(NotFoundError, NotADirectoryError):
    pass


_BY_ERRNO: dict[int, type[Error]] = {
    errno.EISDIR: _IsADirectoryError,
    errno.ENOTDIR: _NotADirectoryError,
}

_BY_CODE: dict[str, type[Error]] = {
    "invalid_argument": ArgumentError,
    "out_of_range": OutOfRangeError,
    "not_found": NotFoundError,
    "permission_denied": PermissionDeniedError,
    "out_of_memory": OutOfMemoryError,
    "no_space": NoSpaceError,
    "io": StorageError,
    "file_changed": FileChangedError,
    "no_device": NoDeviceError,
    "device": DeviceError,
    "unsupported": UnsupportedError,
    "cancelled": CancelledError,
    "bad_format": FormatError,
    "no_tensor": NoTensorError,
    "bad_checksum": ChecksumError,
}


def from_core(code: str, message: str, path: bytes, offset: int | None, number: int) -> Error:
    """What the bindings raise for a C++ error."""
    error = _BY_ERRNO.get(number, _BY_CODE[code])(message)
    error.path = os.fsdecode(path) or None
    error.offset = offset
    if isinstance(error, OSError):
        error.errno = number or None
        error.strerror = os.strerror(number) if number else None
    return error


def warn(message: str | None) -> None:
    """Warns, if there is a message, at the user's line that called into the package."""
    if message is None:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "headrace":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
