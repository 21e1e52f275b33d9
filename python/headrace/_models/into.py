"""Pairs the tensors of a model with memory that exists."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import text, wrong_type
from headrace._errors import ArgumentError, ArgumentTypeError, Error, warn
from headrace._io.options import is_unsafe
from headrace._memory import buffers
from headrace._memory.dtypes import OPAQUE, family_of, void_bits
from headrace._memory.frameworks import framework_of
from headrace._memory.view import View
from headrace._models.loader import LoadOptions
from headrace._models.mismatch import Mismatch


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
    model: _core.Model,
    selection: _core.Selection,
    into: Any,
    indices: Mapping[str, Any],
    casts: Collection[str],
    options: LoadOptions,
) -> list[Destination]:
    """Selects what fills each tensor of a module or a dict. It raises before any byte has moved."""
    tensors, names, ties = _tensors_to_fill(into), options.names, dict(model.ties())
    if callable(names):
        chosen = [name for name in tensors if names(text(name, "a tensor's name"))]
        if tensors and not chosen:
            raise ArgumentError("cannot fill into=: names= accepts none of its tensors' names")
    else:
        chosen = list(tensors if names is None else names)
    destinations = []
    mismatch = Mismatch()
    dequantized = []
    covered: set[str] = set()
    for view, aliases in _tied_groups(into, tensors, dict.fromkeys(chosen)):
        found = [name for name in aliases if model.has(name)]
        if not found:
            mismatch.missing.append(aliases[-1])
            continue
        source = found[-1]  # The last wins, as in `load_state_dict`.
        stored = model.at(source)
        if not any(name in casts for name in aliases):
            if _loses_fractions(stored.dtype, view.dtype) and not is_unsafe(options.casting):
                mismatch.truncated.append(source)
                continue
            if _guesses_type(stored, view.dtype):
                mismatch.untyped.append(source)
                continue
            if _may_need_scales(stored.dtype, view.dtype):
                dequantized += found
        covered.update(ties.get(name, name) for name in found)
        index = next((indices[name] for name in reversed(aliases) if name in indices), ())
        destinations.append(_add(selection, source, index, view))

    all_names = dict.fromkeys([*model.names(), *ties])
    if dequantized:
        unread = (name for name in all_names if ties.get(name, name) not in covered)
        mismatch.add_scales(dequantized, unread)
    is_whole_module = names is None and hasattr(into, "state_dict")
    if options.strict and is_whole_module:
        mismatch.add_unused(into, tensors, all_names)
    if is_whole_module or mismatch.missing:
        warn(model.warning())
    needs_all = isinstance(names, list)
    mismatch.report(strict=options.strict, needs_all=needs_all, fills_any=bool(destinations))
    return destinations


def match_read(
    model: _core.Model, selection: _core.Selection, read: Any, casting: str
) -> Destination:
    """Selects what a `headrace.Read` asks for."""
    name = text(read.name, "a tensor's name")
    view = buffers.destination(read.into, f"the destination {name!r}", may_be_strided=True)
    stored = model.at(name)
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


def _tensors_to_fill(into: Any) -> Mapping[Any, Any]:
    tensors = tensors_of(into)
    if tensors is None:
        raise wrong_type("into", "a module or a dict of tensors", into)
    if hasattr(into, "state_dict"):
        return {name: it for name, it in tensors.items() if it is not None}
    return tensors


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
        what = f"the destination {name!r}"
        view = buffers.destination(destinations[name], what, may_be_strided=True)
        require_own(name, destinations[name])
        key = _identity(view) if view.nbytes else name
        tied.setdefault(key, (view, []))[1].append(text(name, "a tensor's name"))
    for name, value in destinations.items():
        if name not in chosen and isinstance(name, str) and framework_of(value):
            with suppress(Error):  # It was not asked for, so it need not be usable.
                if group := tied.get(_identity(buffers.view_of(value, name))):
                    group[1].insert(0, name)
    return tied.values()


def _identity(view: View) -> object:
    return view.address, view.dtype, view.shape, view.strides, view.flaw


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
