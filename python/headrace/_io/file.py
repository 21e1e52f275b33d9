"""Files as bytes."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from headrace import _core
from headrace._arguments import Path, natural, path_bytes
from headrace._errors import ArgumentError, Error, warn
from headrace._io import file_pickling, hub
from headrace._io.engine import Engine, core_engine
from headrace._io.options import ReadOptions, WriteOptions, options_for
from headrace._io.transfer import Report, Transfer, finished
from headrace._memory import buffers
from headrace._memory.view import View

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_MODES = {
    **dict.fromkeys(("r", "rb"), _core.Mode.read),
    **dict.fromkeys(("r+", "r+b", "rb+"), _core.Mode.update),
    **dict.fromkeys(("w", "wb", "w+", "w+b", "wb+"), _core.Mode.write),
    "replace": _core.Mode.replace,
}

# Up to this size the calling thread does the work, unless it would have to wait for a stream.
_SMALL = 256 << 10


class File:
    """An open regular file, or a URL to read. It is thread-safe, and transfers outlive it.

    `mode` is "r", "r+", "w", or "replace" for a new file that replaces the path atomically at
    `commit`, or when its `with` block ends without an exception.

    A buffer is any contiguous memory: a tensor, an array, a PyTorch storage, or anything with
    DLPack, `__cuda_array_interface__` or the buffer protocol.

    Transfers take `stream`, `enqueue`, `route`, `cache` and `checksum`, and writes take `durable`.
    A transfer starts after the earlier work on `stream`, by default the framework's current one.

    A file in the mode "r" can be pickled, as for a `DataLoader`'s workers. The copy opens the path
    again, and raises `FileChangedError` if another file has taken its place. A URL with a password
    or a query is pickled only by `multiprocessing`, so that its secrets are never stored.

    A read fails with `FileChangedError` if the file's size or modification time shows a change that
    this engine did not make.

    For a URL:
    - Credentials are read when it is opened. AWS_SECURITY_TOKEN, AWS_DEFAULT_PROFILE and
      HUGGING_FACE_HUB_TOKEN are accepted as botocore and huggingface_hub accept them. If S3 names
      another region for the bucket, that one is used.
    - botocore runs in a child process, with the `sys.path` of the time when Headrace was imported.
      A frozen program cannot use it. A `credential_process` runs in /bin/sh with no input, for up
      to two minutes. Their keys are refreshed five minutes before they expire. If that fails,
      requests go on without a new key, and the error for a denied one says why.
    - An hf URL is downloaded whole into the cache if huggingface_hub is installed. "hf://a/b" is
      the repository "a/b", or if there is none, "b" in the repository "a". A slash in a revision is
      written %2F, except in "refs/pr/N" and "refs/convert/NAME".
    - Every reply is checked against the size and the ETag, or else the date, that the object had
      when it was opened.
    - The statuses 408, 429 and 5xx (except 501 and 505) are retried, and Retry-After is heeded up
      to the timeout. A reply that is cut short is resumed. Less than 16 KiB within the timeout is a
      stall, which counts as two attempts.
    - S3's ExpiredToken gives `PermissionDeniedError` if no new key can be had. A server that
      compresses ranges as it sends them gives `UnsupportedError`. An object that is stored with a
      Content-Encoding is read as stored.
    - HEADRACE_HTTP_ATTEMPTS may be 1 to 100, and HEADRACE_HTTP_TIMEOUT 0.01 to 3600.
    """

    _file: _core.File | None = None
    _handled_at_opening: BaseException | None = None
    _handled_at_last_write: BaseException | None = None

    def __init__(self, path: Path, mode: str = "r", *, engine: Engine | None = None) -> None:
        if mode not in _MODES:
            raise ArgumentError(f"there is no mode {mode!r}. Use 'r', 'r+', 'w' or 'replace'.")
        name = path_bytes(path)
        self._is_url = _core.is_url(name)
        self.path = os.fsdecode(_core.without_secrets(name) if self._is_url else name)
        self.mode = mode
        if _MODES[mode] == _core.Mode.read:
            name = hub.fetch_file(name)
        self._engine = engine
        self._file = _core.File(name, _MODES[mode], core_engine(engine), self._variables())
        warn(self._file.warning())
        if mode == "replace":
            self._handled_at_opening = sys.exc_info()[1]
        elif self._is_for_reading:
            self._folder_at_opening = file_pickling.prepare(self)

    @property
    def closed(self) -> bool:
        return self._file is None

    @property
    def size(self) -> int:
        """The current size in bytes."""
        return self._open().size()

    def read(self, buffer: Any, offset: int = 0, **options: Unpack[ReadOptions]) -> Report:
        """Fills the buffer. At the end of the file it stops short, as `Report.bytes` tells.

        With `enqueue`, `read_async` still waits, with a note, for a checksum, many rows scattered
        in GPU memory, a forced "pinned" or cuFile route, or a stream on another GPU, and when other
        streams hold all the staging memory. A stream that is capturing a graph is refused. A queued
        read measures the file, and a queued write grows it, at the time of the call.
        """
        file = self._open()
        if self._is_url:  # However small, since a server may stall and Ctrl-C must end that.
            return self.read_async(buffer, offset, **options).wait()
        return _move(file.read_now, file.read, buffers.destination(buffer), offset, options)

    def write(self, buffer: Any, offset: int = 0, **options: Unpack[WriteOptions]) -> Report:
        """Writes all of the buffer, growing the file as needed.

        After a failure the range holds unspecified bytes, and the file may have grown. Without
        `durable`, a write is done when the page cache has it. Once a sync has failed, every later
        durable write to this `File` fails too, because Linux reports a lost page only once.
        """
        file = self._open_to_write()
        return _move(file.write_now, file.write, buffers.source(buffer), offset, options)

    def read_async(self, buffer: Any, offset: int = 0, **options: Unpack[ReadOptions]) -> Transfer:
        return _start(self._open().read, buffers.destination(buffer), offset, options)

    def write_async(
        self, buffer: Any, offset: int = 0, **options: Unpack[WriteOptions]
    ) -> Transfer:
        return _start(self._open_to_write().write, buffers.source(buffer), offset, options)

    def gather(
        self, buffer: Any, offsets: Any, lengths: Any, **options: Unpack[ReadOptions]
    ) -> Report:
        """Reads many ranges, packed in order. `lengths` may be one integer.

        A range that passes the end of the file is an error before any byte moves.
        """
        return self.gather_async(buffer, offsets, lengths, **options).wait()

    def scatter(
        self, buffer: Any, offsets: Any, lengths: Any, **options: Unpack[WriteOptions]
    ) -> Report:
        """The inverse of `gather`. The ranges must not overlap."""
        return self.scatter_async(buffer, offsets, lengths, **options).wait()

    def gather_async(
        self, buffer: Any, offsets: Any, lengths: Any, **options: Unpack[ReadOptions]
    ) -> Transfer:
        view = buffers.destination(buffer)
        return _start_ranges(self._open().gather, view, offsets, lengths, options)

    def scatter_async(
        self, buffer: Any, offsets: Any, lengths: Any, **options: Unpack[WriteOptions]
    ) -> Transfer:
        view = buffers.source(buffer)
        return _start_ranges(self._open_to_write().scatter, view, offsets, lengths, options)

    def commit(self) -> None:
        """For the mode "replace": makes the file durable, puts it in place and closes it.

        Until the commit, only this user can open the new file, and it usually has no name. On NFS
        and Lustre, with GDS, and for a matmul on ranks, it is named `.headrace-*.tmp`. A later
        replacement in that folder removes such a file if its process was killed, or on a network
        file system if it has not changed for a day.
        """
        self._open().commit()
        self.close()

    def discard(self) -> None:
        """For the mode "replace": closes the file and drops it, unless it has been committed."""
        if self.mode != "replace":
            raise ArgumentError(
                f"cannot discard {self.path!r}: it was not opened to be replaced. Call close()."
            )
        self._release()

    def close(self) -> None:
        """Closes the file. Raises the error of a write that has ended, unless a `wait` has.

        In the mode "replace" it raises and leaves the file open, until `commit` or `discard`. If an
        exception is on its way, as in a `finally` block, it discards the file. An exception that
        was already being handled at the opening or at the last write does not count.
        """
        file = self._file
        if file is None:
            return
        if not file.awaits_commit():
            self._release()
            file.prepare_to_close()
        elif sys.exc_info()[1] in (None, self._handled_at_opening, self._handled_at_last_write):
            file.prepare_to_close()  # It raises, and the file stays open.
        else:
            self.discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self.mode != "replace":
            self.close()
            return
        try:
            if error is None and not self.closed:
                self.commit()
        finally:
            self.discard()

    def __del__(self) -> None:
        file = self._file
        if file is None:
            return
        if file.awaits_commit():
            message = f"{self!r} was dropped with no commit() or discard(), so its data is lost"
            warnings.warn(message, ResourceWarning, stacklevel=2, source=self)
            return
        try:
            file.prepare_to_drop()
        except Error as error:
            message = f"a write that nobody waited for failed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        return file_pickling.state_to_store(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        file_pickling.reopen(self, state)

    def __repr__(self) -> str:
        return f"File({self.path!r}, {self.mode!r})"

    @property
    def _is_for_reading(self) -> bool:
        return _MODES[self.mode] is _core.Mode.read

    def _variables(self) -> dict[str, str]:
        """Settings for a URL, which override the environment variables of the same names."""
        return {}

    def _release(self) -> None:
        """Drops the file, and the exceptions too, since their tracebacks hold whole frames."""
        self._file = self._handled_at_opening = self._handled_at_last_write = None

    def _open(self) -> _core.File:
        file = self._file
        if file is None:
            raise ArgumentError(f"cannot use {self.path!r}: the file is closed")
        return file

    def _open_to_write(self) -> _core.File:
        if self.mode == "replace":
            self._handled_at_last_write = sys.exc_info()[1]
        return self._open()


_Starter = Callable[..., _core.Transfer]


def _start(start: _Starter, view: View, offset: int, options: Mapping[str, Any]) -> Transfer:
    return Transfer(
        start(view.region, natural(offset, "offset"), options_for([view], options), view)
    )


def _move(
    move_now: Callable[..., dict[str, Any] | None],
    start: _Starter,
    view: View,
    offset: int,
    options: Mapping[str, Any],
) -> Report:
    arguments = (view.region, natural(offset, "offset"), options_for([view], options))
    if view.nbytes <= _SMALL and (fields := move_now(*arguments)):
        return finished(fields)
    return Transfer(start(*arguments, view)).wait()


def _start_ranges(
    start: _Starter, view: View, offsets: Any, lengths: Any, options: Mapping[str, Any]
) -> Transfer:
    is_common = lengths.ndim == 0 if hasattr(lengths, "ndim") else not hasattr(lengths, "__iter__")
    starts = buffers.host_integers(offsets, "offsets")
    sizes = None if is_common else buffers.host_integers(lengths, "lengths")
    common = natural(lengths, "lengths") if is_common else 0
    how = options_for([view], options)
    each = None if sizes is None else sizes.region
    return Transfer(start(view.region, starts.region, each, common, how, view))
