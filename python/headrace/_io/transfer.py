"""Transfers in flight, and their reports."""

import contextlib
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from headrace import _core

_SIGNAL_PERIOD = 0.05  # Python runs signal handlers only between calls.


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a transfer did."""

    bytes: int
    seconds: float
    """From the call until the last byte was in place, waits for the stream included."""
    target: str
    """Where the memory is: "host" or "cuda:N"."""
    routes: dict[str, int]
    """Bytes by route. They add up to `stored_bytes`."""
    notes: list[str]
    """Why a faster route was not used, or a check was skipped."""
    cached_bytes: int
    """The bytes of a read that were found in the page cache."""
    verified_bytes: int
    """The bytes of a model that agreed with their stored checksums."""
    crc32c: int | None
    """The checksum of the memory, with `checksum=True`."""
    stored_bytes: int
    """The size of `bytes` as they were moved: less for a compressed model."""


class _Recording:
    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.unfinished: dict[Transfer, None] = {}


_recordings: list[_Recording] = []


class Transfer:
    """A read or write in flight. It keeps its file and its memory alive, and can be awaited.

    Dropping the last reference waits for it. If no `wait` has raised a write's error, closing the
    file then raises it, or there is a warning if the file is closed already. It is thread-safe.
    """

    def __init__(self, core: _core.Transfer | _core.PendingSave) -> None:
        self._core = core
        self._report: Report | None = None
        self._lock = threading.Lock()
        self._recordings = tuple(_recordings)
        for recording in self._recordings:
            recording.unfinished[self] = None

    def wait(self) -> Report:
        """Returns the report or raises the error. Either way, nothing touches the memory any more.

        Ctrl-C cancels the transfer.
        """
        self._join_or_abandon()
        with self._lock:
            self._leave_recordings()
            if self._report is None:
                self._report = Report(**self._core.finish())
                for recording in self._recordings:
                    recording.reports.append(self._report)
            return self._report

    def done(self) -> bool:
        """Whether it has ended, with success or an error."""
        return self._core.done()

    def cancel(self) -> None:
        """Starts no more I/O. `wait` then raises `CancelledError`, unless it had ended."""
        self._core.cancel()

    def progress(self) -> tuple[int, int]:
        """The bytes that have moved, and their total."""
        return self._core.progress()

    def __await__(self) -> Generator[Any, None, Report]:
        return self._wait_in_loop().__await__()

    async def _wait_in_loop(self) -> Report:
        import asyncio

        from headrace._io.awaiting import completion_of

        try:
            if not self.done():
                await completion_of(self._core)
        except asyncio.CancelledError:
            self._abandon()
            raise
        return self.wait()

    def _join(self) -> None:
        while not self._core.wait_for(_SIGNAL_PERIOD):
            pass

    def _join_or_abandon(self) -> None:
        try:
            self._join()
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        self.cancel()
        self._join()
        self._leave_recordings()

    def _leave_recordings(self) -> None:
        for recording in self._recordings:
            recording.unfinished.pop(self, None)


def finished(fields: dict[str, Any]) -> Report:
    """The report of a call that did its own waiting."""
    report = Report(**fields)
    add_to_recordings(report)
    return report


def add_to_recordings(report: Report) -> None:
    for recording in tuple(_recordings):
        recording.reports.append(report)


@contextlib.contextmanager
def record() -> Iterator[list[Report]]:
    """Collects the report of every transfer that any thread starts inside, and that succeeds.

    A report is added when its transfer is waited for. The end of the block waits for the rest.
    """
    recording = _Recording()
    _recordings.append(recording)
    try:
        yield recording.reports
    finally:
        _recordings.remove(recording)
        unfinished, recording.unfinished = list(recording.unfinished), {}
    for transfer in unfinished:
        transfer._join_or_abandon()
        # Raising the error here would hide it from `File.close`.
        if not transfer._core.has_failed():
            transfer.wait()
