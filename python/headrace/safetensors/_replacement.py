"""Replaces a file by one rename, without waiting for the disk."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from headrace._io.file import File


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[File]:
    """A new file that takes the path's place and permissions if the block ends well.

    Like the original's save, it withstands a kill but not a power cut. `File.commit` withstands
    both, and so is no faster than the disk.
    """
    with File(path, "replace") as file:
        yield file
        file._open().commit_without_sync()
        file.close()
