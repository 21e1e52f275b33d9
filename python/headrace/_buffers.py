"""Views of whatever users pass as memory, checked for their purpose."""

from headrace._arguments import wrong_type
from headrace._dtypes import OPAQUE
from headrace._errors import UnsupportedError
from headrace._frameworks import framework_of
from headrace._protocols import foreign_view
from headrace._view import View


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


def values(value: object, what: str) -> View:
    """The values that the user sees, with their type. They are copied only if they must be."""
    if framework := framework_of(value):
        try:
            value = framework.dense(value)
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot use {what}: {error}") from None
    view = source(value, what)
    if view.dtype == OPAQUE and not view.numpy_type:
        raise UnsupportedError(f"cannot use {what}: Headrace does not know its element type")
    return view
