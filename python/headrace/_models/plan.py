"""Turns the options of a load into selections of the model, and gives those their memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import HOST, device_name, device_number, listed_devices, text, wrong_type
from headrace._errors import ArgumentError, warn
from headrace._io.options import stream_for
from headrace._memory.dtypes import dtype_name
from headrace._memory.frameworks import framework_named
from headrace._models.checkpoint import Checkpoint, is_one_array
from headrace._models.into import Destination, match_destinations, match_read, tensors_of
from headrace._models.loader import Loader, LoadOptions, Names, allocate
from headrace._models.views import SharedViews


class Plan(NamedTuple):
    """A load that is ready to start, in one process or on all ranks."""

    selections: list[_core.Selection]
    owners: object
    """Keeps the memory alive."""
    options: _core.Options
    is_on_gpu: bool
    result: Callable[[], Any]
    """Gives what the load returns, once the memory is filled."""


def apply_naming(
    model: _core.Model, options: LoadOptions, checkpoint: Checkpoint | None = None
) -> _core.Selection:
    """An empty selection with the names that `prefix=` and `rename=` give. Other steps copy it."""
    naming, rename = _core.Selection(model), options.rename
    if options.prefix is not None:
        prefix = text(options.prefix, "prefix")
        # A part of a checkpoint, such as its hyperparameters, need not have any tensor.
        is_part = checkpoint and _gives_structure(options) and checkpoint.has_container_at(prefix)
        naming.strip_prefix(prefix, bool(is_part))
    if isinstance(rename, Mapping):
        naming.rename({text(old, "a key of rename"): _new_name(old, rename[old]) for old in rename})
    elif callable(rename):
        naming.rename_by(lambda old: _new_name(old, rename(old)))
    elif rename is not None:
        raise wrong_type("rename", "a dict of names or a function", rename)
    return naming


def plan_load(naming: _core.Selection, checkpoint: Checkpoint, options: LoadOptions) -> Plan:
    devices = listed_devices(options.device)
    if options.into is None:
        return _plan_new(naming, checkpoint, devices, options)

    framework_named(options.framework)
    options = options._replace(names=_listed_names(options.names))
    holders = options.into if isinstance(options.into, list | tuple) else [options.into]
    if not isinstance(options.device, list | tuple):
        devices *= len(holders)
    if len(devices) != len(holders):
        raise ArgumentError(f"device= has {len(devices)} places, but into= has {len(holders)}")
    indices = indices_by_name(naming, options.slices)
    casts = _casts_by_name(naming, options.dtype) or {}
    # The destinations may use only some of these names, but the model must have all.
    naming.slice(indices)
    naming.cast(casts)
    parts = []
    for holder, device in zip(holders, devices, strict=True):
        selection = _core.Selection(naming)
        is_array = checkpoint.is_one_tensor() and tensors_of(holder) is None
        named = {naming.names()[0]: holder} if is_array else holder
        destinations = match_destinations(selection, named, indices, casts, options)
        _require_agreement(selection, destinations, options._replace(device=device))
        parts.append((selection, destinations))
    return _plan_existing(parts, options)


def plan_reads(model: _core.Model, reads: Iterable[Any], options: LoadOptions) -> Plan:
    selection = _core.Selection(model)
    destinations = [match_read(selection, read, options.casting) for read in reads]
    return _plan_existing([(selection, destinations)], options)


def select(
    naming: _core.Selection, options: LoadOptions, *, in_file_order: bool
) -> _core.Selection:
    """Applies `names=`, `slices=` and `dtype=`."""
    selection = _core.Selection(naming)
    names = _listed_names(options.names)
    if isinstance(names, list):
        for name in names:
            selection.add(name)
    else:
        warn(naming.model.warning_below(options.prefix or ""))
        selection.add_all(in_file_order, None if names is None else lambda it: bool(names(it)))
    selection.slice(indices_by_name(naming, options.slices))
    _cast(selection, options.dtype)
    return selection


def indices_by_name(naming: _core.Selection, slices: Any) -> dict[str, Any]:
    indices = {} if slices is None else _by_name(naming, slices)
    if indices is None:
        raise wrong_type("slices", "a dict from names to indices", slices)
    return indices


def is_saved(device: object) -> bool:
    return isinstance(device, str) and device == "saved"


def _new_name(old: str, new: object) -> str:
    return text(new, f"the name that rename= gives for {old!r}")


def _gives_structure(options: LoadOptions) -> bool:
    return options.names is None and options.rename is None and options.into is None


def _shared_views(naming: _core.Selection, options: LoadOptions) -> SharedViews | None:
    """Views share memory only in a load that takes them all as they are, onto one device."""
    if (
        not _gives_structure(options)
        or options.dtype is not None
        or indices_by_name(naming, options.slices)
        or any(isinstance(device, Mapping) for device in listed_devices(options.device))
        or not framework_named(options.framework).has_views
    ):
        return None
    groups = naming.overlapping_views()
    return SharedViews(naming, groups) if groups else None


def _plan_new(
    naming: _core.Selection, checkpoint: Checkpoint, devices: list[Any], options: LoadOptions
) -> Plan:
    loaders: dict[int, Loader] = {}
    numbers: dict[str, int] = {}

    def number_of(device: Any) -> int:
        key = repr(device)  # Not every framework's devices can be hashed.
        if key not in numbers:
            loader = Loader(options._replace(device=device))
            numbers[key] = loaders.setdefault(loader.device, loader).device
        return numbers[key]

    form = Checkpoint()  # That of a flat dict.
    if _gives_structure(options):
        form = checkpoint.below(options.prefix, naming.names()) if options.prefix else checkpoint
        form.require_rebuildable(naming)
    if views := _shared_views(naming, options):
        options = options._replace(names=views.is_read, slices=views.slices)
        form = form.without_layouts(views.names)
    selections = [select(naming, options, in_file_order=False)]
    selections += [_core.Selection(selections[0]) for _ in devices[1:]]
    for selection, device in zip(selections, devices, strict=True):
        if is_saved(device):
            saved = {it: checkpoint.device_of(naming.model_name(it)) for it in naming.names()}
            _place(selection, {name: device_name(on) for name, on in saved.items()}, number_of)
        else:
            _place(selection, device, number_of)
        selection.find_aliases()
    if not loaders:  # The options are checked even if there is nothing to load.
        number_of(None if isinstance(devices[0], Mapping) or is_saved(devices[0]) else devices[0])
    tensors = [allocate(naming.model, selection, loaders.__getitem__) for selection in selections]

    def as_saved(selection: _core.Selection, made: list[Any]) -> Any:
        if checkpoint.is_bare_array and made:
            return made[0]
        named = selection.by_name(made)
        if views:
            named = views.complete(named, framework_named(options.framework))
        return form.rebuild(named)

    def result() -> Any:
        loads = list(map(as_saved, selections, tensors))
        return loads if isinstance(options.device, list | tuple) else loads[0]

    first, *others = sorted(loaders.values(), key=lambda loader: loader.device == HOST)
    return Plan(selections, tensors, first.options(*others), first.device != HOST, result)


def _plan_existing(
    parts: Sequence[tuple[_core.Selection, list[Destination]]], options: LoadOptions
) -> Plan:
    for selection, destinations in parts:
        selection.follow_ties()
        addresses = [each.view.address for each in destinations]
        selection.set_memory(addresses, [each.view.strides for each in destinations])
    views = [each.view for _, destinations in parts for each in destinations]
    return Plan(
        [selection for selection, _ in parts],
        views,
        options.for_core(stream_for(views, options.stream)),
        any(view.device != HOST for view in views),
        lambda: options.into,
    )


def _require_agreement(
    selection: _core.Selection, destinations: list[Destination], options: LoadOptions
) -> None:
    """`into=` decides the devices and the types, so other options may only repeat them."""
    asked = _core.Selection(selection)
    _cast(asked, options.dtype)
    devices: list[Any] = []

    def number_of(device: Any) -> int:
        devices.append(device)
        return len(devices) - 1

    _place(asked, None if is_saved(options.device) else options.device, number_of)
    groups, members = asked.group_alike()
    for (name, view), group in zip(destinations, members, strict=True):
        spec, place, _ = groups[group]
        device = devices[place]
        if device is not None and device_number(device, max(view.device, 0)) != view.device:
            found, given = f"on {device_name(view.device)}", f"device={device!r}"
        elif spec.dtype != view.dtype:
            found, given = view.dtype, f"dtype={spec.dtype!r}"
        else:
            continue
        raise ArgumentError(f"the destination {name!r} is {found}, against {given}")


def _cast(selection: _core.Selection, dtype: Any) -> None:
    if (casts := _casts_by_name(selection, dtype)) is None:
        selection.cast_family(dtype_name(dtype))
    else:
        selection.cast(casts)


def _casts_by_name(naming: _core.Selection, dtype: Any) -> dict[str, str] | None:
    """None if `dtype=` is meant for a whole family of types."""
    casts = {} if dtype is None else _by_name(naming, dtype)
    return None if casts is None else {name: dtype_name(each) for name, each in casts.items()}


def _place(selection: _core.Selection, device: Any, number_of: Callable[[Any], int]) -> None:
    device_map = device if isinstance(device, Mapping) else {"": device}
    keys = {text(key, "a key of the device map") for key in device_map}
    selection.place(keys, lambda key: number_of(device_map[key]))


def _listed_names(names: Names) -> list[str] | Callable[[str], object] | None:
    if names is None or callable(names):
        return names
    if not isinstance(names, Iterable):
        raise wrong_type("names", "a list of strings or a function", names)
    each = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(text(name, "a tensor's name") for name in each))


def _by_name(naming: _core.Selection, given: Any) -> dict[str, Any] | None:
    """From a mapping, or from one value for the array of a `.npy` file. None for anything else."""
    if isinstance(given, Mapping):
        return {text(name, "a tensor's name"): value for name, value in given.items()}
    return {naming.names()[0]: given} if is_one_array(naming.model) else None
