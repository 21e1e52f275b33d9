"""The tensor that stands for a weight once its offload is closed."""

from __future__ import annotations

from typing import Any

import torch

from headrace._errors import ArgumentError

aten = torch.ops.aten

NO_VALUES = "the weight has no values any more, since its offload is closed"


class ClosedTensor(torch.Tensor):  # type: ignore[misc]
    """A meta tensor that refuses to compute. With a plain one, `linear` gives arbitrary values."""

    meta: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, meta: torch.Tensor) -> ClosedTensor:
        self: ClosedTensor = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), dtype=meta.dtype, device="meta"
        )
        self.meta = meta
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """It allows what `state_dict`, `to_empty` and a change of type need."""
        kwargs = kwargs or {}
        if op is aten._has_compatible_shallow_copy_type.default:
            return False
        if op not in (aten.detach.default, aten.empty_like.default, aten._to_copy.default):
            raise ArgumentError(NO_VALUES)
        (base,) = args
        with torch.inference_mode(base.is_inference()):
            result = op(base.meta, **kwargs)
            return cls(result) if result.is_meta else result

    def __repr__(self) -> str:
        return f"ClosedTensor(size={tuple(self.shape)}, dtype={self.dtype})"
