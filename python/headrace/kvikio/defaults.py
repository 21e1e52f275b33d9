"""kvikIO's settings. `compat_mode` and `http_*` are honoured. The rest only tune speed.

A `RemoteFile` takes the `http_*` settings as it is opened, and only those that were set: Headrace's
own rules for retries stand in for kvikIO's defaults.
"""

import contextlib
import enum
import functools
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import headrace as hr
from headrace._arguments import wrong_type
from headrace.kvikio._errors import NoSettingError, unsigned


class CompatMode(enum.IntEnum):
    """For GPU memory: OFF demands GDS, ON rules it out, and AUTO lets the engine choose."""

    OFF = 0
    ON = 1
    AUTO = 2


class RemoteIOBackend(enum.IntEnum):
    """How kvikIO drives libcurl."""

    EASY_THREADPOOL = 0
    MULTI_POLL = 1


class RemoteReactorDispatch(enum.IntEnum):
    """How kvikIO divides a read among its reactors."""

    PER_CHUNK = 0
    PER_PREAD = 1


def _member_of(kind: type[enum.IntEnum]) -> Callable[[Any, str], enum.IntEnum]:
    def check(value: Any, name: str) -> enum.IntEnum:
        if unsigned(value, name) > max(kind):
            raise hr.ArgumentError(f"{name} must be a {kind.__name__}, not {value}")
        return kind(value)

    return check


def _positive(value: Any, name: str) -> int:
    if number := unsigned(value, name):
        return number
    raise hr.ArgumentError(f"{name} must be at least 1")


def _seconds(value: Any, name: str) -> int:
    seconds = int(value) if isinstance(value, float) else value  # kvikIO drops the fraction.
    if isinstance(seconds, int) and seconds < 1:
        raise hr.ArgumentError(f"{name} must be at least 1")
    return unsigned(seconds, name)


def _statuses(value: Any, name: str) -> tuple[int, ...]:
    if isinstance(value, list):
        with contextlib.suppress(TypeError):
            return tuple(map(operator.index, value))
    raise wrong_type(name, "a list of integers", value)


def _switch(value: Any, name: str) -> bool:
    return bool(value)


class _Setting(NamedTuple):
    check: Callable[[Any, str], Any]
    default: Any


_SETTINGS = {
    "compat_mode": _Setting(_member_of(CompatMode), None),  # The default is KVIKIO_COMPAT_MODE.
    "num_threads": _Setting(_positive, 1),
    "task_size": _Setting(_positive, 4 << 20),
    "gds_threshold": _Setting(unsigned, 16 << 10),
    "bounce_buffer_size": _Setting(_positive, 16 << 20),
    "auto_direct_io_read": _Setting(_switch, False),
    "auto_direct_io_write": _Setting(_switch, True),
    "http_max_attempts": _Setting(_positive, 3),
    "http_timeout": _Setting(_seconds, 60),
    "http_status_codes": _Setting(_statuses, (429, 500, 502, 503, 504)),
    "remote_io_backend": _Setting(_member_of(RemoteIOBackend), RemoteIOBackend.EASY_THREADPOOL),
    "remote_io_num_reactors": _Setting(_positive, 1),
    "remote_io_reactor_dispatch": _Setting(
        _member_of(RemoteReactorDispatch), RemoteReactorDispatch.PER_CHUNK
    ),
    "remote_io_max_concurrent_requests": _Setting(unsigned, 256),
}

_MODE_WORDS = {
    **dict.fromkeys(("off", "false", "no", "0"), CompatMode.OFF),
    **dict.fromkeys(("on", "true", "yes", "1"), CompatMode.ON),
    "auto": CompatMode.AUTO,
}


_changed: dict[str, Any] = {}


@functools.cache
def _default_mode() -> CompatMode:
    word = os.environ.get("KVIKIO_COMPAT_MODE", "auto").strip().lower()
    if word not in _MODE_WORDS:
        raise hr.ArgumentError(f"KVIKIO_COMPAT_MODE is {word!r}. Use ON, OFF or AUTO.")
    return _MODE_WORDS[word]


def _known(name: str) -> str:
    name = "num_threads" if name == "thread_pool_nthreads" else name
    if name not in _SETTINGS:
        raise NoSettingError(f"there is no setting {name!r}. Use one of {', '.join(_SETTINGS)}.")
    return name


def get(config_name: str) -> Any:
    """The value of a setting."""
    name = _known(config_name)
    value = _changed.get(
        name, _default_mode() if name == "compat_mode" else _SETTINGS[name].default
    )
    return list(value) if isinstance(value, tuple) else value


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
    changes = {
        _known(name): _SETTINGS[_known(name)].check(value, name) for name, value in given.items()
    }
    undo = _Undo({name: _changed.get(name) for name in changes})
    _changed.update(changes)
    return undo


class _Undo(contextlib.AbstractContextManager[None]):
    def __init__(self, earlier: dict[str, Any]) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        for name, value in self._earlier.items():
            if value is None:
                _changed.pop(name, None)
            else:
                _changed[name] = value


def _http_variables() -> dict[str, str]:
    """The `http_*` settings that were set, as the engine takes them and within its bounds."""
    changed, variables = _changed.copy(), {}
    if "http_max_attempts" in changed:
        variables["HEADRACE_HTTP_ATTEMPTS"] = str(min(changed["http_max_attempts"], 100))
    if "http_timeout" in changed:
        variables["HEADRACE_HTTP_TIMEOUT"] = str(min(changed["http_timeout"], 3600))
    if "http_status_codes" in changed:
        variables["http.status_codes"] = ",".join(map(str, changed["http_status_codes"])) or "none"
    return variables


def is_compat_mode_preferred() -> bool:
    """Whether GDS is ruled out, by `compat_mode` or, under AUTO, for want of its kernel module."""
    mode: CompatMode = get("compat_mode")
    if mode is CompatMode.AUTO:
        return not Path("/proc/driver/nvidia-fs").exists()
    return mode is CompatMode.ON
