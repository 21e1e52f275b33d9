"""Names the tensors of what `into=` is given: modules, and containers of tensors and modules."""

from collections.abc import Iterable, Mapping
from typing import Any

from headrace._arguments import text, wrong_type
from headrace._errors import ArgumentError
from headrace._models.structure import MAX_DEPTH, Place, describe, is_setting, items_of, name_of

_COMPILED = "_orig_mod"


def uncompiled(name: str) -> str:
    """Without the keys that `torch.compile` adds, around a whole module or any of its parts."""
    if _COMPILED not in name:
        return name
    return ".".join(key for key in name.split(".") if key != _COMPILED)


class NameIndex:
    """Finds a name as it is, or else the only one that differs from it by `torch.compile`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = dict.fromkeys(names)
        self._compiled: dict[str, str | None] = {}
        for name in self.names:
            if (plain := uncompiled(name)) != name:
                self._compiled[plain] = None if plain in self._compiled else name

    def find(self, name: str) -> str | None:
        if name in self.names:
            return name
        plain = uncompiled(name)
        return plain if plain in self.names else self._compiled.get(plain)


class Holdings:
    """The values in `into=`, under the names that a save would give them."""

    def __init__(self, into: Any) -> None:
        if not hasattr(into, "state_dict") and not isinstance(into, Mapping):
            raise wrong_type("into", "a module or a dict of tensors", into)
        self.values: dict[str, Any] = {}
        self.modules: dict[str, Any] = {}
        """By the start of their tensors' names, such as "" or "model."."""
        self.unbuilt: list[str] = []
        """The starts of names in empty containers and optimizers' states, which grow in use."""
        self._storages: dict[str, set[int | None]] = {}
        self._add(into, (), None)

    def require_own(self, name: str) -> None:
        """Hooks and wrappers can make a module's `state_dict` give copies, which are no use."""
        storages = self._storages.get(name)
        if storages is not None and _storage_address(self.values[name]) not in storages:
            raise ArgumentError(
                f"cannot fill {name!r}: the module's state_dict() gives a copy of it. "
                "Load new tensors, and pass them to load_state_dict()."
            )

    def _add(self, value: Any, place: Place, storages: set[int | None] | None) -> None:
        if len(place) > MAX_DEPTH:
            fault = f"it holds itself, or nests deeper than {MAX_DEPTH}"
            raise ArgumentError(f"cannot fill into={describe(place[:8])}...: {fault}")
        if hasattr(value, "state_dict"):
            self.modules[_start_at(place)] = value
            if hasattr(value, "named_buffers"):
                storages = {_storage_address(it) for it in (*value.parameters(), *value.buffers())}
            value = {key: it for key, it in value.state_dict().items() if it is not None}
        elif place and isinstance(value, Mapping | list) and not value:
            self.unbuilt.append(_start_at(place))
        if isinstance(value, Mapping) and "state" in value and "param_groups" in value:
            self.unbuilt.append(_start_at((*place, "state")))
        items = items_of(value)
        if items is not None and not is_setting(value):
            for key, item in items:
                self._add(item, (*place, key), storages)
            return
        name = text(name_of(place), "a tensor's name")
        if name in self.values:
            raise ArgumentError(f"cannot fill into=: two of its values have the name {name!r}")
        self.values[name] = value
        if storages is not None:
            self._storages[name] = storages


def _start_at(place: Place) -> str:
    return f"{name_of(place)}." if place else ""


def _storage_address(tensor: Any) -> int | None:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (AttributeError, RuntimeError):  # Not a tensor, or a sparse one.
        return None
