"""Converts between PyTorch's types and shapes and the stored ones, which differ for float4."""

from collections.abc import Sequence

import torch

from headrace._arguments import Shape
from headrace._core import TensorSpec
from headrace._memory.dtypes import FLOAT4


def torch_dtype(spec: TensorSpec) -> torch.dtype | None:
    """None if PyTorch has no such type."""
    return getattr(torch, f"{FLOAT4}_x2" if spec.dtype == FLOAT4 else spec.dtype, None)


def torch_shape(spec: TensorSpec) -> torch.Size:
    shape = spec.shape
    return torch.Size((*shape[:-1], shape[-1] // 2) if spec.dtype == FLOAT4 else shape)


def in_elements(sizes: Sequence[int], dtype: torch.dtype) -> Shape:
    """For a shape or an offset. PyTorch counts float4 in pairs."""
    if dtype == torch.float4_e2m1fn_x2 and sizes:
        return (*sizes[:-1], 2 * sizes[-1])
    return tuple(sizes)
