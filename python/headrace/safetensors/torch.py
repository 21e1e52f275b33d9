"""A drop-in for `safetensors.torch`."""

from typing import Any

import torch

from headrace._arguments import Path
from headrace._errors import ArgumentError
from headrace.safetensors._in_memory import from_bytes, to_bytes
from headrace.safetensors._open import safe_open
from headrace.safetensors._sharing import aliases, overlapping
from headrace.safetensors._writer import Writer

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
    _writer(tensors, metadata).save(filename)


def save(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return to_bytes(_writer(tensors, metadata))


def save_model(
    model: torch.nn.Module,
    filename: Path,
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Stores tied tensors once. The metadata maps each name left out to the one that was kept."""
    state = model.state_dict()
    left_out = aliases(state)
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

    Gives the names that the file lacks, and those that it has to spare. With `strict`, either is a
    RuntimeError, after the rest has been loaded.
    """
    stored = load_file(filename, device, backend=backend)
    tied = aliases(model.state_dict(), preferred=stored)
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


def _writer(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None) -> Writer:
    """Refuses what the original refuses, so that code which runs here runs there."""
    if not isinstance(tensors, dict):
        raise ArgumentError(f"what is saved must be a dict, not {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"{name!r} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise ArgumentError(f"the tensor {name!r} is sparse. Use .to_dense().")
    if groups := overlapping(tensors):
        raise RuntimeError(
            f"these tensors share memory, and would load as separate ones: {groups}. "
            "Use save_model, or .clone() them."
        )
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ArgumentError(f"the tensor {name!r} is not contiguous. Use .contiguous().")
    return Writer(tensors, metadata)
