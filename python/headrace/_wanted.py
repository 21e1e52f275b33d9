"""Turns `names=`, `slices=` and `dtype=` into what is to be loaded."""

import operator
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import Shape, text, wrong_type
from headrace._dtypes import dtype_name, family_of
from headrace._errors import ArgumentError, ArgumentTypeError

Index = tuple[object, ...]


class Form(NamedTuple):
    """How a tensor will arrive. The bindings read these fields by position."""

    dtype: str
    shape: Shape
    nbytes: int
    numpy_type: str
    slice: Index = ()
    cast: str | None = None


Wanted = dict[str, Form]

Ties = Mapping[str, str]
"""Other names for stored tensors."""

_NO_TIES: Ties = MappingProxyType({})


def choose(
    model: _core.Model,
    names: Iterable[str] | None,
    slices: Any,
    dtype: Any,
    in_file_order: bool,
    ties: Ties = _NO_TIES,
) -> Wanted:
    if names is None:
        forms = model.forms(in_file_order, Form)
    else:
        stored = (ties.get(name, name) for name in listed_names(names))
        forms = {name: stored_form(model, name) for name in stored}
    indices = indices_from(model, slices, ties)
    casts = casts_from(model, dtype, forms, ties)
    for name in {**indices, **casts}:
        if name in forms:
            forms[name] = changed(model, name, forms[name], indices.get(name, ()), casts.get(name))
    return forms


def stored_form(model: _core.Model, name: str) -> Form:
    """Raises for a name that the model lacks."""
    return Form(*model.describe(name)[0])


def only_name(model: _core.Model) -> str:
    (name,) = model.forms(False, Form)
    return name


def changed(model: _core.Model, name: str, form: Form, index: Index, cast: str | None) -> Form:
    dtype = cast or form.dtype
    if not index and dtype == form.dtype:
        return form
    return Form(dtype, *model.measure(name, index, cast), form.numpy_type, index, cast)


def listed_names(names: Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable):
        raise wrong_type("names", "a list of strings", names)
    each = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(text(name, "a tensor's name") for name in each))


def indices_from(model: _core.Model, slices: Any, ties: Ties = _NO_TIES) -> dict[str, Index]:
    if slices is None:
        return {}
    if not isinstance(slices, Mapping) and model.format() != "npy":
        raise wrong_type("slices", "a dict from names to indices", slices)
    return _by_name(model, slices, ties, _index)


def casts_from(
    model: _core.Model, dtype: Any, forms: Wanted, ties: Ties = _NO_TIES
) -> dict[str, str]:
    if dtype is None:
        return {}
    if isinstance(dtype, Mapping) or model.format() == "npy":
        return _by_name(model, dtype, ties, lambda each, _: dtype_name(each))
    # Casting a model's indices and masks to its weights' type would destroy them.
    cast = dtype_name(dtype)
    family = family_of(cast)
    if not family:
        raise ArgumentTypeError(f"a cast to {cast} must name its tensors: dtype={{name: {cast!r}}}")
    return {name: cast for name, form in forms.items() if form.dtype in family}


def _by_name(
    model: _core.Model, given: Any, ties: Ties, read: Callable[[Any, str], Any]
) -> dict[str, Any]:
    """From a mapping, whose names must exist, or from one value for the model's one tensor."""
    values: dict[str, Any] = {}
    for name, each in (given if isinstance(given, Mapping) else {only_name(model): given}).items():
        stored = ties.get(text(name, "a tensor's name"), name)
        stored_form(model, stored)
        value = read(each, name)
        if values.setdefault(stored, value) != value:
            raise ArgumentError(f"{name!r} is tied to {stored!r}, so both must be loaded alike")
    return values


def _index(index: Any, name: str) -> Index:
    def number(value: Any) -> int:
        # NumPy takes booleans and arrays for masks and lists, which are not basic indexing.
        if isinstance(value, bool) or getattr(value, "ndim", 0) > 0:
            raise TypeError
        return max(-(2**63), min(operator.index(value), 2**63 - 1))

    def item(value: Any) -> object:
        if isinstance(value, slice):
            parts = (value.start, value.stop, value.step)
            return tuple(None if part is None else number(part) for part in parts)
        return value if value is None or value is Ellipsis else number(value)

    try:
        return tuple(map(item, index if isinstance(index, tuple) else (index,)))
    except TypeError:
        raise ArgumentTypeError(
            f"cannot slice {name!r} by {index!r}: basic indexing takes only integers, slices, "
            "... and None"
        ) from None
