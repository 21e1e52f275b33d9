"""Makes the exit wait for background saves, also where Python skips the library's exit handlers."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable

from headrace import _core
from headrace._io.transfer import Transfer


class BackgroundSave(Transfer):
    """Unlike other transfers, it goes on when it is dropped or its wait is interrupted."""

    def _abandon(self) -> None:
        self._leave_recordings()


def start_background_save(start: Callable[[], _core.PendingSave]) -> BackgroundSave:
    # A pool of `multiprocessing` terminates its workers, so no exit would print their failures.
    if _is_worker():
        _core.print_save_failures_at_once()
    try:
        saving = BackgroundSave(start())
        # A daemonic child, such as a pool's worker, may be terminated at any time.
        if _is_worker() and sys.modules["multiprocessing"].current_process().daemon:
            saving._join_or_abandon()
        return saving
    finally:  # The save has also started if `start` raises an earlier one's failure.
        # Python waits for this thread before its exit handlers, which may move or remove the files.
        with contextlib.suppress(RuntimeError):  # The exit has begun, and the library will wait.
            threading.Thread(target=_core.wait_for_background_saves, daemon=False).start()
        # A forked worker ends by `os._exit`, which skips the library's exit handler.
        if _is_worker() and sys.modules["multiprocessing"].get_start_method() != "spawn":
            _guard_worker_exit(os.getpid())


def _is_worker() -> bool:
    module = sys.modules.get("multiprocessing")
    return bool(module and module.parent_process())


@functools.cache
def _guard_worker_exit(process: int) -> None:
    """The cache and its key make this run once in each process."""
    from multiprocessing import util

    if util.is_exiting():
        _end_worker()
    else:
        util.Finalize(None, _end_worker, exitpriority=-sys.maxsize)


def _end_worker() -> None:
    # Some releases of Python run the finalizers before they wait for threads, and others after.
    if threading.current_thread().is_alive():
        threading.Thread(target=_exit_if_a_save_was_lost, daemon=False).start()
    else:
        _exit_if_a_save_was_lost()


def _exit_if_a_save_was_lost() -> None:
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    if not _core.finish_background_saves():
        return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It is None or closed.
            stream.flush()
    os._exit(1)
