"""Headrace's errors, each also of the built-in type that `torch.cuda.gds` raises in its place."""

import contextlib
import errno
import os
from collections.abc import Iterator

import headrace as hr
from headrace._errors import from_core


class RegistrationError(hr.Error, AssertionError):
    """The file is registered already, or is not registered."""


class TransferError(hr.Error, RuntimeError):
    """A load or a save was refused or failed. Its cause is Headrace's own error."""


class ExistsError(hr.StorageError, FileExistsError):
    """`O_EXCL` found the file."""


_CODES = {errno.ENOENT: "not_found"} | dict.fromkeys(
    (errno.EACCES, errno.EPERM), "permission_denied"
)


def open_failure(error: OSError, path: bytes) -> hr.Error:
    message = f"cannot open {os.fsdecode(path)!r}: {error.strerror}"
    number = error.errno or 0
    if number != errno.EEXIST:
        return from_core(_CODES.get(number, "io"), message, path, None, number)
    exists = ExistsError(message)
    exists.errno, exists.strerror, exists.path = number, error.strerror, os.fsdecode(path)
    return exists


@contextlib.contextmanager
def as_runtime_errors() -> Iterator[None]:
    try:
        yield
    except (hr.DeviceError, hr.ArgumentTypeError):
        raise
    except hr.Error as error:
        failure = TransferError(str(error))
        failure.path, failure.offset = error.path, error.offset
        raise failure from error
