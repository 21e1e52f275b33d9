"""Judges the differences between a file and the tensors that it is to fill."""

import re
from collections.abc import Collection, Iterable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from headrace._errors import ArgumentError, ArgumentTypeError, NoTensorError, warn
from headrace._models.destinations import uncompiled

_MOST_LISTED = 5
_TRUNCATED = "floats are stored for the integers"
_ASK_FOR_CAST = "Ask for such a cast by dtype={name: type}"

_OBSOLETE_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
"""Older checkpoints of transformers hold these, and it ignores them in every model."""


@dataclass
class Mismatch:
    """Names, by what is wrong with them."""

    missing: list[str] = field(default_factory=list)
    """Destinations that the file lacks."""
    truncated: list[str] = field(default_factory=list)
    """Stored floats whose destinations are integers."""
    untyped: list[str] = field(default_factory=list)
    """Void arrays of single bytes, which could be of any float8 type."""
    scales: list[str] = field(default_factory=list)
    """Unread tensors beside quantized ones whose destinations are of another floating type."""
    settings: list[str] = field(default_factory=list)
    """Values of `into` that are no tensors, such as a step's number, and so have no memory."""
    unplaced: list[str] = field(default_factory=list)
    """Stored tensors for which there is no destination. `add_unused` judges them."""
    unexpected: list[str] = field(default_factory=list)
    """Stored layers and parameters that the module lacks."""
    stray: list[str] = field(default_factory=list)
    """Other stored tensors that it lacks, such as buffers that it no longer saves."""
    lost: list[str] = field(default_factory=list)
    """Stored tensors of a container that `into` has too, but has not filled with tensors yet."""

    def add_lost(self, unbuilt: Iterable[str]) -> None:
        """For containers whose tensors' names have these starts."""
        if starts := tuple(map(uncompiled, unbuilt)):
            self.lost = [name for name in self.unplaced if uncompiled(name).startswith(starts)]

    def add_scales(self, quantized: Collection[str], unread: Iterable[str]) -> None:
        # bitsandbytes puts them below the weight, as in "0.weight.absmax".
        owners = {*map(_owner, quantized), *quantized}
        for name in unread:
            # Arrays at the top of a file, such as images and labels, need not be one layer's.
            if _owner(name) in owners and (_owner(name) or re.search("scale|SCB", name)):
                self.scales.append(name)

    def add_unused(self, module: Any, start: str, destinations: Iterable[str]) -> None:
        """For a module whose tensors' names have this start."""
        if unused := _below(start, self.unplaced):
            layout = _ModuleLayout(module, _below(start, destinations).values())
            for name, own in unused.items():
                (self.stray if layout.can_do_without(own) else self.unexpected).append(name)

    def report(
        self, *, strict: bool, needs_all: bool, fills_any: bool, what: str = "into="
    ) -> None:
        """Raises or warns. With `needs_all`, a missing name is an error even if not `strict`."""
        if self.lost:
            raise ArgumentError(
                f"cannot fill into=: it has no tensors yet for {_listed(self.lost)}, as an "
                "optimizer has none before its first step. Leave that part out of into=, load it "
                "by prefix=, and pass it to load_state_dict()."
            )
        # A load that fills nothing has the wrong file or the wrong prefix, however lenient it is.
        strict = strict or not fills_any
        if self.settings and strict:
            raise ArgumentTypeError(
                f"cannot fill into=: it fills only tensors, and has other values at "
                f"{_listed(self.settings)}. Leave those out, or load without into= to get them."
            )
        missing = self.missing if strict or needs_all else []
        faults = {
            "the file has no tensor for": missing,
            "the module has no place for": self.unexpected,
            "it does have": self.unplaced if missing and not self.unexpected else [],
            "quantized tensors would be cast without": self.scales,
            "the file does not say which float8 type is stored for": self.untyped,
            _TRUNCATED: self.truncated if strict else [],
        }
        if causes := [f"{fault} {_listed(names)}" for fault, names in faults.items() if names]:
            is_lenience_of_use = fills_any and not (missing and needs_all)
            remedy = self._remedy(offers_names=what == "into=", offers_lenience=is_lenience_of_use)
            kind = NoTensorError if missing else ArgumentError
            raise kind(f"cannot fill {what}: {'; '.join(causes)}. {remedy}.")
        if self.truncated:
            warn(f"{_TRUNCATED} {_listed(self.truncated)}, which stay unfilled. {_ASK_FOR_CAST}.")
        if self.settings:
            warn(
                f"into= fills only tensors, so {_listed(self.settings)} stay as they are. Load "
                "without into= to get the stored values."
            )
        if self.stray:
            warn(f"the module has no place for {_listed(self.stray)}, which will not be loaded")

    def _remedy(self, *, offers_names: bool, offers_lenience: bool) -> str:
        if self.untyped:
            return "Give the type that was saved by dtype={name: type}, and a destination of it"
        if self.scales:
            return (
                "Build the module with the quantized layers that the file was saved from. If "
                "those are no scales, name the tensors to cast by dtype={name: type}"
            )
        remedy = "Check that the file is of this model"
        if choices := ["names="] * offers_names + ["strict=False"] * offers_lenience:
            remedy += f", or choose what to load by {' or '.join(choices)}"
        if self.truncated:
            remedy += f". {_ASK_FOR_CAST}"
        if self.missing or self.unexpected:
            remedy += ". If only the names differ, give prefix= or rename="
        return remedy


class _ModuleLayout:
    """Tells a buffer that a module no longer saves from a parameter of another architecture."""

    def __init__(self, module: Any, destinations: Iterable[str]) -> None:
        # Wrappers may hide themselves from the state's names, so those give the structure.
        self._layers = set(map(_owner, destinations))
        self._containers = {above for layer in self._layers for above in _ancestors(layer)}
        self._submodules: dict[str, Any] = {}
        self._buffers: dict[str, Any] = {}
        if hasattr(module, "named_modules"):
            # A compiled module comes after its wrapper, and so takes its place.
            for name, submodule in module.named_modules(remove_duplicate=False):
                self._submodules[uncompiled(name)] = submodule
            for name, buffer in module.named_buffers(remove_duplicate=False):
                self._buffers[uncompiled(name)] = buffer
        declared = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
        self._ignored = [re.compile(pattern) for pattern in (*_OBSOLETE_BUFFERS, *declared)]

    def can_do_without(self, name: str) -> bool:
        if name in self._buffers or any(pattern.search(name) for pattern in self._ignored):
            return True
        owner, _, leaf = name.rpartition(".")
        submodule = self._submodules.get(owner)
        # An option such as `bias=False` leaves None in the tensor's place.
        if getattr(submodule, leaf, ...) is None or leaf.isdigit():
            return False
        if owner in self._containers:
            return True
        # A `ParameterDict` has a length, and an RNN's further layers are like "weight_ih_l2".
        is_parameter = isinstance(submodule, Sized) or leaf.startswith(("weight", "bias"))
        return owner in self._layers and not is_parameter


def _below(start: str, names: Iterable[str]) -> dict[str, str]:
    """Those names that have the start, each with what an uncompiled module would call it."""
    start = uncompiled(start)
    plain = {name: uncompiled(name) for name in names}
    return {name: it[len(start) :] for name, it in plain.items() if it.startswith(start)}


def _ancestors(name: str) -> Iterable[str]:
    while name:
        name = _owner(name)
        yield name


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _listed(names: Sequence[str]) -> str:
    first = ", ".join(map(repr, names[:_MOST_LISTED]))
    return first if len(names) <= _MOST_LISTED else f"{first} and {len(names) - _MOST_LISTED} more"
