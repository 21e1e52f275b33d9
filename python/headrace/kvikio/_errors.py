"""Headrace's errors, each also of the built-in type that kvikIO raises in its place."""

import contextlib
from collections.abc import Iterator
from typing import Any

import headrace as hr
from headrace._arguments import natural


class UnusableError(hr.ArgumentError, RuntimeError):
    """The file is closed, or its mode or route rules the call out."""


class NumberError(hr.ArgumentError, OverflowError):
    """A size or an offset is negative or too large."""


class NoSettingError(hr.Error, KeyError):
    """There is no setting of that name."""


class TextFileError(hr.UnsupportedError, NotImplementedError):
    """Only binary files can be read."""


class StorageError(hr.StorageError, RuntimeError):
    """The operating system failed."""


class NotFoundError(StorageError, hr.NotFoundError):
    """The path does not exist."""


class PermissionDeniedError(StorageError, hr.PermissionDeniedError):
    """The file may not be read, or may not be written."""


class NoSpaceError(StorageError, hr.NoSpaceError):
    """The disk is full."""


class FileChangedError(StorageError, hr.FileChangedError):
    """Someone else changed the file during a read."""


_KINDS: dict[type[OSError], type[StorageError]] = {
    FileNotFoundError: NotFoundError,
    PermissionError: PermissionDeniedError,
    hr.NoSpaceError: NoSpaceError,
    hr.FileChangedError: FileChangedError,
}


@contextlib.contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Makes a `RuntimeError` too of each failure of the system or of a route."""
    try:
        yield
    except hr.UnsupportedError as error:
        raise UnusableError(str(error)) from error
    except OSError as error:
        kind = next((new for old, new in _KINDS.items() if isinstance(error, old)), StorageError)
        failure = kind(str(error))
        failure.errno, failure.strerror = error.errno, error.strerror
        failure.path = getattr(error, "path", error.filename)
        failure.offset = getattr(error, "offset", None)
        raise failure from None


def unsigned(value: Any, name: str) -> int:
    try:
        return natural(value, name)
    except hr.ArgumentError as error:
        raise NumberError(str(error)) from None
