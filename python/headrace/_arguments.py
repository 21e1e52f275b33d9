"""Reads the plain arguments that users pass: numbers, sizes, paths, devices and streams."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from headrace import _core
from headrace._errors import ArgumentError, ArgumentTypeError

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Shape: TypeAlias = tuple[int, ...]
Stream: TypeAlias = tuple[int, int]
"""A CUDA stream's handle, and its GPU."""

HOST = -1
"""As a device's number."""


def wrong_type(name: str, wanted: str, value: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def natural(value: Any, name: str, limit: int = 2**63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None
    if not 0 <= number < limit:
        reason = "negative" if number < 0 else "too large"
        raise ArgumentError(f"{name} is {reason}: {number}")
    return number


def size(value: int | str, name: str) -> int:
    """Bytes, from a number or from text such as "5GB"."""
    return natural(_core.parse_size(text(value, name)) if isinstance(value, str) else value, name)


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    if not value.isascii() and any("\ud800" <= letter <= "\udfff" for letter in value):
        raise ArgumentError(f"{name} is not valid Unicode: {value!r}")
    return value


def metadata_strings(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise wrong_type("metadata", "a dict of strings", metadata)
    return {
        text(key, "a key of the metadata"): text(value, f"the metadata under {key!r}")
        for key, value in metadata.items()
    }


def path_bytes(path: Path) -> bytes:
    try:
        return os.fsencode(path)
    except TypeError:
        raise wrong_type("the path", "a string or a path", path) from None


def device_number(device: object, current_gpu: int = 0) -> int:
    """From "cpu", "cuda:1", a GPU's number, or a framework's device."""
    if getattr(device, "platform", None) == "cpu":
        return HOST
    device = getattr(device, "local_hardware_id", getattr(device, "id", device))
    if isinstance(device, int):
        return natural(device, "the GPU's number", 2**31)
    name = text(str(device), "the device")
    return current_gpu if name == "cuda" else _core.parse_device(name)


def listed_devices(device: Any) -> list[Any]:
    """From one, or from a list or tuple."""
    if not isinstance(device, list | tuple):
        return [device]
    if not device:
        raise ArgumentError("the list of devices is empty")
    return list(device)


def device_name(number: int) -> str:
    return "host" if number == HOST else f"cuda:{number}"


def stream_from(stream: Any, device: int) -> Stream:
    """From a handle or any library's stream. `device` is the one to assume if it names none."""
    own: Stream | None = getattr(stream, "_handle_and_gpu", None)
    if own is not None:
        return own
    if hasattr(stream, "cuda_stream"):
        return stream.cuda_stream, stream.device.index
    if getattr(stream, "device_id", HOST) != HOST:
        device = stream.device_id
    if hasattr(stream, "ptr"):
        stream = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    elif isinstance(stream, bool) or not isinstance(stream, int):
        raise wrong_type("stream", "a CUDA stream or its handle", stream)
    return natural(stream, "the stream's handle", 2**64), max(device, 0)


def one_stream(streams: Iterable[Stream | None]) -> Stream | None:
    """A transfer follows one stream, so this waits for all the others."""
    distinct = [stream for stream in dict.fromkeys(streams) if stream is not None]
    for stream in distinct[1:]:
        _core.synchronize(stream)
    return distinct[0] if distinct else None
