"""What a save records beyond the tensors: their structure, ties, layouts and devices."""

import json
import operator
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from headrace import _core
from headrace._arguments import HOST, device_name, device_number
from headrace._errors import FormatError, warn
from headrace._memory.frameworks.torch_strides import Layout, restore_layouts
from headrace._models.structure import MODULES, decode, with_modules

METADATA_KEY = "headrace.checkpoint"
REPEATS_KEY = "headrace.repeats"
OWN_KEYS = (METADATA_KEY, REPEATS_KEY)
VERSION = 2

Ties = Mapping[str, str]
"""Further names for stored tensors."""


@dataclass(frozen=True)
class Checkpoint:
    """The defaults describe a flat dict of separate tensors on the host."""

    structure: Any = None
    """As `encode` gives it."""
    modules: dict[str, Any] | None = None
    """Likewise the `_metadata` of a flat dict."""
    ties: dict[str, str] = field(default_factory=dict)
    """For each name that need not be read, the stored one whose tensor it shares."""
    repeats: dict[str, str] = field(default_factory=dict)
    """The same for tied names that a save stores too. A load finds them among the `ties`."""
    axis_orders: dict[str, list[int]] = field(default_factory=dict)
    """For the stored tensors that were not in C order, their axes from the outside in."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    """For a load: those of the orders that count, under tied names too."""
    device: int = HOST
    elsewhere: dict[str, int] = field(default_factory=dict)
    """The tensors that were on another device."""
    is_bare_array: bool = False
    """For a load: the one array of a `.npy` file, which comes without a dict."""

    def with_devices(self, devices: Mapping[str, int]) -> "Checkpoint":
        (usual, _), *_ = Counter(devices.values()).most_common(1) or [(HOST, 0)]
        elsewhere = {name: device for name, device in devices.items() if device != usual}
        return replace(self, device=usual, elsewhere=elsewhere)

    def device_of(self, name: str) -> int:
        return self.elsewhere.get(self.ties.get(name, name), self.device)

    def metadata(self) -> dict[str, str]:
        entries: dict[str, object] = {REPEATS_KEY: self.repeats} if self.repeats else {}
        if self != Checkpoint(repeats=self.repeats):
            entries[METADATA_KEY] = self._fields()
        return {key: json.dumps(entry, separators=(",", ":")) for key, entry in entries.items()}

    def _fields(self) -> dict[str, object]:
        """Of the earliest version that can hold them, so that the most readers take the file."""
        fields: dict[str, object] = {
            "version": 1,
            "structure": self.structure,
            "ties": self.ties,
            "device": device_name(self.device),
            "elsewhere": {name: device_name(on) for name, on in self.elsewhere.items()},
        }
        if self.modules is not None or self.axis_orders or _has_modules(self.structure):
            fields |= {"version": VERSION, "modules": self.modules, "axis_orders": self.axis_orders}
        return fields

    def rebuild(self, tensors: dict[str, Any]) -> Any:
        """What was saved, from the tensors of all names. It may change the dict."""
        if self.structure is None:
            return tensors if self.modules is None else with_modules(tensors, self.modules)
        restore_layouts(tensors, self.layouts)
        return decode(self.structure, tensors.__getitem__)


def _has_modules(node: Any) -> bool:
    """Whether a state dict anywhere in the structure has its `_metadata`."""
    if isinstance(node, dict):
        return MODULES in node or any(map(_has_modules, node.values()))
    return isinstance(node, list) and any(map(_has_modules, node))


def is_one_array(model: _core.Model) -> bool:
    return model.format() == "npy" and len(model.files()) == 1


def read_checkpoint(model: _core.Model) -> Checkpoint:
    metadata, ties = model.metadata(), dict(model.ties())
    if METADATA_KEY not in metadata:
        return Checkpoint(ties=ties, is_bare_array=is_one_array(model))
    path = os.fsdecode(model.files()[0])
    try:
        checkpoint, names = _parse(metadata[METADATA_KEY])
    except (
        AttributeError,
        KeyError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        refusal = FormatError(f"cannot load {path!r}: its {METADATA_KEY} cannot be read: {error}")
        refusal.path = path
        raise refusal from None
    # Tools copy metadata along with tensors that they have added to, dropped or renamed.
    if checkpoint.structure is None or names == {*model.names(), *ties}:
        return replace(checkpoint, ties=ties, layouts=_layouts(model, checkpoint.axis_orders, ties))
    warn(
        f"{path!r} has other tensors than its {METADATA_KEY} describes, so it loads as a flat dict"
    )
    return replace(checkpoint, structure=None, ties=ties)


def _parse(entry: str) -> tuple[Checkpoint, set[str]]:
    """Also gives the names that the structure needs."""
    fields = json.loads(entry)
    if fields["version"] not in range(1, VERSION + 1):
        raise ValueError(f"it is of version {fields['version']}, which needs a later Headrace")
    if not all(isinstance(to, str) for to in fields["ties"].values()):
        raise TypeError("a tie leads to something other than a name")
    orders = fields.get("axis_orders", {})
    checkpoint = Checkpoint(
        structure=fields["structure"],
        modules=fields.get("modules"),
        axis_orders={name: [*map(operator.index, order)] for name, order in orders.items()},
        device=device_number(fields["device"]),
        elsewhere={name: device_number(on) for name, on in fields["elsewhere"].items()},
    )
    needed: set[str] = set()
    decode(checkpoint.structure, needed.add)
    if checkpoint.modules is not None:
        with_modules({}, checkpoint.modules)  # A fault should show before the tensors are read.
    return checkpoint, needed


def _layouts(
    model: _core.Model, axis_orders: Mapping[str, list[int]], ties: Ties
) -> dict[str, Layout]:
    """A tensor has a checksum only if Headrace wrote its header. Any other may have changed."""
    layouts = {}
    for name in filter(model.has, axis_orders):
        spec = model.at(name)
        if spec.has_checksum and sorted(axis_orders[name]) == list(range(len(spec.shape))):
            layouts[name] = Layout(spec.shape, axis_orders[name])
    return layouts | {tied: layouts[to] for tied, to in ties.items() if to in layouts}
