"""Sees a background save to its end, and makes sure that a failure is heard of."""

import contextlib
import os
import threading
import warnings
import weakref

from headrace import _core
from headrace._errors import CancelledError, Error
from headrace._report import Report
from headrace._transfer import Transfer


class BackgroundSave(Transfer):
    """Unlike other transfers, it goes on when it is dropped or its wait is interrupted."""

    def __init__(self, core: _core.Transfer) -> None:
        super().__init__(core)
        self._was_heard = threading.Event()
        # Python waits for this thread even where it skips exit handlers, as in multiprocessing.
        watcher = threading.Thread(
            target=_watch, args=(core, weakref.ref(self), self._was_heard), daemon=False
        )
        with contextlib.suppress(RuntimeError):  # The exit has begun, and the library will wait.
            watcher.start()

    def wait(self) -> Report:
        try:
            return super().wait()
        except Error:
            self._was_heard.set()
            raise

    def _abandon(self) -> None:
        self._leave_recordings()


def _watch(core: _core.Transfer, save: weakref.ref[BackgroundSave], heard: threading.Event) -> None:
    try:
        core.finish()
    except CancelledError:
        pass
    except Error as error:
        arguments = (f"a background save failed: {error}", heard, os.getpid())
        if (handle := save()) is None:
            _warn(*arguments)
        else:
            weakref.finalize(handle, _warn, *arguments)  # That is at the exit at the latest.


def _warn(message: str, heard: threading.Event, process: int) -> None:
    if not heard.is_set() and os.getpid() == process:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
