"""Predicts which layers a module uses next."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Order(Generic[Item]):
    """It expects what followed last time, and at first the given order, round and round.

    It goes by the last two items, so that one which is used at several places of a pass, such as a
    shared block, has a successor for each.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        self._after = dict(zip(items, [*items[1:], *items[:1]], strict=True))
        self._after_pair: dict[tuple[Item, Item], Item] = {}
        self._last_two = items[-1], items[-1]

    def note(self, item: Item) -> None:
        last = self._last_two[1]
        if item != last:
            self._after[last] = self._after_pair[self._last_two] = item
            self._last_two = last, item

    def upcoming(self) -> Iterator[Item]:
        """It never ends."""
        pair = self._last_two
        while True:
            pair = pair[1], self._after_pair.get(pair, self._after[pair[1]])
            yield pair[1]
