"""Containers and plain values around tensors, as the JSON of docs/reference/stored-formats.md."""

import base64
import importlib
import json
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from headrace._errors import ArgumentError, ArgumentTypeError
from headrace._models.numpy_values import NUMPY_TAGS, numpy_value, without_numpy

Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""

MAX_DEPTH = 64

_IN_KEY = object()
"""In a place, it leads to a key of a mapping rather than to a value."""

MODULES = "modules"
"""The key of a state dict's `_metadata`, which has each submodule's version."""

_MAPPINGS: dict[str, type[dict[Any, Any]]] = {
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": Counter,
}
_SETS: dict[str, type] = {"set": set, "frozenset": frozenset}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _SETS).items()}
_FACTORIES: dict[str, Callable[[], Any]] = {
    **{kind.__name__: kind for kind in (bool, int, float, str, tuple, list, set, deque)},
    **_MAPPINGS,
}
"""Those that a `defaultdict` may have."""

_FURTHER_FIELDS = (MODULES, "tensors", "factory", "maxlen")
_MOST_DECIMAL_BITS = 2048
"""Python may refuse to write a longer integer in decimal."""

# These classes go by module and name, since importing the modules would slow `import headrace`.
_NAMESPACES = {
    "namespace": ("argparse", "Namespace"),
    "simple_namespace": ("types", "SimpleNamespace"),
}
_PATHS = {
    "path": ("pathlib", "PosixPath"),
    "posix_path": ("pathlib", "PurePosixPath"),
    "windows_path": ("pathlib", "PureWindowsPath"),
}
_BY_CLASS_NAME = {name: (tag, module) for tag, (module, name) in (_NAMESPACES | _PATHS).items()}

_TORCH_TAGS = ("torch_dtype", "torch_device", "torch_size")
_TAGS_OF_VERSION_3 = {*_NAMESPACES, *_SETS, *_PATHS, *_TORCH_TAGS, "deque"}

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
    "bytearray": lambda text: bytearray(base64.b64decode(text, validate=True)),
}


def describe(place: Place) -> str:
    """As "['optimizer']['state'][0]"."""
    return "".join(f"[{_shown(key)}]" for key in place)


def _shown(key: Any) -> str:
    try:
        return repr(key)
    except ValueError:  # It has an integer that is too long for a decimal.
        return name_of(key)


def name_of(key: Any) -> str:
    """What a key adds to the name of a tensor. For a whole place, that name."""
    if isinstance(key, int) and key.bit_length() > _MOST_DECIMAL_BITS:
        return hex(key)
    if isinstance(key, frozenset):
        return ".".join(sorted(map(name_of, key)))
    return ".".join(map(name_of, key)) if isinstance(key, tuple) else str(key)


def is_plain(value: object) -> bool:
    """A subclass, such as an enum, is not: it would come back as something else."""
    return value is None or type(value) in (bool, str) or type(value) in _TO_TEXT


def is_setting(value: object) -> bool:
    """Whether a checkpoint keeps the value in its header, with no tensor in it."""
    return is_plain(value) or _tag_of(value) in _SETS or _encode_leaf(value) is not None


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys or indices of a container that may hold tensors, with their values."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    return vars(value).items() if _tag_of(value) in _NAMESPACES else None


def is_mapping(node: Any) -> bool:
    """Whether the node encodes a mapping."""
    return isinstance(node, dict) and not node.keys().isdisjoint(_MAPPINGS)


def tag_and_content(node: dict[str, Any]) -> tuple[str, Any]:
    (item,) = (item for item in node.items() if item[0] not in _FURTHER_FIELDS)
    return item


def mapping_node(tag: str, pairs: list[Any], modules: dict[str, Any] | None) -> dict[str, Any]:
    return {tag: pairs} if modules is None else {"ordered_dict": pairs, MODULES: modules}


def version_of(node: Any) -> int:
    """The earliest version of the format that has all that `encode` put into the node."""
    if isinstance(node, list):
        return max(map(version_of, node), default=1)
    if not isinstance(node, dict):
        return 1
    tag, content = tag_and_content(node)
    if tag in _TAGS_OF_VERSION_3:
        return 3
    if MODULES in node:
        return max(2, version_of([content, *node[MODULES].values()]))
    return version_of(content)


