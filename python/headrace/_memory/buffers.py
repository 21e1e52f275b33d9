"""Views of whatever users pass as memory, checked for their purpose."""

from headrace import _core
from headrace._arguments import stream_from, wrong_type
from headrace._errors import UnsupportedError
from headrace._memory.dtypes import OPAQUE
from headrace._memory.frameworks import framework_of
from headrace._memory.frameworks.base import Framework
from headrace._memory.protocols import foreign_view
from headrace._memory.view import View


def view_of(value: object, what: str) -> View:
    framework = framework_of(value)
    try:
        view = framework.view(value) if framework else foreign_view(value)
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot use {what}: {error}") from None
    if view is None:
        raise wrong_type(what, "a tensor, an array or a buffer", value)
    return view


def source(value: object, what: str = "the buffer") -> View:
    """Memory to take as it lies."""
    return view_of(value, what).require_dense(what)


def destination(value: object, what: str = "the buffer") -> View:
    """Memory that is about to be filled."""
    view = view_of(value, what).require_fillable(what)
    if framework := framework_of(value):
        framework.mark_changed(value)
    return view


def values(value: object, what: str, stream: object = None) -> View:
    """The values that the user sees, with their type.

    They are copied only if they must be, and then after the earlier work on the user's `stream`.
    """
    if framework := framework_of(value):
        try:
            value = _dense(framework, value, stream)
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot use {what}: {error}") from None
    view = source(value, what)
    if view.dtype == OPAQUE and not view.numpy_type:
        raise UnsupportedError(f"cannot use {what}: Headrace does not know its element type")
    return view


def _dense(framework: Framework, value: object, stream: object) -> object:
    view = framework.view(value) if stream is not None and framework.has_streams else None
    if view is None or view.stream is None or not view.flaw:
        return framework.dense(value)
    # The framework copies on its current stream, which nothing else orders with the user's.
    _core.synchronize(stream_from(stream, view.device))
    copy = framework.dense(value)
    _core.synchronize(view.stream)
    return copy
