"""The memory through which streamed layers pass."""

import torch

from headrace._memory.frameworks.torch import HOLDS_A_HUGE_PAGE, on_huge_pages
from headrace.torch._offload.layer import Layer


def allocate(size: int, device: torch.device) -> torch.Tensor:
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    return on_huge_pages(memory) if memory.is_cpu and size >= HOLDS_A_HUGE_PAGE else memory


def tensor_in(memory: torch.Tensor, offset: int, layout: torch.Tensor) -> torch.Tensor:
    """A tensor like the meta tensor `layout`, whose weight starts `offset` bytes into `memory`."""
    first = offset // layout.itemsize + layout.storage_offset()
    tensor = torch.empty(0, dtype=layout.dtype, device=memory.device)
    return tensor.set_(memory.untyped_storage(), first, layout.shape, layout.stride())


def lasting_tensor_in(memory: torch.Tensor, offset: int, layout: torch.Tensor) -> torch.Tensor:
    """The same with a storage of its own, which `as_strided` and `torch.save` go by."""
    storage = memory.untyped_storage()[offset : offset + layout.nbytes]
    tensor = torch.empty(0, dtype=layout.dtype, device=memory.device)
    return tensor.set_(storage, 0, layout.shape, layout.stride())


class Window:
    """It is used as a ring, but layers may leave in any order."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.memory = allocate(size, device)
        self.offsets: dict[Layer, int] = {}
        """Of the layers that have a place, oldest first."""

    def add(self, layer: Layer) -> bool:
        """Gives it the first gap that it fits in, from the newest layer on. False if none."""
        taken = sorted((offset, offset + each.size) for each, offset in self.offsets.items())
        starts = [0, *(end for _, end in taken)]
        ends = [*(start for start, _ in taken), self.size]
        gaps = [start for start, end in zip(starts, ends, strict=True) if end - start >= layer.size]
        if gaps:
            newest = next(reversed(self.offsets.values()), 0)
            self.offsets[layer] = next((start for start in gaps if start > newest), gaps[0])
        return bool(gaps)

    def remove(self, layer: Layer) -> None:
        del self.offsets[layer]

    def close(self) -> None:
        """A traceback may keep the window itself alive."""
        del self.memory

    def address_of(self, layer: Layer) -> int:
        return int(self.memory.data_ptr()) + self.offsets[layer]
