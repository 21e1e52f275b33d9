"""What a save records beyond the tensors: their structure, their ties and their devices."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace import _core
from headrace._arguments import HOST, device_name, device_number
from headrace._errors import FormatError
from headrace._structure import decode

METADATA_KEY = "headrace.checkpoint"
VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    """The defaults describe a flat dict of separate tensors on the host."""

    structure: Any = None
    """As `encode` gives it."""
    ties: dict[str, str] = field(default_factory=dict)
    """For each name that is not stored, the stored one whose tensor it shares."""
    device: int = HOST
    elsewhere: dict[str, int] = field(default_factory=dict)
    """The tensors that were on another device."""

    @classmethod
    def of(cls, structure: Any, ties: dict[str, str], devices: Mapping[str, int]) -> "Checkpoint":
        (usual, _), *_ = Counter(devices.values()).most_common(1) or [(HOST, 0)]
        return cls(structure, ties, usual, {n: on for n, on in devices.items() if on != usual})

    def stored_name(self, name: str) -> str:
        return self.ties.get(name, name)

    def device_of(self, name: str) -> int:
        return self.elsewhere.get(name, self.device)

    def metadata(self) -> dict[str, str]:
        if self == Checkpoint():
            return {}
        fields = {
            "version": VERSION,
            "structure": self.structure,
            "ties": self.ties,
            "device": device_name(self.device),
            "elsewhere": {name: device_name(on) for name, on in self.elsewhere.items()},
        }
        return {METADATA_KEY: json.dumps(fields, separators=(",", ":"))}

    def rebuild(self, stored: dict[str, Any]) -> Any:
        """What was saved, from all the stored tensors."""
        if self.structure is None:
            return stored
        return decode(self.structure, lambda name: stored[self.stored_name(name)])


def read_checkpoint(model: _core.Model) -> Checkpoint:
    text = model.metadata().get(METADATA_KEY)
    if text is None:
        return Checkpoint()
    path = os.fsdecode(model.files()[0])
    try:
        checkpoint, names = _parse(text)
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
    if checkpoint.structure is None or names == model.forms(False, lambda *_: None).keys():
        return checkpoint
    # Tools copy metadata along with tensors that they have added to, dropped or renamed.
    warnings.warn(
        f"{path!r} has other tensors than its {METADATA_KEY} describes, so it loads as a flat dict",
        stacklevel=3,
    )
    return Checkpoint(device=checkpoint.device, elsewhere=checkpoint.elsewhere)


def _parse(text: str) -> tuple[Checkpoint, set[str]]:
    """Also gives the stored names that the structure needs."""
    fields = json.loads(text)
    if fields["version"] != VERSION:
        raise ValueError(f"it is of version {fields['version']}, which needs a later Headrace")
    elsewhere = {name: device_number(on) for name, on in fields["elsewhere"].items()}
    checkpoint = Checkpoint(
        fields["structure"], dict(fields["ties"]), device_number(fields["device"]), elsewhere
    )
    needed: set[str] = set()
    decode(checkpoint.structure, lambda name: needed.add(checkpoint.stored_name(name)))
    if not needed.issuperset(checkpoint.ties.values()):
        raise ValueError("a tie leads to no tensor")
    return checkpoint, needed
