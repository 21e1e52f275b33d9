"""Yields the results of reads in order, while the next ones are in flight."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

from headrace._errors import ArgumentError, Error
from headrace._io.transfer import Transfer

Item = TypeVar("Item")

Read = tuple[Sequence[int], Callable[[], tuple[Iterable[Item], Transfer]]]
"""The cost of each item of one transfer, and a function that allocates them and starts it."""

# PyTorch and JAX report a full GPU as a RuntimeError.
FAILURES = (Error, MemoryError, RuntimeError)


def read_ahead(reads: Iterable[Read[Item]], limit: int) -> Generator[Item, None, None]:
    """Yields the items of `reads` in order, each once it is complete.

    The items after the one that was asked for cost at most `limit` together, or come from one read.
    The costs may be bytes, or 1 to count items. Reads start only inside `next`, and no reference
    to a yielded item is kept.

    An error is raised in its turn: a read that cannot start is tried again, until all before it
    are yielded. Closing or dropping the generator cancels the reads in flight, and waits for them.
    """
    rest = iter(reads)
    upcoming = next(rest, None)
    started: deque[tuple[Item, Transfer, int]] = deque()
    total = 0

    def top_up() -> None:
        nonlocal upcoming, total
        while upcoming:
            costs, start = upcoming
            if len(started) > 1 and total - started[0][2] + sum(costs) > limit:
                return
            try:
                items, transfer = start()
            except FAILURES:
                if started:
                    return
                raise
            started.extend((item, transfer, cost) for item, cost in zip(items, costs, strict=True))
            total += sum(costs)
            upcoming = next(rest, None)

    def take() -> Item:
        nonlocal total
        started[0][1].wait()
        item, _, cost = started.popleft()
        total -= cost
        return item

    try:
        top_up()
        while started:
            yield take()
            top_up()
    finally:
        abandon({transfer for _, transfer, _ in started})
        started.clear()


def abandon(transfers: set[Transfer]) -> None:
    """Cancels reads that nobody wants, and waits until they leave their memory alone."""
    with contextlib.suppress(ArgumentError):  # A forked child has no reads to cancel.
        for transfer in transfers:
            transfer.cancel()
        for transfer in transfers:
            transfer._abandon()
