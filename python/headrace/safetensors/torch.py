"""A drop-in for `safetensors.torch`."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import torch

from headrace._arguments import Path
from headrace._errors import ArgumentError
from headrace._memory.frameworks.torch import bytes_reached
from headrace.safetensors._open import safe_open
from headrace.safetensors._writer import from_bytes, to_bytes, to_file

__all__ = [
    "load",
    "load_file",
    "load_model",
    "safe_open",
    "save",
    "save_file",
    "save_model",
    "storage_ptr",
    "storage_size",
]


def load_file(
    filename: Path, device: Any = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """The file's tensors. The arguments are those of `safe_open`."""
    with safe_open(filename, "pt", device, backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, torch.Tensor]:
    """The same on the CPU, from the bytes of a file."""
    return from_bytes(data, "pt")


def save_file(
    tensors: dict[str, torch.Tensor], filename: Path, metadata: dict[str, str] | None = None
) -> None:
    """Replaces the file in one step, without waiting for the disk. Devices may be mixed.

    Raises:
        ValueError: A value is not a dense, contiguous tensor.
        RuntimeError: Tensors share memory. `save_model` allows for that.
        SafetensorError: The format cannot hold them, or the file cannot be written.
    """
    to_file(_checked(tensors), metadata, filename)


def save(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return to_bytes(_checked(tensors), metadata)


def save_model(
    model: torch.nn.Module,
    filename: Path,
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Stores tied tensors once. The metadata maps each name left out to the one that was kept."""
    state = model.state_dict()
    left_out = _aliases(state)
    tensors = {name: tensor for name, tensor in state.items() if name not in left_out}
    if force_contiguous:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, filename, {**left_out, **(metadata or {})} if left_out else metadata)


def load_model(
    model: torch.nn.Module,
    filename: Path,
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Fills the model, by way of `device`. The file needs one name for each group of tied tensors.

    Returns the missing and the unexpected names. With `strict`, either kind raises a
    RuntimeError, after the rest has been loaded.
    """
    stored = load_file(filename, device, backend=backend)
    tied = _aliases(model.state_dict(), preferred=stored)
    absent, unknown = map(list, model.load_state_dict(stored, strict=False))
    missing = set(absent).difference(tied)
    unexpected = unknown + [name for name in tied if name not in absent]
    if strict and (missing or unexpected):
        raise RuntimeError(
            f"the file does not match this {type(model).__name__}. "
            f"Missing keys: {sorted(missing)}. Unexpected keys: {sorted(unexpected)}."
        )
    return missing, unexpected


def storage_ptr(tensor: torch.Tensor) -> int:
    """The address of the storage that the tensor lies in."""
    return int(tensor.untyped_storage().data_ptr())


def storage_size(tensor: torch.Tensor) -> int:
    """The bytes of that storage."""
    return int(tensor.untyped_storage().nbytes())


def _checked(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Refuses what the original refuses, so that code which runs here runs there."""
    if not isinstance(tensors, dict):
        raise ArgumentError(f"what is saved must be a dict, not {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"{name!r} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise ArgumentError(f"the tensor {name!r} is sparse. Use .to_dense().")
    if groups := _overlapping(tensors):
        raise RuntimeError(
            f"these tensors share memory, and would load as separate ones: {groups}. "
            "Use save_model, or .clone() them."
        )
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ArgumentError(f"the tensor {name!r} is not contiguous. Use .contiguous().")
    return tensors


def _overlapping(tensors: Mapping[str, Any]) -> list[list[str]]:
    """The groups of names whose tensors overlap. Separate parts of one storage do not count."""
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


def _aliases(tensors: Mapping[str, Any], preferred: Container[str] = ()) -> dict[str, str]:
    """For each name that need not be stored, the one whose tensor holds its values."""
    found: dict[str, str] = {}
    for group in _overlapping(tensors):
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
        return storage_ptr(tensor) if tensor.numel() else 0
    except (AttributeError, RuntimeError):  # A module's extra state, or a sparse tensor.
        return 0


def _fills_storage(tensor: torch.Tensor) -> bool:
    return bool(tensor.storage_offset() == 0 and tensor.nbytes == storage_size(tensor))
