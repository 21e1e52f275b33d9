"""What a save records beyond the tensors: their structure, ties, layouts and devices."""

import json
import operator
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from headrace import _core
from headrace._arguments import HOST, device_name, device_number
from headrace._errors import FormatError, UnsupportedError, warn
from headrace._memory.frameworks.torch_strides import Layout, restore_layouts
from headrace._models.structure import (
    MAX_DEPTH,
    Decoder,
    Survey,
    UnbuildableError,
    mapping_node,
    modules_below,
    nodes_below,
    version_of,
)

METADATA_KEY = "headrace.checkpoint"
REPEATS_KEY = "headrace.repeats"
PARTS_KEY = "headrace.parts"
OWN_KEYS = (METADATA_KEY, REPEATS_KEY, PARTS_KEY)
VERSION = 3

_KEYS_OF_WEIGHTS = ("state_dict", "model", "model_state_dict")
_MOST_PREFIXES_TRIED = 5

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
    may_be_unbuildable: bool = False
    """For a load: whether there are foreign objects, or values that need PyTorch or NumPy."""
    prefix: str = ""
    """For a load of a part: what the names in `structure` start with, and the result's do not."""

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
        flat = mapping_node("dict", [], self.modules)
        version = max(version_of([self.structure, flat]), 2 if self.axis_orders else 1)
        if version > 1:
            fields |= {"version": version, "modules": self.modules, "axis_orders": self.axis_orders}
        return fields

    def is_one_tensor(self) -> bool:
        """Whether a whole load gives a tensor, with no container around it."""
        return self.is_bare_array or (
            isinstance(self.structure, dict) and "tensor" in self.structure
        )

    def without_layouts(self, names: Iterable[str]) -> "Checkpoint":
        """For tensors that get their strides in another way, by their names in the result."""
        dropped = {self.prefix + name for name in names}
        kept = {name: layout for name, layout in self.layouts.items() if name not in dropped}
        return replace(self, layouts=kept)

    def has_container_at(self, prefix: str) -> bool:
        return any(True for _ in nodes_below(self.structure, _start_of(prefix)))

    def below(self, prefix: str, names: Iterable[str]) -> "Checkpoint":
        """For rebuilding the part below a key. `names` are those of its tensors, without that."""
        start = _start_of(prefix)
        if self.structure is None:
            return replace(self, modules=modules_below(self.modules, start))
        parts, survey = list(nodes_below(self.structure, start)), Survey()
        for part in parts:
            survey.decode(part)
        if len(parts) == 1 and survey.tensors == {start + name for name in names}:
            return replace(self, structure=parts[0], prefix=start)
        warn(f"several places have the name {prefix!r}, so their tensors load as a flat dict")
        return Checkpoint()

    def require_rebuildable(self, selection: _core.Selection) -> None:
        """Raises now what would otherwise make `rebuild` fail after all the reading."""
        if not self.may_be_unbuildable:
            return
        try:
            self._decode(Decoder(str), {})
        except UnbuildableError as error:
            path = os.fsdecode(selection.model.files()[0])
            prefix = self._rebuildable_prefix(selection.names())
            example = f", such as prefix={prefix!r}" if prefix else ""
            where = f" below {self.prefix[:-1]!r}" if self.prefix else ""
            refusal = UnsupportedError(
                f"cannot load {path!r}{where}: {error}. Load a part by prefix={example}, or "
                "tensors by names=."
            )
            refusal.path = path
            raise refusal from None

    def rebuild(self, tensors: dict[str, Any]) -> Any:
        """What was saved, from the tensors of all names. It may change the dict."""
        if self.prefix:
            tensors = {self.prefix + name: tensors.pop(name) for name in list(tensors)}
        if self.structure is not None:
            restore_layouts(tensors, self.layouts)
        return self._decode(Decoder(tensors.__getitem__), tensors)

    def _rebuildable_prefix(self, names: Iterable[str]) -> str | None:
        """The likeliest to hold the weights, though an optimizer's state has more tensors."""
        counts = Counter(name.partition(".")[0] for name in names if "." in name)
        keys = sorted(counts, key=lambda key: (key not in _KEYS_OF_WEIGHTS, -counts[key]))
        for key in keys[:_MOST_PREFIXES_TRIED]:
            with suppress(UnbuildableError):
                if parts := list(nodes_below(self.structure, _start_of(key))):
                    for part in parts:
                        Decoder(str).decode(part)
                    return self.prefix + key
        return None

    def _decode(self, decoder: Decoder, flat: dict[str, Any]) -> Any:
        if self.structure is not None:
            return decoder.decode(self.structure)
        return flat if self.modules is None else decoder.with_modules(flat, self.modules)


def _start_of(prefix: str) -> str:
    return f"{prefix.removesuffix('.')}."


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
        fault = f"it nests deeper than {MAX_DEPTH}" if isinstance(error, RecursionError) else error
        refusal = FormatError(f"cannot load {path!r}: its {METADATA_KEY} cannot be read: {fault}")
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
    survey = Survey()
    survey.decode(checkpoint.structure)
    if checkpoint.modules is not None:  # A fault should show before the tensors are read.
        survey.with_modules({}, checkpoint.modules)
    if checkpoint.structure is None and survey.tensors:
        raise ValueError("a state dict's _metadata has a tensor")
    return replace(checkpoint, may_be_unbuildable=survey.may_be_unbuildable), survey.tensors


def _layouts(
    model: _core.Model, axis_orders: Mapping[str, list[int]], ties: Ties
) -> dict[str, Layout]:
    """Safetensors has checksums only if Headrace wrote the header. Any other may have changed."""
    layouts = {}
    is_derived = model.format() != "safetensors"  # Its reader made the entry from the file itself.
    for name in filter(model.has, axis_orders):
        spec = model.at(name)
        is_current = is_derived or spec.has_checksum
        if is_current and sorted(axis_orders[name]) == list(range(len(spec.shape))):
            layouts[name] = Layout(spec.shape, axis_orders[name])
    return layouts | {tied: layouts[to] for tied, to in ties.items() if to in layouts}
