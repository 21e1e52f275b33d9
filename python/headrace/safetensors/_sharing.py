"""Finds PyTorch tensors that share memory, which the format cannot express."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

from headrace._memory.frameworks.torch import bytes_reached


def overlapping(tensors: Mapping[str, Any]) -> list[list[str]]:
    """Groups of two or more sorted names. Separate parts of one storage do not count."""
    spans = defaultdict(list)
    for name, tensor in tensors.items():
        if address := _storage_address(tensor):
            span = (tensor.data_ptr(), address + bytes_reached(tensor), name)
            spans[tensor.device, address].append(span)

    groups: list[list[str]] = []
    for in_storage in spans.values():
        reached = 0
        for begin, end, name in sorted(in_storage):
            if begin >= reached:
                groups.append([])
            groups[-1].append(name)
            reached = max(reached, end)
    return [sorted(group) for group in groups if len(group) > 1]


def aliases(tensors: Mapping[str, Any], preferred: Container[str] = ()) -> dict[str, str]:
    """For each name that need not be stored, the one whose tensor holds its values."""
    found: dict[str, str] = {}
    for group in overlapping(tensors):
        whole = [name for name in group if _fills_storage(tensors[name])]
        if not whole:
            raise RuntimeError(
                f"the tensors {group} overlap, and none of them holds all of their storage. "
                "Give each its own memory with .clone()."
            )
        kept = next((name for name in whole if name in preferred), whole[0])
        found |= {name: kept for name in group if name != kept}
    return found


def _storage_address(tensor: Any) -> int:
    """Zero if it has no memory to share."""
    try:
        return int(tensor.untyped_storage().data_ptr()) if tensor.numel() else 0
    except (AttributeError, RuntimeError):  # A module's extra state, or a sparse tensor.
        return 0


def _fills_storage(tensor: Any) -> bool:
    return bool(tensor.storage_offset() == 0 and tensor.nbytes == tensor.untyped_storage().nbytes())
