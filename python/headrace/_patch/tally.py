"""Counts what the patches sped up, and what they did not and why. Any thread may call it.

`what` is the call as its users know it, such as "torch.load" or "from_pretrained". Count each byte
once, in the outermost call that moved it. Calls with the same words are added up, so leave paths
and numbers out of them.
"""

from __future__ import annotations

import os
import threading

TYPE_CHECKING = False  # Importing `typing` would delay every program under `headrace run`.
if TYPE_CHECKING:
    from collections.abc import Callable

listeners: list[Callable[[str, int, float, str], None]] = []
"""Each gets the call, bytes, seconds and reason of every entry. A reason comes only once."""

_lock = threading.Lock()
_sped_up: dict[str, tuple[int, float]] = {}
_not_sped_up: dict[tuple[str, str], None] = {}


def sped_up(what: str, nbytes: int, seconds: float) -> None:
    """Adds bytes that went through the engine, and the time for which the program waited."""
    with _lock:
        bytes_before, seconds_before = _sped_up.get(what, (0, 0.0))
        _sped_up[what] = (bytes_before + nbytes, seconds_before + seconds)
    for listener in listeners:
        listener(what, nbytes, seconds, "")


def not_sped_up(what: str, why: str) -> None:
    """Notes a call that took the library's own path. `why` is a short clause in lower case.

    Say nothing of a call that had nothing to gain, such as a move of a module that is in place.
    """
    with _lock:
        if (what, why) in _not_sped_up:
            return
        _not_sped_up[what, why] = None
    for listener in listeners:
        listener(what, 0, 0.0, why)


def take() -> tuple[dict[str, tuple[int, float]], list[tuple[str, str]]]:
    """Empties the tally. Returns the bytes and seconds by call, and each (what, why)."""
    with _lock:
        taken = dict(_sped_up), list(_not_sped_up)
        _sped_up.clear()
        _not_sped_up.clear()
    return taken


def _start_afresh() -> None:
    """A forked child must not count its parent's work again."""
    global _lock
    _lock = threading.Lock()
    take()


os.register_at_fork(after_in_child=_start_afresh)
