"""Pairs the tensors of a model with memory that exists."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import text
from headrace._errors import ArgumentError, Error, warn
from headrace._io.options import is_unsafe
from headrace._memory import buffers
from headrace._memory.dtypes import OPAQUE, family_of, void_bits
from headrace._memory.frameworks import framework_of
from headrace._memory.view import View
from headrace._models.destinations import Holdings, NameIndex
from headrace._models.loader import LoadOptions
from headrace._models.mismatch import Mismatch
from headrace._models.structure import is_setting


class Destination(NamedTuple):
    name: str
    view: View


def tensors_of(holder: Any) -> Mapping[Any, Any] | None:
    """A mapping itself, or a module's state. None for anything else."""
    if not hasattr(holder, "state_dict"):
        return holder if isinstance(holder, Mapping) else None
    state: Mapping[Any, Any] = holder.state_dict()
    return state


def match_destinations(
    selection: _core.Selection,
    into: Any,
    indices: Mapping[str, Any],
    casts: Collection[str],
    options: LoadOptions,
) -> list[Destination]:
    """Selects what fills each tensor of a module or a dict. It raises before any byte has moved."""
    holdings, in_file = Holdings(into), NameIndex(selection.names())
    mismatch = Mismatch()
    chosen: dict[str, None] = {}
    for name in _chosen_names(holdings, options.names):
        if is_setting(holdings.values[name]):
            mismatch.settings.append(name)
        else:
            chosen[name] = None
    destinations, dequantized, read = [], [], []
    for view, aliases in _tied_groups(holdings, chosen):
        found = [name for name in map(in_file.find, aliases) if name is not None]
        if not found:
            mismatch.missing.append(aliases[-1])
            continue
        source = found[-1]  # The last wins, as in `load_state_dict`.
        stored = selection.at(source)
        if not any(name in casts for name in found):
            if _loses_fractions(stored.dtype, view.dtype) and not is_unsafe(options.casting):
                mismatch.truncated.append(source)
                continue
            if _guesses_type(stored, view.dtype):
                mismatch.untyped.append(source)
                continue
            if _may_need_scales(stored.dtype, view.dtype):
                dequantized += found
        read += found
        index = next((indices[name] for name in reversed(found) if name in indices), ())
        destinations.append(_add(selection, source, index, view))

    if dequantized:
        mismatch.add_scales(dequantized, _unread(selection, read))
    whole_modules = holdings.modules if options.names is None else {}
    unbuilt = holdings.unbuilt if options.names is None else []
    if whole_modules or unbuilt or mismatch.missing:
        warn(selection.model.warning_below(options.prefix or ""))
        placed = set(map(in_file.find, holdings.values))
        mismatch.unplaced = [name for name in in_file.names if name not in placed]
    mismatch.add_lost(unbuilt)
    if options.strict:
        for start, module in whole_modules.items():
            mismatch.add_unused(module, start, holdings.values)
    needs_all = isinstance(options.names, list)
    mismatch.report(strict=options.strict, needs_all=needs_all, fills_any=bool(destinations))
    return destinations


def match_read(selection: _core.Selection, read: Any, casting: str) -> Destination:
    """Selects what a `headrace.Read` asks for."""
    name = text(read.name, "a tensor's name")
    view = buffers.destination(read.into, f"the destination {name!r}", may_be_strided=True)
    stored = selection.at(name)
    if _guesses_type(stored, view.dtype) and not is_unsafe(casting):
        raise ArgumentError(
            f"cannot load the tensor {name!r}: the file does not say which float8 type is stored. "
            f'If it is {view.dtype}, give casting="unsafe".'
        )
    if _loses_fractions(stored.dtype, view.dtype) and not is_unsafe(casting):
        raise ArgumentError(
            f"cannot load the tensor {name!r}: floats are stored, but its destination is "
            f'{view.dtype}. Give one of floats, or casting="unsafe".'
        )
    return _add(selection, name, read.index, view)


def _add(selection: _core.Selection, name: str, index: Any, view: View) -> Destination:
    spec = selection.add(name, index, None if view.dtype == OPAQUE else view.dtype)
    if spec.shape != view.shape:
        size = "too small, with" if view.nbytes < spec.nbytes else "of"
        fault = f"it has shape {spec.shape}, but its destination is {size} shape {view.shape}"
    elif (spec.dtype, spec.numpy_type) != (view.dtype, view.numpy_type):
        stored, given = spec.numpy_type or spec.dtype, view.numpy_type or view.dtype
        fault = f"it has type {stored}, but its destination {given}"
    else:
        return Destination(name, view)
    raise ArgumentError(f"cannot load the tensor {name!r}: {fault}")


def _is_quantized(dtype: str) -> bool:
    return dtype.startswith(("float8_", "float6_", "float4_"))


def _guesses_type(stored: _core.TensorSpec, target: str) -> bool:
    """NumPy saves every float8 type as the same void array."""
    return void_bits(stored.numpy_type) == 8 and _is_quantized(target)


def _may_need_scales(stored: str, target: str) -> bool:
    is_narrow = _is_quantized(stored) or stored in ("int8", "uint8")
    return is_narrow and target != stored and target in family_of("float32")


def _loses_fractions(stored: str, target: str) -> bool:
    return stored in family_of("float32") and target in {*family_of("int32"), "bool"}


def _chosen_names(holdings: Holdings, names: Any) -> list[str]:
    if names is None:
        return list(holdings.values)
    if callable(names):
        chosen = [name for name in holdings.values if names(name)]
        if holdings.values and not chosen:
            raise ArgumentError("cannot fill into=: names= accepts none of its tensors' names")
        return chosen
    index, chosen = NameIndex(holdings.values), []
    for name in names:
        if (found := index.find(name)) is None:
            hint = ". Names are exact, and * is no wildcard. To match a pattern, give a function."
            raise ArgumentError(
                f"names= has {name!r}, but into= has no such tensor{hint if '*' in name else ''}"
            )
        chosen.append(found)
    return chosen


def _unread(selection: _core.Selection, read: Iterable[str]) -> list[str]:
    """The names whose tensors are not read, under any of their tied names."""
    ties = dict(selection.model.ties())

    def stored_name(name: str) -> str:
        own = selection.model_name(name)
        return str(ties.get(own, own))

    covered = set(map(stored_name, read))
    return [name for name in selection.names() if stored_name(name) not in covered]


def _tied_groups(holdings: Holdings, chosen: Collection[str]) -> Iterable[tuple[View, list[str]]]:
    """Each memory of the chosen names, with all its names. A file may have just one of them."""
    tied: dict[object, tuple[View, list[str]]] = {}
    for name in chosen:
        what = f"the destination {name!r}"
        view = buffers.destination(holdings.values[name], what, may_be_strided=True)
        holdings.require_own(name)
        key = _identity(view) if view.nbytes else name
        tied.setdefault(key, (view, []))[1].append(name)
    for name, value in holdings.values.items():
        if name not in chosen and framework_of(value):
            with suppress(Error):  # It was not asked for, so it need not be usable.
                if group := tied.get(_identity(buffers.view_of(value, name))):
                    group[1].insert(0, name)
    return tied.values()


def _identity(view: View) -> object:
    return view.address, view.dtype, view.shape, view.strides, view.flaw
