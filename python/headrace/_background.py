"""Makes sure that a background save's failure is heard of."""

import atexit
import os
import warnings
import weakref

from headrace import _core
from headrace._errors import CancelledError, Error
from headrace._report import Report
from headrace._transfer import Transfer


class BackgroundSave(Transfer):
    """Unlike other transfers, it goes on when it is dropped."""

    def __init__(self, core: _core.Transfer) -> None:
        super().__init__(core)
        _unheard[core] = weakref.ref(self)

    def wait(self) -> Report:
        try:
            return super().wait()
        finally:
            _unheard.pop(self._core, None)


_unheard: dict[_core.Transfer, weakref.ref[BackgroundSave]] = {}


def warn_of_failures() -> None:
    """Of the saves that have ended, and that nobody can wait for any more."""
    for core, handle in list(_unheard.items()):
        if handle() is None and core.done():
            _hear(core)


def _hear(core: _core.Transfer) -> None:
    if _unheard.pop(core, None) is None:
        return
    try:
        core.finish()
    except CancelledError:
        pass
    except Error as error:
        warnings.warn(f"a background save failed: {error}", RuntimeWarning, stacklevel=4)


@atexit.register
def _finish_all() -> None:
    for core in list(_unheard):
        _hear(core)


os.register_at_fork(after_in_child=_unheard.clear)
