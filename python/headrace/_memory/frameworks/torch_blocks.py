"""Has PyTorch's allocator ask the driver once for several tensors of one type and shape.

It asks for each large tensor singly, which takes 6% of a cached model's load. But it caches a block
that is freed, and cuts the next tensors from that. Each can still be freed and reused by itself.

A block goes back to the driver only with the last of its tensors. So it is kept small, and holds
tensors that are alike: programs drop a kind of weight or a range of layers, which empties blocks.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

_BLOCK = 512 << 20
_SMALL_TENSOR = 1 << 20  # Up to this size, they come from a pool of their own.
_GRAIN = 512
_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING")


def in_blocks(
    torch: Any, make: Callable[[], Any], nbytes: int, count: int, gpu: int
) -> Callable[[], Any]:
    """Replaces `make`, which is to be called `count` times for tensors of `nbytes`."""
    # Another allocator, or a tuned one, may round otherwise or refuse to cut a block.
    is_stock = torch.cuda.get_allocator_backend() == "native" and not any(map(os.getenv, _SETTINGS))
    if not is_stock or nbytes <= _SMALL_TENSOR:
        return make
    return _cut(torch, make, -(-nbytes // _GRAIN) * _GRAIN, count, gpu).__next__


def _cut(torch: Any, make: Callable[[], Any], size: int, count: int, gpu: int) -> Iterator[Any]:
    while (together := min(count, _BLOCK // size)) > 1:
        try:
            torch.empty(together * size, dtype=torch.uint8, device=f"cuda:{gpu}")
        except torch.cuda.OutOfMemoryError:
            break  # Singly, they may still fit into the gaps between others.
        count -= together
        # They are made at once, before another shape takes the room.
        yield from [make() for _ in range(together)]
    for _ in range(count):
        yield make()
