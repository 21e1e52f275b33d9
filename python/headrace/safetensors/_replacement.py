"""Replaces a file by one rename, without waiting for the disk."""

import contextlib
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from headrace._file import File


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[File]:
    """A new file that takes the path's place and permissions if the block ends well.

    Like the original's save, it withstands a kill but not a power cut. The mode "replace" of `File`
    withstands both, and so is no faster than the disk.
    """
    temporary = path.parent / f".headrace-{secrets.token_hex(8)}.tmp"
    try:
        with File(temporary, "w") as file:
            with contextlib.suppress(OSError):  # There is no old file, or there are no permissions.
                if stat.S_ISREG(mode := path.stat().st_mode):
                    temporary.chmod(mode & 0o777)
            yield file
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
