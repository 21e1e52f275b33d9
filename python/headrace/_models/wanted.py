"""Turns `names=`, `slices=` and `dtype=` into what is to be loaded."""

import operator
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import Shape, text, wrong_type
from headrace._errors import ArgumentError, ArgumentTypeError, warn
from headrace._memory.dtypes import TYPESTR, dtype_name, family_of, void_bits

Index = tuple[object, ...]


class Form(NamedTuple):
    """How a tensor will arrive. The bindings read these fields by position."""

    dtype: str
    shape: Shape
    nbytes: int
    numpy_type: str
    slice: Index = ()
    cast: str | None = None
    tied_to: str | None = None
    """The stored name, if that is another."""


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
        warn(model.warning())
        forms = model.forms(in_file_order, Form)
        forms |= {name: stored_form(model, name, ties) for name in ties}
    else:
        forms = {name: stored_form(model, name, ties) for name in listed_names(names)}
    indices = indices_from(model, slices, ties)
    casts = casts_from(model, dtype, forms, ties)
    for name in {**indices, **casts}:
        if name in forms:
            forms[name] = changed(model, name, forms[name], indices.get(name, ()), casts.get(name))
    return forms


def stored_form(model: _core.Model, name: str, ties: Ties = _NO_TIES) -> Form:
    """Raises for a name that the model lacks."""
    return Form(*model.describe(ties.get(name, name))[0], tied_to=ties.get(name))


def only_name(model: _core.Model) -> str:
    (name,) = model.forms(False, Form)
    return name


def changed(model: _core.Model, name: str, form: Form, index: Index, cast: str | None) -> Form:
    dtype = cast or form.dtype
    if not index and dtype == form.dtype:
        return form
    shape, nbytes = model.measure(name if form.tied_to is None else form.tied_to, index, cast)
    if dtype != form.dtype:
        form = form._replace(numpy_type="")  # A void array has been given its type.
    return form._replace(dtype=dtype, shape=shape, nbytes=nbytes, slice=index, cast=cast)


def take_twins(wanted: Wanted, ties: Ties) -> dict[str, str]:
    """Removes each tied name that would arrive just like an earlier one, and maps it to that."""
    involved = {*ties, *ties.values()}
    firsts: dict[object, str] = {}
    twins = {}
    for name in [name for name in wanted if name in involved] if ties else ():
        form = wanted[name]
        first = firsts.setdefault((ties.get(name, name), form.slice, form.dtype), name)
        if first != name:
            twins[name] = first
            del wanted[name]
    return twins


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
    return {name: _index(index, name) for name, index in by_name(model, slices, ties).items()}


def casts_from(
    model: _core.Model, dtype: Any, forms: Wanted, ties: Ties = _NO_TIES
) -> dict[str, str]:
    if dtype is None:
        return {}
    if names_its_tensors(model, dtype):
        return {name: dtype_name(each) for name, each in by_name(model, dtype, ties).items()}
    # Casting a model's indices and masks to its weights' type would destroy them.
    cast = dtype_name(dtype)
    family = family_of(cast)
    if not family:
        raise ArgumentTypeError(f"a cast to {cast} must name its tensors: dtype={{name: {cast!r}}}")
    quantized = next((name for name, form in forms.items() if is_quantized(form.dtype)), None)
    if quantized is not None and "float" in cast:
        raise ArgumentError(
            f"cannot cast all floats to {cast}: {quantized!r} is {forms[quantized].dtype}, and "
            f"a cast would not apply its scales. Name the tensors: dtype={{name: {cast!r}}}"
        )
    # A 0-d tensor is a counter or a scale, which rounding would spoil to save a few bytes.
    casts = {name: cast for name, form in forms.items() if form.dtype in family and form.shape}
    if cast not in TYPESTR:  # NumPy saves the types that it lacks as void arrays.
        bits = _core.bits_of(cast)
        casts |= {name: cast for name, form in forms.items() if void_bits(form.numpy_type) == bits}
    return casts


def is_quantized(dtype: str) -> bool:
    """Whether it is a float so narrow that its values usually come with scales."""
    return dtype.startswith(("float8_", "float6_", "float4_"))


def names_its_tensors(model: _core.Model, dtype: Any) -> bool:
    """Whether `dtype=` is meant for certain tensors, and not for all of a kind."""
    return isinstance(dtype, Mapping) or (dtype is not None and model.format() == "npy")


def by_name(model: _core.Model, given: Any, ties: Ties) -> Mapping[str, Any]:
    """From a mapping, whose names must exist, or from one value for the model's one tensor."""
    if not isinstance(given, Mapping):
        return {only_name(model): given}
    for name in given:
        stored_form(model, text(name, "a tensor's name"), ties)
    return given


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
