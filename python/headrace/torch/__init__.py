"""Headrace for PyTorch: `offload` runs a model that is larger than its device."""

from headrace.torch._offload.offload import Offload, offload

__all__ = ["Offload", "offload"]
