"""Lists a model as the items that PyTorch's planner knows: tensors, and values of other kinds."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace._models.checkpoint import PARTS_KEY
from headrace._models.model import Model
from headrace._models.structure import Survey, is_mapping, name_of, tag_and_content

Keys = tuple[str | int, ...]


class Item(NamedTuple):
    keys: Keys
    node: Any

    @property
    def tensor(self) -> str | None:
        """Its name in the model, if it is a tensor."""
        return self.node.get("tensor") if isinstance(self.node, dict) else None


def items_of(model: Model) -> dict[str, Item]:
    """By the planner's names for them."""
    structure, core = model._checkpoint.structure, model._open()
    if not _is_dict(structure):
        return {name: Item((name,), {"tensor": name}) for name in [*core.names(), *model.ties]}
    record = core.metadata().get(PARTS_KEY)
    values = None if record is None else set(map(tuple, json.loads(record)["values"]))
    return {name_of(item.keys): item for item in _items_in(structure, (), values)}


def _items_in(node: Any, keys: Keys, values: set[Keys] | None) -> Iterator[Item]:
    """A distributed checkpoint lists its `values`. Any other is divided as the planner would."""
    is_value = not _holds_items(node) if values is None else keys in values
    if not is_value and _is_dict(node):
        _, pairs = tag_and_content(node)
        for key, child in pairs:
            yield from _items_in(child, (*keys, str(Survey().decode(key))), values)
    elif not is_value and isinstance(node, list):
        for index, child in enumerate(node):
            yield from _items_in(child, (*keys, index), values)
    elif is_value or node is not None:  # Otherwise it only fills a gap in a list.
        yield Item(keys, node)


def _is_dict(node: Any) -> bool:
    return is_mapping(node) or (isinstance(node, dict) and "default_dict" in node)


def _holds_items(node: Any) -> bool:
    if isinstance(node, list):
        return any(_holds_items(it) or (isinstance(it, dict) and "tensor" in it) for it in node)
    return _is_dict(node)
