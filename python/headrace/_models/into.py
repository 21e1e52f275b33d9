"""Loads tensors into memory that exists."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import device_name, device_number, text, wrong_type
from headrace._errors import ArgumentError, ArgumentTypeError, Error, warn
from headrace._io.options import is_unsafe
from headrace._memory import buffers
from headrace._memory.dtypes import OPAQUE, family_of, void_bits
from headrace._memory.frameworks import framework_of
from headrace._memory.view import View
from headrace._models.mismatch import Mismatch
from headrace._models.wanted import (
    Form,
    Ties,
    by_name,
    casts_from,
    changed,
    indices_from,
    is_quantized,
    listed_names,
    names_its_tensors,
    only_name,
    stored_form,
)


class Filling(NamedTuple):
    name: str
    form: Form
    view: View


def tensors_of(holder: Any) -> Mapping[Any, Any] | None:
    """A mapping itself, or a module's state. None for anything else."""
    if not hasattr(holder, "state_dict"):
        return holder if isinstance(holder, Mapping) else None
    state: Mapping[Any, Any] = holder.state_dict()
    return state


def plan_fillings(
    model: _core.Model,
    into: Any,
    names: Iterable[str] | None,
    slices: Any,
    ties: Ties,
    *,
    strict: bool,
    dtype: Any,
    casting: str,
) -> list[Filling]:
    """Pairs each destination with what fills it. It raises before any byte has moved."""
    destinations = _destinations(model, into)
    chosen = dict.fromkeys(destinations if names is None else listed_names(names))
    indices = indices_from(model, slices, ties)
    asked = by_name(model, dtype, ties) if names_its_tensors(model, dtype) else {}
    fillings = []
    mismatch = Mismatch()
    dequantized = []
    covered: set[str] = set()
    for view, aliases in _tied_groups(into, destinations, chosen):
        found = [name for name in aliases if name in ties or model.has(name)]
        if not found:
            mismatch.missing.append(aliases[-1])
            continue
        source = found[-1]  # The last wins, as in `load_state_dict`.
        stored = stored_form(model, source, ties)
        is_named = any(name in asked for name in aliases)
        if _loses_fractions(stored.dtype, view.dtype) and not (is_named or is_unsafe(casting)):
            mismatch.truncated.append(source)
            continue
        if void_bits(stored.numpy_type) == 8 and is_quantized(view.dtype) and not is_named:
            mismatch.untyped.append(source)
            continue
        if _may_need_scales(stored.dtype, view.dtype) and not is_named:
            dequantized += found
        covered.update(ties.get(name, name) for name in found)
        index = next((indices[name] for name in reversed(aliases) if name in indices), ())
        cast = None if view.dtype == OPAQUE else view.dtype
        fillings.append(_fitted(source, changed(model, source, stored, index, cast), view))

    if dequantized:
        unread = (name for name in _all_names(model, ties) if ties.get(name, name) not in covered)
        mismatch.add_scales(dequantized, unread)
    is_whole_module = names is None and hasattr(into, "state_dict")
    if strict and is_whole_module:
        mismatch.add_unused(into, destinations, _all_names(model, ties))
    if is_whole_module or mismatch.missing:
        warn(model.warning())
    mismatch.report(strict=strict, needs_all=names is not None, fills_any=bool(fillings))
    return fillings


def _all_names(model: _core.Model, ties: Ties) -> list[str]:
    return [*model.forms(False, Form), *ties]


def _may_need_scales(stored: str, target: str) -> bool:
    is_narrow = is_quantized(stored) or stored in ("int8", "uint8")
    return is_narrow and target != stored and target in family_of("float32")


def _loses_fractions(stored: str, target: str) -> bool:
    return stored in family_of("float32") and target in {*family_of("int32"), "bool"}


def _destinations(model: _core.Model, into: Any) -> Mapping[Any, Any]:
    destinations = tensors_of(into)
    if destinations is None:
        if model.format() != "npy":
            raise wrong_type("into", "a module or a dict of tensors", into)
        return {only_name(model): into}
    if hasattr(into, "state_dict"):
        return {name: it for name, it in destinations.items() if it is not None}
    return destinations


def _tied_groups(
    into: Any, destinations: Mapping[Any, Any], chosen: Collection[str]
) -> Iterable[tuple[View, list[str]]]:
    """Each memory of the chosen names, with all its names. A file may have just one of them."""
    require_own = _ownership_check(into)
    tied: dict[object, tuple[View, list[str]]] = {}
    for name in chosen:
        if name not in destinations:
            raise ArgumentError(f"names= has {name!r}, but into= has no such tensor")
        if isinstance(destinations[name], Mapping | list | tuple):
            raise ArgumentTypeError(
                f"into= is flat, but {name!r} is a {type(destinations[name]).__name__}. "
                f"Name the tensors in it as '{name}.KEY'."
            )
        view = buffers.destination(destinations[name], f"the destination {name!r}")
        require_own(name, destinations[name])
        key = _identity(view) if view.nbytes else name
        tied.setdefault(key, (view, []))[1].append(text(name, "a tensor's name"))
    for name, value in destinations.items():
        if name not in chosen and isinstance(name, str) and framework_of(value):
            with suppress(Error):  # It was not asked for, so it need not be usable.
                if twins := tied.get(_identity(buffers.source(value))):
                    twins[1].insert(0, name)
    return tied.values()


def require_agreement(
    model: _core.Model, fillings: list[Filling], places: dict[str, Any], dtype: Any, ties: Ties
) -> None:
    """`into=` decides the device and the types, so other arguments may only repeat them."""
    casts = casts_from(model, dtype, {name: form for name, form, _ in fillings}, ties)
    for name, _, view in fillings:
        device = places[name]
        if device is not None and device_number(device, max(view.device, 0)) != view.device:
            found, asked = f"on {device_name(view.device)}", f"device={device!r}"
        elif casts.get(name, view.dtype) != view.dtype:
            found, asked = view.dtype, f"dtype={casts[name]!r}"
        else:
            continue
        raise ArgumentError(f"the destination {name!r} is {found}, against {asked}")


def _identity(view: View) -> object:
    return view.address, view.dtype, view.shape


def _ownership_check(holder: Any) -> Callable[[str, Any], None]:
    """Hooks and wrappers can make a module's `state_dict` give copies, which are no use to fill."""
    if not hasattr(holder, "named_buffers"):
        return lambda name, tensor: None
    own = (*holder.parameters(), *holder.buffers())
    storages = {_storage_address(tensor) for tensor in own}

    def require_own(name: str, tensor: Any) -> None:
        if _storage_address(tensor) not in storages:
            raise ArgumentError(
                f"cannot fill {name!r}: the module's state_dict() gives a copy of it. "
                "Load new tensors, and pass them to load_state_dict()."
            )

    return require_own


def _storage_address(tensor: Any) -> int | None:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (AttributeError, RuntimeError):  # Not a tensor, or a sparse one.
        return None


def _fitted(name: str, form: Form, view: View) -> Filling:
    if form.shape != view.shape:
        size = "too small, with" if view.nbytes < form.nbytes else "of"
        fault = f"it has shape {form.shape}, but its destination is {size} shape {view.shape}"
    elif (form.dtype, form.numpy_type) != (view.dtype, view.numpy_type):
        stored, given = form.numpy_type or form.dtype, view.numpy_type or view.dtype
        fault = f"it has type {stored}, but its destination {given}"
    else:
        return Filling(name, form, view)
    raise ArgumentError(f"cannot load the tensor {name!r}: {fault}")