def encode(value: Any, name_tensor: Callable[[Any, Place], str], place: Place = ()) -> Any:
    """`name_tensor` names each value that has no node of its own, or refuses it."""
    if is_plain(value):
        return _encode_plain(value)
    if leaf := _encode_leaf(value):
        return leaf
    tag = _tag_of(value) or "dict"
    if tag in _SETS:
        return _encode_set(value, place)
    if (items := items_of(value)) is None:
        return {"tensor": name_tensor(value, place)}
    _require_room(place)
    if isinstance(value, list | tuple | deque):
        nodes = [encode(item, name_tensor, (*place, index)) for index, item in items]
        if isinstance(value, deque):
            return {"deque": nodes, "maxlen": value.maxlen}
        return nodes if isinstance(value, list) else {"tuple": nodes}
    pairs = []
    for given, item in items:
        key = str.__str__(given) if isinstance(given, str) else given  # A StrEnum, say.
        pairs.append([_encode_key(key, (*place, key)), encode(item, name_tensor, (*place, key))])
    return mapping_node(tag, pairs, _encode_modules(value, place))


def _tag_of(value: object) -> str:
    """For the very classes of the tables above, and "" for all others."""
    kind = type(value)
    if kind.__name__ not in _BY_CLASS_NAME:
        return _TAGS.get(kind, "")
    tag, module = _BY_CLASS_NAME[kind.__name__]
    return tag if getattr(sys.modules.get(module), kind.__name__, None) is kind else ""


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _require_room(place: Place) -> None:
    if len(place) >= MAX_DEPTH:
        fault = f"it holds itself, or nests deeper than {MAX_DEPTH}"
        raise ArgumentError(f"cannot save {describe(place[:8])}...: {fault}")


def _encode_plain(value: Any) -> Any:
    kind = type(value)
    if kind not in _TO_TEXT or (kind is int and abs(value) < 2**53):
        return value
    return {kind.__name__: _TO_TEXT[kind](value)}


def _encode_leaf(value: Any) -> dict[str, Any] | None:
    """For a path, and for PyTorch's types, devices and sizes."""
    kind = type(value)
    if (tag := _tag_of(value)) in _PATHS:
        return {tag: str(value)}
    if (torch := sys.modules.get("torch")) is None:
        return None
    if kind is torch.dtype:
        return {"torch_dtype": str(value).removeprefix("torch.")}
    if kind is torch.device:
        return {"torch_device": str(value)}
    return {"torch_size": list(value)} if kind is torch.Size else None


def _encode_key(key: Any, place: Place) -> Any:
    """A key of a mapping, or an item of a set. It must come back as an equal, hashable value."""
    if is_plain(key := without_numpy(key)):
        return _encode_plain(key)
    if leaf := _encode_leaf(key):
        return leaf
    if type(key) is frozenset:
        return _encode_set(key, place)
    if isinstance(key, tuple):
        _require_room(place)
        return {"tuple": [_encode_key(item, (*place, index)) for index, item in enumerate(key)]}
    raise ArgumentTypeError(
        f"cannot save {describe(place)}: a key or an item of a set is of type "
        f"{type(key).__name__}. It may be a string, bytes, a number, None, a path, a type, device "
        "or size of PyTorch, or a tuple or frozenset of those."
    )


def _encode_set(items: Any, place: Place) -> dict[str, Any]:
    """Sorted, since the order of a set differs between processes, whose saves must agree."""
    _require_room(place)
    nodes = (_encode_key(item, (*place, item)) for item in items)
    return {_TAGS[type(items)]: sorted(nodes, key=json.dumps)}


def _encode_modules(state: Any, place: Place) -> dict[str, Any] | None:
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


class UnbuildableError(Exception):
    """A valid node stands for a value that cannot be made here."""

    def __init__(self, place: Place, what: str) -> None:
        is_in_key = _IN_KEY in place
        where = describe(place[: place.index(_IN_KEY)] if is_in_key else place) or "what it holds"
        super().__init__(f"{where} {'has a key with' if is_in_key else 'is'} {what}")


