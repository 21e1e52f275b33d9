"""kvikIO's settings. `compat_mode` is honoured. The rest only tune speed, and are only stored."""

import contextlib
import enum
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import headrace as hr
from headrace.kvikio._errors import NoSettingError, unsigned


class CompatMode(enum.IntEnum):
    """For GPU memory: OFF demands GDS, ON rules it out, and AUTO lets the engine choose."""

    OFF = 0
    ON = 1
    AUTO = 2


def _mode(value: Any, name: str) -> CompatMode:
    if unsigned(value, name) > max(CompatMode):
        raise hr.ArgumentError(f"{name} must be a CompatMode, not {value}")
    return CompatMode(value)


def _positive(value: Any, name: str) -> int:
    if number := unsigned(value, name):
        return number
    raise hr.ArgumentError(f"{name} must be at least 1")


def _switch(value: Any, name: str) -> bool:
    return bool(value)


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "compat_mode": _mode,
    "num_threads": _positive,
    "task_size": _positive,
    "gds_threshold": unsigned,
    "bounce_buffer_size": _positive,
    "auto_direct_io_read": _switch,
    "auto_direct_io_write": _switch,
}

_MODE_WORDS = {
    **dict.fromkeys(("off", "false", "no", "0"), CompatMode.OFF),
    **dict.fromkeys(("on", "true", "yes", "1"), CompatMode.ON),
    "auto": CompatMode.AUTO,
}


@functools.cache
def _settings() -> dict[str, Any]:
    word = os.environ.get("KVIKIO_COMPAT_MODE", "auto").strip().lower()
    if word not in _MODE_WORDS:
        raise hr.ArgumentError(f"KVIKIO_COMPAT_MODE is {word!r}. Use ON, OFF or AUTO.")
    return {
        "compat_mode": _MODE_WORDS[word],
        "num_threads": 1,
        "task_size": 4 << 20,
        "gds_threshold": 16 << 10,
        "bounce_buffer_size": 16 << 20,
        "auto_direct_io_read": False,
        "auto_direct_io_write": True,
    }


def _known(name: str) -> str:
    name = "num_threads" if name == "thread_pool_nthreads" else name
    if name not in _CHECKS:
        raise NoSettingError(f"there is no setting {name!r}. Use one of {', '.join(_CHECKS)}.")
    return name


def get(config_name: str) -> Any:
    """The value of a setting."""
    return _settings()[_known(config_name)]


def set(*config: Any) -> contextlib.AbstractContextManager[None]:
    """Takes a name and a value, or a dict of them, and changes all of them or none.

    The change is made at once, for every thread. As a `with` block, it is undone at the end.
    """
    match config:
        case (str(name), value):
            given = {name: value}
        case (dict(given),):
            pass
        case _:
            raise hr.ArgumentError("set takes a name and a value, or one dict")
    changes = {_known(name): _CHECKS[_known(name)](value, name) for name, value in given.items()}
    undo = _Undo({name: get(name) for name in changes})
    _settings().update(changes)
    return undo


class _Undo(contextlib.AbstractContextManager[None]):
    def __init__(self, earlier: dict[str, Any]) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        _settings().update(self._earlier)


def is_compat_mode_preferred() -> bool:
    """Whether GDS is ruled out, by `compat_mode` or, under AUTO, for want of its kernel module."""
    mode: CompatMode = get("compat_mode")
    if mode is CompatMode.AUTO:
        return not Path("/proc/driver/nvidia-fs").exists()
    return mode is CompatMode.ON
