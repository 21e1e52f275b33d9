"""Copies between any two kinds of memory."""

from collections.abc import Sequence
from typing import Any

from headrace._arguments import HOST, Shape
from headrace._errors import ArgumentError, ArgumentTypeError
from headrace._io.engine import Engine, core_engine
from headrace._io.options import stream_for
from headrace._io.transfer import Report, Transfer
from headrace._memory import buffers
from headrace._memory.view import View


def copy(
    destination: Any, source: Any, *, stream: Any = None, engine: Engine | None = None
) -> Report:
    """Copies `source` into `destination`, and waits. Each is on the host or on any GPU.

    Each is a buffer, as for `File`. Two lists of buffers are copied pair by pair as one transfer,
    which is faster than a call for each. A destination may not overlap any other buffer.

    The two of a pair have one type and shape, since nothing is cast or broadcast. But flat bytes,
    such as a `bytearray`, go with anything of their size. A strided view is accepted if it has no
    gaps and the other has the same strides, as two tensors in `channels_last` do.

    The copy starts after the earlier work on `stream`, by default the framework's current one.
    Ctrl-C cancels it. After that or an error, the destinations hold unspecified bytes.
    `Stream.copy` queues a copy without waiting for it.
    """
    pairs = _checked_pairs(destination, source)
    views = [_with_stream(view) for pair in pairs for view in pair]
    regions = [(target.region, origin.region) for target, origin in pairs]
    return Transfer(core_engine(engine).copy(regions, stream_for(views, stream), views)).wait()


def gapless_order(shape: Shape, strides: Sequence[int]) -> list[int] | None:
    """The axes longer than 1, from the innermost. None if the elements leave gaps or overlap."""
    order = sorted((axis for axis, size in enumerate(shape) if size > 1), key=strides.__getitem__)
    expected = 1
    for axis in order:
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return order


def _checked_pairs(destination: Any, source: Any) -> list[tuple[View, View]]:
    are_lists = [isinstance(side, list | tuple) for side in (destination, source)]
    if not any(are_lists):
        return [checked_pair(destination, source)]
    if not all(are_lists):
        raise ArgumentTypeError("cannot copy between a list and a buffer. Give two of one kind.")
    if len(destination) != len(source):
        raise ArgumentError(f"there are {len(destination)} destinations but {len(source)} sources")
    return [
        checked_pair(target, origin, f"destination {index}", f"source {index}")
        for index, (target, origin) in enumerate(zip(destination, source, strict=True))
    ]


def checked_pair(
    destination: Any, source: Any, to_name: str = "the destination", from_name: str = "the source"
) -> tuple[View, View]:
    """Their views, if a copy of the bytes is a copy of the values."""
    origin = buffers.view_of(source, from_name)
    target = buffers.destination(destination, to_name, may_be_strided=True)
    if _form(target) != _form(origin) and not (_is_bytes(target) or _is_bytes(origin)):
        raise ArgumentError(
            f"cannot copy: {to_name} is {_form(target)}, but {from_name} is {_form(origin)}. "
            "Cast or reshape one of them."
        )
    if not _are_strided_alike(target, origin):
        target.require_dense(to_name)
        origin.require_dense(from_name)
    return target, origin


def _form(view: View) -> str:
    return f"{view.numpy_type or view.dtype} of shape {tuple(view.shape)}"


def _is_bytes(view: View) -> bool:
    return view.dtype == "uint8" and len(view.shape) == 1


def _are_strided_alike(one: View, other: View) -> bool:
    if not (one.strides and other.strides):
        return False
    order = gapless_order(one.shape, one.strides)
    return order is not None and order == gapless_order(other.shape, other.strides)


def _with_stream(view: View) -> View:
    """A transfer follows one stream, so the default streams of other GPUs must be named."""
    return view if view.stream or view.device == HOST else view._replace(stream=(0, view.device))
