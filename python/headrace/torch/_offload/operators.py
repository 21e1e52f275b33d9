"""The arguments of PyTorch's operators, as `__torch_dispatch__` gets them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Kind = TypeVar("Kind")

_STATISTICS = ("running_mean", "running_var")

_KEEP_THEIR_SCALES = {
    "_empty_per_channel_affine_quantized",
    "_make_per_channel_quantized_tensor",
    "quantize_per_channel",
}
"""Even a clone of their result shares those arguments. They are deprecated, so they go by name."""


def map_instances(function: Callable[[Kind], Any], value: Any, kind: type[Kind]) -> Any:
    """Applies it to each instance of `kind`, in the containers that an operator takes or gives."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_instances(function, each, kind) for each in value])
    if type(value) is dict:
        return {key: map_instances(function, each, kind) for key, each in value.items()}
    return value


def instances_in(value: Any, kind: type[Kind]) -> list[Kind]:
    found: list[Kind] = []
    map_instances(found.append, value, kind)
    return found


@functools.cache
def keeps_arguments(op: Any) -> bool:
    """Whether its result may hold an argument out of sight, as packed weights hold their bias."""
    is_opaque = any(it.type.kind() in ("ClassType", "FutureType") for it in op._schema.returns)
    return is_opaque or op.overloadpacket.__name__ in _KEEP_THEIR_SCALES


def written_by(op: Any, args: Any, kwargs: Any, kind: type[Kind]) -> list[Kind]:
    """The arguments of that kind which the call would change."""
    names, written, switch = _writes_of(op)
    if not written:
        return []
    given = dict(zip(names, args, strict=False)) | kwargs
    if switch and not given.get(switch):
        return []
    return instances_in([given.get(name) for name in written], kind)


@functools.cache
def _writes_of(op: Any) -> tuple[list[str], list[str], str | None]:
    """The names of all arguments, of those that it writes, and of a flag that the writes need.

    The schemas of the batch norms do not say that they update their statistics.
    """
    arguments = op._schema.arguments
    names = [each.name for each in arguments]
    switch = next((name for name in names if name in ("training", "use_input_stats")), None)
    if switch and all(name in names for name in _STATISTICS):
        return names, list(_STATISTICS), switch
    return names, [it.name for it in arguments if it.alias_info and it.alias_info.is_write], None
