"""Streams rows to a `.npy` file."""

from __future__ import annotations

import os
import threading
import warnings
from collections import deque
from types import TracebackType
from typing import TYPE_CHECKING, Any

from headrace import _core
from headrace._arguments import HOST, Path, Stream, path_bytes, size
from headrace._errors import ArgumentError
from headrace._io.engine import Engine, core_engine
from headrace._io.options import core_options, stream_for
from headrace._io.transfer import Report, finished
from headrace._memory import buffers
from headrace._memory.array import Array
from headrace._memory.frameworks import framework_of
from headrace._memory.view import View

if TYPE_CHECKING:
    from typing_extensions import Self


class Writer:
    """Streams rows to a `.npy` file, which appears at its path only on `commit`.

    A `with` block commits if it ends without an exception. Otherwise, whatever fails, the path
    keeps what it had. Dropping one with no `commit` or `discard` gives a `ResourceWarning`. It is
    thread-safe.

    `write_behind` is the most bytes of rows to buffer, on their own device, until they are written.
    The other arguments are as in `save`.

    The path may be that of the array being read. Writes bypass the page cache unless
    `cache="keep"`. The header is padded to 4 KiB.
    """

    _writer: _core.Writer | None = None

    def __init__(
        self,
        path: Path,
        *,
        write_behind: int | str = "512MiB",
        route: str | None = None,
        cache: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        name = path_bytes(path)
        self.path = os.fsdecode(name)
        self._lock = threading.Lock()
        # Each view is kept until that many bytes are written.
        self._borrowed: deque[tuple[int, View]] = deque()
        self._writer = _core.Writer(
            name,
            size(write_behind, "write_behind"),
            core_options(None, route, cache),
            core_engine(engine),
        )

    @property
    def closed(self) -> bool:
        return self._writer is None

    def append(self, rows: Any, *, stream: Any = None) -> None:
        """Takes a copy of any framework's array, and writes it in the background.

        The copy follows the earlier work on `stream`, by default the framework's current one. Later
        work there may change the array. The call waits while `write_behind` is used up, for rows in
        host memory, and for arrays of JAX and other libraries whose stream it cannot know. Ctrl-C
        during a wait fails the writer.

        The first rows set the type and the shape of a row, and a 0-d array is one row. Others are
        refused, which leaves the writer as it was. A failed write, which may be that of an earlier
        call, fails the writer for good.
        """
        view = buffers.values(rows, "the rows", stream)
        follows = stream_for([view], stream)
        with self._lock:
            writer = self._open()
            writer.append(view.dtype, view.shape, view.region, view.numpy_type, follows)
            written, appended = writer.progress()
            while self._borrowed and self._borrowed[0][0] <= written:
                self._borrowed.popleft()
            if view.device != HOST:
                self._protect(rows, view, follows or (0, view.device), stream is not None, appended)

    def _protect(self, rows: object, view: View, queue: Stream, is_named: bool, end: int) -> None:
        """Keeps GPU memory as it is until the copy that is queued has run."""
        framework = framework_of(rows)
        if isinstance(rows, Array) and queue[1] == view.device:
            rows._note_use(queue)
        elif not (is_named or (framework and framework.has_streams)):
            _core.synchronize(queue)  # Its owner, such as JAX, works on streams of its own.
        elif queue != view.stream:
            # Its allocator could hand the memory out again with no regard for this stream.
            self._borrowed.append((end, view))

    def commit(self) -> Report:
        """Waits for the writes, puts the file in place durably, and closes the writer.

        If nothing was appended, the file holds an empty float64 array.
        """
        try:
            with self._lock:
                return finished(self._open().commit())
        finally:
            self.discard()

    def discard(self) -> None:
        """Closes the writer and drops its file, unless that has been committed."""
        with self._lock:
            if self._writer is not None:
                self._writer.discard()
            self._writer = None
            self._borrowed.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None and not self.closed:
            self.commit()
        self.discard()

    def __del__(self) -> None:
        if self._writer is not None:
            message = f"{self!r} was dropped with no commit() or discard(), so its rows are lost"
            warnings.warn(message, ResourceWarning, stacklevel=2, source=self)

    def __repr__(self) -> str:
        return f"Writer({self.path!r})"

    def _open(self) -> _core.Writer:
        if self._writer is None:
            raise ArgumentError(f"cannot use {self.path!r}: the writer is closed")
        return self._writer
