"""Replaces a library's attributes, and puts them back."""

from __future__ import annotations

import functools
import sys
import threading

TYPE_CHECKING = False  # Importing `typing` would delay every program under `headrace run`.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

in_force = threading.Event()
"""Set while `hr.patch()` holds."""

_INHERITED = object()
_call_untraced: Callable[..., Any] | None = None


class LibraryChangedError(Exception):
    """A library lacks what a patch rests on. The message is the reason that users read."""


def require(owner: object, name: str, parameters: Iterable[str] = ()) -> Any:
    """The attribute `name` of a module or class. A function must have these named `parameters`.

    Otherwise it raises `LibraryChangedError`. Call it for each private name that a patch uses.
    """
    label = f"{getattr(owner, '__name__', owner)}.{name}"
    if not hasattr(owner, name):
        raise LibraryChangedError(f"this version has no {label}")
    value = getattr(owner, name)
    for parameter in parameters:
        import inspect

        if parameter not in inspect.signature(value).parameters:
            raise LibraryChangedError(f"this version's {label} takes no {parameter}")
    return value


def untraced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls it out of the sight of `torch.compile`, which would trace Headrace's code, and warn."""
    global _call_untraced
    if "torch._dynamo" not in sys.modules:  # Then nothing compiles, and its import takes seconds.
        return function(*args, **kwargs)
    if _call_untraced is None:  # Making one for each call would slow a small load by a third.
        _call_untraced = sys.modules["torch"].compiler.disable(_call)
    return _call_untraced(function, args, kwargs)


def _call(function: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class Patcher:
    """The changes that one patch makes to one module. They apply together or not at all.

    If the patch raises, its changes are undone, and the tally gets the message as the reason.
    Wrapped functions call their replacements only while `holds` says so.
    """

    def __init__(self, holds: Callable[[], bool] = in_force.is_set) -> None:
        self._holds = holds
        self._changes: list[tuple[object, str, object, object]] = []

    def wrap(
        self,
        owner: object,
        name: str,
        replacement: Callable[..., Any],
        *,
        also: Iterable[object] = (),
    ) -> None:
        """Makes a function or method call `replacement(original, *args, **kwargs)`.

        A method's `self` or `cls` is the first of `args`, and `original` takes it too. The name,
        signature and docstring stay. `also` lists other modules that export the same function:
        pickle finds a function in the module that defines it, so that one must be among them.

        A reference that outlives the patch, as from `from library import name`, calls the original.
        """
        require(owner, name)
        bases = getattr(owner, "__mro__", [owner])
        stored = next((vars(b)[name] for b in bases if name in vars(b)), getattr(owner, name))
        is_descriptor = isinstance(stored, classmethod | staticmethod)
        original = stored.__func__ if is_descriptor else stored

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._holds():
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        value = type(stored)(wrapper) if is_descriptor else wrapper
        for each in (owner, *(other for other in also if getattr(other, name, None) is stored)):
            self.set(each, name, value)

    def set(self, owner: object, name: str, value: object) -> None:
        """Replaces an attribute that exists with `value` as it is, such as a class.

        A reference to `value` can outlive the patch, so `value` should look at `in_force`.
        """
        require(owner, name)
        before = vars(owner).get(name, _INHERITED)
        setattr(owner, name, value)
        self._changes.append((owner, name, before, value))

    def undo(self) -> None:
        while self._changes:
            owner, name, before, value = self._changes.pop()
            if vars(owner).get(name) is not value:
                continue  # Someone has patched it since, and their patch must stay.
            if before is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
