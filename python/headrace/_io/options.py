"""The keyword arguments that transfers share."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from headrace import _core
from headrace._arguments import HOST, Stream, one_stream, stream_from, text
from headrace._errors import ArgumentError, ArgumentTypeError
from headrace._memory.array import Array
from headrace._memory.view import View


class ReadOptions(TypedDict, total=False):
    stream: Any
    """The transfer starts after its earlier work. By default the framework's current stream."""
    enqueue: bool
    """Makes later work on that stream wait for the transfer, so that the host need not."""
    route: str | None
    """Forces a route, to measure or debug."""
    cache: str | None
    """What to do about the page cache: "auto", "keep" or "bypass"."""
    checksum: bool
    """Computes `Report.crc32c` from the memory."""


class WriteOptions(ReadOptions, total=False):
    durable: bool
    """The write is done only when it would survive a power cut."""


def core_options(
    stream: Stream | None, route: str | None, cache: str | None, **flags: object
) -> _core.Options:
    return _core.Options(
        stream=stream,
        route=None if route is None else text(route, "route"),
        cache=None if cache is None else text(cache, "cache"),
        **{name: bool(value) for name, value in flags.items()},
    )


def is_unsafe(casting: str) -> bool:
    if text(casting, "casting") not in ("checked", "unsafe"):
        raise ArgumentError(f"there is no casting {casting!r}. Use 'checked' or 'unsafe'.")
    return casting == "unsafe"


def load_options(
    stream: Stream | None, route: str | None, cache: str | None, verify: bool, casting: str
) -> _core.Options:
    return core_options(stream, route, cache, verify=verify, unsafe_casting=is_unsafe(casting))


def stream_for(views: Sequence[View], stream: Any) -> Stream | None:
    """The user's stream, or else that of the memory."""
    if stream is None:
        return one_stream(view.stream for view in views)
    chosen = stream_from(stream, next((view.device for view in views if view.device != HOST), HOST))
    for view in views:
        if isinstance(view.owner, Array):  # The user cannot know its last stream.
            view.owner._order_before(chosen)
    return chosen


def options_for(views: Sequence[View], given: Mapping[str, Any]) -> _core.Options:
    flags = dict(given)
    if unknown := flags.keys() - WriteOptions.__optional_keys__:
        raise ArgumentTypeError(f"there is no option {min(unknown)!r}")
    stream = stream_for(views, flags.pop("stream", None))
    return core_options(stream, flags.pop("route", None), flags.pop("cache", None), **flags)
