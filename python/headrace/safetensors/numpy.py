"""A drop-in for `safetensors.numpy`."""

from typing import Any

from headrace._arguments import Path
from headrace.safetensors._open import safe_open
from headrace.safetensors._writer import from_bytes, to_bytes, to_file

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def load_file(filename: Path, *, backend: str = "mmap") -> dict[str, Any]:
    """The file's arrays, each with memory of its own."""
    with safe_open(filename, "numpy", backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, Any]:
    """The same, from the bytes of a file."""
    return from_bytes(data, "numpy")


def save_file(
    tensor_dict: dict[str, Any], filename: Path, metadata: dict[str, str] | None = None
) -> None:
    """Replaces the file in one step, without waiting for the disk."""
    to_file(tensor_dict, metadata, filename)


def save(tensor_dict: dict[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return to_bytes(tensor_dict, metadata)
