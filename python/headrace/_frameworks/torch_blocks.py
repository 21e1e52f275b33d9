"""Has PyTorch's allocator ask the driver once for several tensors of a large load.

It asks for each large tensor singly, which takes 6% of a cached model's load. But it caches a block
that is freed, and cuts the next tensors from that. Each can still be freed and reused by itself.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from headrace._wanted import Form

BLOCK = 512 << 20
"""A block goes back to the driver only with the last of its tensors, so it is kept small."""

_LARGE_LOAD = 2 * BLOCK  # Above the batches of a read-ahead, which reuse what is cached anyway.
_SMALL_TENSOR = 1 << 20  # Up to this size, they come from a pool of their own.
_GRAIN = 512


def blocks(forms: Iterable[Form]) -> Iterator[tuple[list[Form], int]]:
    """Runs of the forms, each with the bytes that its tensors take of a block."""
    run: list[Form] = []
    size = 0
    for form in forms:
        need = -(-form.nbytes // _GRAIN) * _GRAIN if form.nbytes > _SMALL_TENSOR else 0
        if size and need and size + need > BLOCK:
            yield run, size
            run, size = [], 0
        run.append(form)
        size += need
    if run:
        yield run, size


def in_blocks(torch: Any, forms: Collection[Form], gpu: int) -> Iterator[Form]:
    """Yields the forms. Each one's tensor must be made before the next is asked for."""
    if sum(form.nbytes for form in forms) <= _LARGE_LOAD or not _cuts_blocks(torch, gpu):
        yield from forms
        return
    for run, size in blocks(forms):
        # Singly, the tensors may still fit into the gaps between others.
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            torch.empty(size, dtype=torch.uint8, device=f"cuda:{gpu}")
        yield from run


def _cuts_blocks(torch: Any, gpu: int) -> bool:
    """Not with another allocator, nor with `max_split_size_mb`."""
    torch.cuda.init()
    if torch.cuda.get_allocator_backend() != "native":
        return False
    return bool(torch.cuda.memory_stats(gpu)["max_split_size"] < 0)
