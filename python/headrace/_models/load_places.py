"""Reads `device=`, which says where each tensor of a load goes."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from headrace._arguments import device_name, text
from headrace._errors import ArgumentError
from headrace._models.checkpoint import Checkpoint


def is_saved(device: object) -> bool:
    return isinstance(device, str) and device == "saved"


def places_of(device: Any, names: Collection[str], checkpoint: Checkpoint) -> dict[str, Any]:
    """Each name's device, from one device, "saved" or a device map."""
    if is_saved(device):
        return {name: device_name(checkpoint.device_of(name)) for name in names}
    if not isinstance(device, Mapping):
        return dict.fromkeys(names, device)
    places = {}
    for name in names:
        key = next((prefix for prefix in _prefixes(name) if prefix in device), None)
        if key is None:
            raise ArgumentError(
                f"the device map has no place for {name!r}. Add it, a prefix of it that ends "
                'before a dot, or "" for all the rest.'
            )
        places[name] = device[key]
    return places


def require_known_keys(device_map: Mapping[Any, Any], names: Collection[str]) -> None:
    """A misspelt key would leave its tensors to a shorter one, unnoticed.

    Other keys may match nothing, since a module's map also has the parts that store no tensor.
    """
    known = {"", *(prefix for name in names for prefix in _prefixes(name))}
    for key in device_map:
        _, *shorter = _prefixes(text(key, "a key of the device map"))
        if key not in known and any(prefix in device_map for prefix in shorter):
            raise ArgumentError(
                f"the device map has {key!r}, but no tensor has that name or prefix"
            )


def _prefixes(name: str) -> Iterator[str]:
    """The longest first."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""
