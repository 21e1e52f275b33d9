"""Decides which layers stay in memory, from their sizes alone. Every function here is pure."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MOST_SLACK = 512 << 20
"""PCIe takes 10 ms or more to fill this, which covers a pause of the host or a long kernel."""


class Placement(NamedTuple):
    resident: set[int]
    """The indices of the layers that stay."""
    window: int
    """The bytes through which the others pass."""


def place(sizes: Sequence[int], limit: int) -> Placement:
    """The sizes are in the order of a pass, and none may be above the limit."""
    if sum(sizes) <= limit:
        return Placement(set(range(len(sizes))), 0)
    largest = _largest_streamed(sizes, limit)
    resident = {index for index, size in enumerate(sizes) if size > largest or size == 0}
    room = limit - sum(sizes[index] for index in resident)
    # A norm's weights cost a transfer or a copy each, and hardly any room.
    tiny = {index for index, size in enumerate(sizes) if size <= largest // 64}
    if (rest := room - sum(sizes[index] for index in tiny)) >= 3 * largest:
        resident, room = resident | tiny, rest
    # One layer is in use while the next arrives, and the slack keeps further ones on their way.
    window = min(room, 2 * largest + min(_MOST_SLACK, max(2 * largest, room // 3)))
    others = {index: size for index, size in enumerate(sizes) if index not in resident}
    return Placement(resident | spread(others, room - window), window)


def spread(sizes: Mapping[int, int], budget: int) -> set[int]:
    """As many keys as fit in the budget, with about the same share of every stretch of them."""
    total = sum(sizes.values())
    chosen: set[int] = set()
    passed = taken = 0
    for key, size in sizes.items():
        passed += size
        if taken + size <= budget and (taken + size // 2) * total <= passed * budget:
            chosen.add(key)
            taken += size
    for key, size in sizes.items():
        if key not in chosen and taken + size <= budget:
            chosen.add(key)
            taken += size
    return chosen


def limit_for_full_speed(sizes: Sequence[int]) -> int:
    """The smallest limit with which all layers stay, or copying and computing always overlap."""
    return min(sum(sizes), *_limits_for_full_speed(sizes).values())


def _largest_streamed(sizes: Sequence[int], limit: int) -> int:
    fitting = (size for size, least in _limits_for_full_speed(sizes).items() if least <= limit)
    return next(fitting, max(sizes))


def _limits_for_full_speed(sizes: Sequence[int]) -> dict[int, int]:
    """For each size that the largest streamed layer may have, in ascending order.

    A few outsized layers, such as embeddings, stay if they can. The window is then smaller.
    """
    ascending, total = sorted(sizes), sum(sizes)
    below = dict(zip(ascending, itertools.accumulate(ascending), strict=True))
    typical = next(size for size in below if 2 * below[size] >= total)
    usual = max(size for size in below if size <= 2 * typical)
    return {size: total - below[size] + 3 * size for size in below if size >= usual}
