"""Loads tensors into memory that exists."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from headrace import _buffers, _core
from headrace._arguments import device_name, device_number, text, wrong_type
from headrace._dtypes import OPAQUE
from headrace._errors import ArgumentError
from headrace._frameworks import framework_of
from headrace._view import View
from headrace._wanted import Wanted, casts_from, changed, indices_from, listed_names

Filling = tuple[Wanted, View]


def tensors_of(holder: Any) -> Mapping[Any, Any] | None:
    """A mapping itself, or a module's parameters and buffers. None for anything else."""
    if not hasattr(holder, "state_dict"):
        return holder if isinstance(holder, Mapping) else None
    return {name: value for name, value in holder.state_dict().items() if framework_of(value)}


def plan_fillings(
    model: _core.Model, into: Any, names: Iterable[str] | None, slices: Any
) -> list[Filling]:
    """Pairs each destination with what fills it. It raises before any byte has moved."""
    destinations = tensors_of(into)
    if destinations is None:
        if model.format() != "npy":
            raise wrong_type("into", "a module or a dict of tensors", into)
        destinations = {model.tensors()[0][0]: into}
    chosen = listed_names(names)
    indices = indices_from(model, slices)

    # Tied weights are one memory under several names, of which a file may have just one.
    tied: dict[object, tuple[View, list[str]]] = {}
    for name in destinations if chosen is None else chosen:
        if name not in destinations:
            raise ArgumentError(f"names= has {name!r}, but into= has no such tensor")
        view = _buffers.destination(destinations[name], f"the destination {name!r}")
        key = (view.address, view.dtype, view.shape) if view.nbytes else name
        tied.setdefault(key, (view, []))[1].append(text(name, "a tensor's name"))

    fillings = []
    for view, aliases in tied.values():
        stored = [name for name in aliases if model.has(name)]
        # The last wins, as in `load_state_dict`. With none, this raises.
        tensor = Wanted(*model.tensor(stored[-1] if stored else aliases[0]))
        index = next((indices[name] for name in reversed(aliases) if name in indices), ())
        cast = None if view.dtype == OPAQUE else view.dtype
        fillings.append((_fitted(changed(model, tensor, index, cast), view), view))
    return fillings


def require_agreement(model: _core.Model, fillings: list[Filling], device: Any, dtype: Any) -> None:
    """`into=` decides the device and the types, so other arguments may only repeat them."""
    casts = casts_from(model, dtype, (tensor for tensor, _ in fillings))
    for tensor, view in fillings:
        if device is not None and device_number(device, max(view.device, 0)) != view.device:
            found, asked = f"on {device_name(view.device)}", f"device={device!r}"
        elif casts.get(tensor.name, view.dtype) != view.dtype:
            found, asked = view.dtype, f"dtype={casts[tensor.name]!r}"
        else:
            continue
        raise ArgumentError(f"the destination {tensor.name!r} is {found}, against {asked}")


def by_device(fillings: list[Filling]) -> Iterable[list[Filling]]:
    groups = defaultdict(list)
    for filling in fillings:
        groups[filling[1].device].append(filling)
    return groups.values()


def _fitted(tensor: Wanted, view: View) -> Wanted:
    if tensor.shape != view.shape:
        size = "too small, with" if view.nbytes < tensor.nbytes else "of"
        fault = f"it has shape {tensor.shape}, but its destination is {size} shape {view.shape}"
    elif (tensor.dtype, tensor.numpy_type) != (view.dtype, view.numpy_type):
        stored, given = tensor.numpy_type or tensor.dtype, view.numpy_type or view.dtype
        fault = f"it has type {stored}, but its destination {given}"
    else:
        return tensor
    raise ArgumentError(f"cannot load the tensor {tensor.name!r}: {fault}")
