"""The errors that the original's callers catch."""

import contextlib
from collections.abc import Iterator

from headrace._errors import ChecksumError, Error


class SafetensorError(Error):
    """A file, a name or an option is bad, or a save failed."""


class SliceError(SafetensorError, IndexError, ValueError):
    """A bad index. The original raises one of these three, by framework and backend."""


class DamageError(SafetensorError, ChecksumError):
    """A tensor does not agree with the checksum that Headrace stored for it."""


@contextlib.contextmanager
def raising(kind: type[SafetensorError], *, instead_of: tuple[type[Error], ...]) -> Iterator[None]:
    try:
        yield
    except instead_of as error:
        translated = kind(str(error))
        translated.path, translated.offset = error.path, error.offset
        raise translated from error