class Decoder:
    """Rebuilds values from their nodes. It imports and calls nothing that a node names."""

    def __init__(self, tensor_named: Callable[[str], Any]) -> None:
        self._tensor_named = tensor_named

    def decode(self, node: Any, place: Place = ()) -> Any:
        """Raises ValueError, TypeError or KeyError for a node that the format does not have."""
        if len(place) > MAX_DEPTH:
            raise ValueError("it nests too deep")
        if isinstance(node, list):
            return [self.decode(item, (*place, index)) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        tag, content = tag_and_content(node)
        if tag == "tensor":
            return self._tensor_named(content)
        if tag == "none":
            return None
        if tag in NUMPY_TAGS:
            return self._of_numpy(tag, content, place)
        if tag == "deque":
            return deque(self.decode(list(content), place), node.get("maxlen"))
        if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](str(content))
        if tag in _PATHS:
            return _imported(*_PATHS[tag])(str(content))
        if tag == "tuple" or tag in _SETS:
            return _SETS.get(tag, tuple)(self.decode(list(content), place))
        if tag == "object":
            return self._foreign(str(content), node.get("tensors", ()), place)
        if tag in _TORCH_TAGS:
            fields = tuple(map(operator.index, content)) if tag == "torch_size" else str(content)
            return self._of_torch(tag, fields, place)
        items = {}
        for encoded, child in content:
            key = self.decode(encoded, (*place, _IN_KEY))
            items[key] = self.decode(child, (*place, key))
        if tag in _NAMESPACES:
            namespace = _imported(*_NAMESPACES[tag])()
            vars(namespace).update(items)
            return namespace
        if tag == "default_dict":
            return defaultdict(_FACTORIES[node["factory"]] if "factory" in node else None, items)
        mapping = _MAPPINGS[tag](items)
        return self.with_modules(mapping, node[MODULES], place) if MODULES in node else mapping

    def with_modules(
        self, mapping: Mapping[Any, Any], modules: dict[str, Any], place: Place = ()
    ) -> dict[Any, Any]:
        """The mapping as a state dict, with its `_metadata` decoded from `modules`."""
        state, where = OrderedDict(mapping), (*place, "_metadata")
        metadata = vars(state)["_metadata"] = OrderedDict()
        for prefix, node in modules.items():
            is_version = type(node) is int
            metadata[prefix] = {"version": node} if is_version else self.decode(node, where)
        return state

    def _foreign(self, kind: str, tensors: Iterable[str], place: Place) -> Any:
        raise UnbuildableError(
            place, f"an object of the class {kind!r}, which Headrace does not rebuild"
        )

    def _of_numpy(self, tag: str, fields: Any, place: Place) -> Any:
        try:
            return numpy_value(tag, fields)
        except ImportError:
            raise UnbuildableError(place, "a value of NumPy, which is not installed") from None

    def _of_torch(self, tag: str, fields: Any, place: Place) -> Any:
        what = f"the {tag.removeprefix('torch_')} {fields!r} of PyTorch"
        try:
            torch = importlib.import_module("torch")
        except ImportError:
            raise UnbuildableError(place, f"{what}, which is not installed") from None
        try:
            if tag != "torch_dtype":
                return torch.Size(fields) if tag == "torch_size" else torch.device(fields)
            # Unlike `getattr`, this cannot make PyTorch import a submodule.
            if isinstance(dtype := vars(torch).get(fields), torch.dtype):
                return dtype
        except (RuntimeError, ValueError):
            pass
        raise UnbuildableError(place, f"{what}, which version {torch.__version__} does not have")


class Survey(Decoder):
    """Checks nodes and notes what they need, without PyTorch. It gives placeholders for those."""

    def __init__(self) -> None:
        self.tensors: set[str] = set()
        self.may_be_unbuildable = False
        super().__init__(self.tensors.add)

    def _foreign(self, kind: str, tensors: Iterable[str], place: Place) -> Any:
        self.tensors.update(tensors)
        self.may_be_unbuildable = True
        return kind

    def _of_numpy(self, tag: str, fields: Any, place: Place) -> Any:
        try:
            return numpy_value(tag, fields)
        except ImportError:
            self.may_be_unbuildable = True
            return tag

    def _of_torch(self, tag: str, fields: Any, place: Place) -> Any:
        self.may_be_unbuildable = True
        return f"torch.{fields}" if tag == "torch_dtype" else fields  # It gives the same name.


def nodes_below(node: Any, start: str) -> Iterator[Any]:
    """The containers that hold what has names with this start, which ends with a dot.

    A start may end within keys, as "model." does in "model.weight". Those keys are cut, and make a
    new mapping. There are several containers only if different places have the same name.
    """
    tag, content = tag_and_content(node) if isinstance(node, dict) else ("list", node)
    if tag in ("list", "tuple", "deque") and isinstance(content, list):
        children = [(str(index), child) for index, child in enumerate(content)]
    elif tag in _MAPPINGS or tag in _NAMESPACES or tag == "default_dict":
        survey = Survey()
        children = [(name_of(survey.decode(key)), child) for key, child in content]
    elif tag == "object":
        children = []
    else:
        return
    if not start:
        yield node
        return
    for name, child in children:
        if start.startswith(f"{name}."):
            yield from nodes_below(child, start[len(name) + 1 :])
    if cut := [[name[len(start) :], child] for name, child in children if name.startswith(start)]:
        yield mapping_node(tag, cut, modules_below(node.get(MODULES), start))


def modules_below(modules: dict[str, Any] | None, start: str) -> dict[str, Any] | None:
    """The `_metadata` of a submodule, in which its own name is ""."""
    if modules is None:
        return None
    return {name[len(start) :]: it for name, it in modules.items() if f"{name}.".startswith(start)}
