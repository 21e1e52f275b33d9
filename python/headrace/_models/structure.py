"""Containers and plain values around tensors, as the JSON of docs/reference/stored-formats.md."""

import base64
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from headrace._errors import ArgumentError, ArgumentTypeError

Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""

MAX_DEPTH = 64

MODULES = "modules"
"""The key of a state dict's `_metadata`, which has each submodule's version."""

_MAPPINGS: dict[str, type[dict[Any, Any]]] = {
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": Counter,
}
_TAG_OF_MAPPING: dict[type, str] = {kind: tag for tag, kind in _MAPPINGS.items()}
_NO_TENSORS: dict[str, Any] = {}

# What JSON cannot hold exactly goes as text.
_TO_TEXT: dict[type, Callable[[Any], str]] = {
    int: hex,
    float: float.hex,
    complex: lambda number: f"{number.real.hex()} {number.imag.hex()}",
    bytes: lambda data: base64.b64encode(data).decode(),
}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float.fromhex,
    "complex": lambda text: complex(*map(float.fromhex, text.split())),
    "bytes": lambda text: base64.b64decode(text, validate=True),
}


def describe(place: Place) -> str:
    """As "['optimizer']['state'][0]"."""
    return "".join(f"[{key!r}]" for key in place)


def is_plain(value: object) -> bool:
    """A subclass, such as an enum, is not: it would come back as something else."""
    return value is None or type(value) in (bool, str) or type(value) in _TO_TEXT


def is_mapping(node: Any) -> bool:
    """Whether the node encodes a mapping."""
    return isinstance(node, dict) and not node.keys().isdisjoint(_MAPPINGS)


def tag_and_content(node: dict[str, Any]) -> tuple[str, Any]:
    (item,) = (item for item in node.items() if item[0] != MODULES)
    return item


def mapping_node(tag: str, pairs: list[Any], modules: dict[str, Any] | None) -> dict[str, Any]:
    return {tag: pairs} if modules is None else {"ordered_dict": pairs, MODULES: modules}


def encode(value: Any, name_tensor: Callable[[Any, Place], str], place: Place = ()) -> Any:
    """`name_tensor` names each value that is neither a container nor a plain value."""
    if is_plain(value):
        return _encode_plain(value)
    if not isinstance(value, Mapping | list | tuple):
        return {"tensor": name_tensor(value, place)}
    if len(place) == MAX_DEPTH:
        fault = f"it holds itself, or nests deeper than {MAX_DEPTH}"
        raise ArgumentError(f"cannot save {describe(place[:8])}...: {fault}")
    if not isinstance(value, Mapping):
        items = [encode(item, name_tensor, (*place, index)) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    pairs = []
    for given, item in value.items():
        key = str.__str__(given) if isinstance(given, str) else given  # NumPy's strings, say.
        if not is_plain(key):
            raise ArgumentTypeError(
                f"cannot save {describe((*place, key))}: a key must be a string, a number or None"
            )
        pairs.append([_encode_plain(key), encode(item, name_tensor, (*place, key))])
    tag = _TAG_OF_MAPPING.get(type(value), "dict")
    return mapping_node(tag, pairs, _encode_modules(value, place))


def decode(node: Any, tensor_named: Callable[[str], Any], depth: int = 0) -> Any:
    """Raises ValueError, TypeError or KeyError for what `encode` cannot have given."""
    if depth > MAX_DEPTH:
        raise ValueError("it nests too deep")
    if isinstance(node, list):
        return [decode(item, tensor_named, depth + 1) for item in node]
    if not isinstance(node, dict):
        return node
    tag, content = tag_and_content(node)
    if tag == "tensor":
        return tensor_named(content)
    if tag == "tuple":
        return tuple(decode(list(content), tensor_named, depth))
    if tag not in _MAPPINGS:
        return _FROM_TEXT[tag](str(content))
    pairs = (decode(pair, tensor_named, depth) for pair in content)
    mapping = _MAPPINGS[tag](dict(pairs))
    return with_modules(mapping, node[MODULES]) if MODULES in node else mapping


def with_modules(mapping: Mapping[Any, Any], modules: dict[str, Any]) -> dict[Any, Any]:
    """The mapping as a state dict, with its `_metadata` decoded from `modules`."""
    state = OrderedDict(mapping)
    vars(state)["_metadata"] = OrderedDict(
        (prefix, {"version": node} if type(node) is int else decode(node, _NO_TENSORS.__getitem__))
        for prefix, node in modules.items()
    )
    return state


def _encode_modules(state: Mapping[Any, Any], place: Place) -> dict[str, Any] | None:
    """Most modules have only a version, and a bare number keeps a large model quick to load."""
    metadata = getattr(state, "_metadata", None) if isinstance(state, OrderedDict) else None
    if not isinstance(metadata, dict):
        return None

    def refuse(value: Any, where: Place) -> NoReturn:
        raise ArgumentTypeError(
            f"cannot save {describe(where)}: a state dict's _metadata must map names to dicts of "
            f"plain values, and this is of type {type(value).__name__}"
        )

    modules = {}
    for prefix, entry in metadata.items():
        where = (*place, "_metadata", prefix)
        if not isinstance(prefix, str) or not isinstance(entry, Mapping):
            refuse(entry, where)
        is_version = entry.keys() == {"version"} and type(entry["version"]) is int
        modules[prefix] = entry["version"] if is_version else encode(entry, refuse, where)
    return modules


def _encode_plain(value: Any) -> Any:
    kind = type(value)
    if kind not in _TO_TEXT or (kind is int and abs(value) < 2**53):
        return value
    return {kind.__name__: _TO_TEXT[kind](value)}
