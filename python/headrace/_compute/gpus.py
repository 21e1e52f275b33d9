"""Describes the machine's GPUs."""

from dataclasses import dataclass

from headrace import _core
from headrace._arguments import device_name


@dataclass(frozen=True)
class GpuInfo:
    """What one GPU has."""

    device: str
    """Such as "cuda:0"."""
    name: str
    memory: int
    """The size of its memory in bytes, free or not."""
    multiprocessors: int
    bandwidth: float
    """The peak that its memory's clock and bus allow, in bytes a second. Under MIG, an instance may
    get only a part of that."""


def gpus() -> list[GpuInfo]:
    """The GPUs that this process can use. The list is empty without a working driver.

    It starts the driver, as `gpu_count` does, but takes no memory on any GPU.
    """
    return [GpuInfo(device_name(gpu), *_core.describe_gpu(gpu)) for gpu in range(_core.gpu_count())]
