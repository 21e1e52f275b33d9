"""Makes one checkpoint of what each rank saves. It is pure, so all ranks raise or none does."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from headrace._errors import ArgumentError
from headrace._memory.view import View
from headrace._models.checkpoint import Checkpoint
from headrace._models.structure import (
    MODULES,
    Decoder,
    Place,
    describe,
    is_mapping,
    mapping_node,
    tag_and_content,
)


class Contribution(NamedTuple):
    """One rank's `Checkpoint`, with the device of each tensor that it stores."""

    structure: Any
    modules: dict[str, Any] | None
    ties: dict[str, str]
    repeats: dict[str, str]
    axis_orders: dict[str, list[int]]
    devices: dict[str, int]
    empty: list[str]
    """The tensors with no bytes. Ties are found by address, so this rank cannot see theirs."""

    @classmethod
    def of(cls, own: Checkpoint, views: Mapping[str, View]) -> "Contribution":
        devices = {name: view.device for name, view in views.items()}
        empty = [name for name, view in views.items() if not view.nbytes]
        return cls(
            own.structure, own.modules, own.ties, own.repeats, own.axis_orders, devices, empty
        )


def merge(contributions: Sequence[Contribution]) -> Checkpoint:
    contributions = _with_others_ties(contributions)
    stored_as: dict[str, str] = {}
    devices: dict[str, int] = {}
    axis_orders: dict[str, list[int]] = {}
    for rank, each in enumerate(contributions):
        for name, stored in ({name: name for name in each.devices} | each.ties).items():
            if stored_as.setdefault(name, stored) != stored:
                raise ArgumentError(
                    f"cannot save {name!r}: rank {rank} ties it otherwise than an earlier rank. "
                    "Give repeat_tied=True."
                )
        devices = each.devices | devices
        axis_orders = each.axis_orders | axis_orders
    structure = modules = None
    if all(each.structure is None for each in contributions):
        modules = functools.reduce(_merged_modules, (each.modules for each in contributions))
    else:
        structure = _structure_of(contributions[0])
        for rank, each in enumerate(contributions[1:], 1):
            structure = _merged(structure, _structure_of(each), rank, ())
    return Checkpoint(
        structure=structure,
        modules=modules,
        ties={name: stored for name, stored in stored_as.items() if name != stored},
        repeats=_common_repeats(contributions),
        axis_orders=axis_orders,
    ).with_devices(devices)


def _with_others_ties(contributions: Sequence[Contribution]) -> list[Contribution]:
    """If one rank leaves a name out as tied, so do the ranks where it is repeated or empty."""
    known = {name: stored for each in contributions for name, stored in each.ties.items()}
    completed = []
    for each in contributions:
        empty = set(each.empty)
        ties = {name: known[name] for name in each.empty if known.get(name) in empty}
        ties |= {name: to for name, to in each.repeats.items() if known.get(name) == to}
        devices = {name: device for name, device in each.devices.items() if name not in ties}
        repeats = {name: to for name, to in each.repeats.items() if name not in ties}
        completed.append(each._replace(ties=each.ties | ties, repeats=repeats, devices=devices))
    return completed


def _common_repeats(contributions: Sequence[Contribution]) -> dict[str, str]:
    """The repeats that are repeats on every rank which has a part of the tensor."""
    repeats = {name: to for each in contributions for name, to in each.repeats.items()}
    for each in contributions:
        held = each.devices.keys() - each.empty
        repeats = {
            name: to
            for name, to in repeats.items()
            if name not in held or each.repeats.get(name) == to
        }
    return repeats


def _structure_of(contribution: Contribution) -> Any:
    if contribution.structure is not None:
        return contribution.structure
    pairs = [[name, {"tensor": name}] for name in (*contribution.devices, *contribution.ties)]
    return mapping_node("dict", pairs, contribution.modules)


def _merged_modules(
    ours: dict[str, Any] | None, theirs: dict[str, Any] | None
) -> dict[str, Any] | None:
    """The stages of a pipeline each have their own submodules."""
    return theirs if ours is None else ours | (theirs or {}) | ours


def _merged(ours: Any, theirs: Any, rank: int, place: Place) -> Any:
    """Nodes are compared as JSON, where `True` is not 1."""
    if json.dumps(ours) == json.dumps(theirs):
        return ours
    if not (is_mapping(ours) and is_mapping(theirs)):
        raise ArgumentError(
            f"cannot save {describe(place) or 'the state'}: rank {rank} has another value there "
            "than an earlier rank. Give it on one rank only, or under a key for each."
        )
    tag, pairs = tag_and_content(ours)
    _, others = tag_and_content(theirs)
    decode = Decoder(str).decode
    nodes = {decode(key): [key, node] for key, node in pairs}
    for encoded, node in others:
        key = decode(encoded)
        both = _merged(nodes[key][1], node, rank, (*place, key)) if key in nodes else node
        nodes[key] = [encoded, both]
    modules = _merged_modules(ours.get(MODULES), theirs.get(MODULES))
    return mapping_node(tag, list(nodes.values()), modules)
