"""Decides which tensors to read before they are asked for. It does no I/O."""

from collections.abc import Mapping
from itertools import pairwise

# Two neighbours are often chance, as with a weight and its bias.
_SHORTEST_RUN = 3
# With several transfers in flight, the engine never runs dry while the next is being started.
_BATCHES_AHEAD = 4
# A framework rounds each allocation up, so that even an empty tensor takes about this much.
_SMALLEST_COST = 512

_Order = dict[str, str]
"""Each name's successor."""


class Forecast:
    """Follows a run of requests in the order of the names or of the file.

    What is ahead never exceeds `limit`, nor what the run has taken so far. So a caller who stops
    or jumps wastes at most as much as it has used.
    """

    def __init__(self, sizes: Mapping[str, int], limit: int) -> None:
        """`sizes` is in the order of the file."""
        self._costs = {name: max(size, _SMALLEST_COST) for name, size in sizes.items()}
        self._limit = limit
        self._all_orders = [dict(pairwise(names)) for names in (sorted(sizes), sizes)]
        self.restart()

    def restart(self) -> None:
        self._orders: list[_Order] = []
        self._newest = ""
        self._ahead: set[str] = set()
        self._ahead_bytes = self._taken_bytes = self._taken_count = 0

    def note(self, name: str) -> bool:
        """Takes in a request, and gives whether it continues the run. If not, it starts one."""
        continues = True
        if name in self._ahead:
            self._ahead.remove(name)
            self._ahead_bytes -= self._costs[name]
        else:
            self._orders = [order for order in self._orders if order.get(self._newest) == name]
            if not self._orders:
                self.restart()
                self._orders, continues = self._all_orders, False
            self._newest = name
        self._taken_bytes += self._costs[name]
        self._taken_count += 1
        return continues

    def next_batch(self) -> list[str]:
        """The names to start now as one transfer, which from here on count as ahead."""
        window = min(self._taken_bytes, self._limit)
        share = window // _BATCHES_AHEAD
        if self._taken_count < _SHORTEST_RUN or self._ahead_bytes + share > window:
            return []
        batch: list[str] = []
        enough = self._ahead_bytes + share
        while self._ahead_bytes < enough:
            name = self._orders[0].get(self._newest)
            if name is None or self._ahead_bytes + self._costs[name] > window:
                break
            batch.append(name)
            self._ahead.add(name)
            self._ahead_bytes += self._costs[name]
            self._newest = name
        return batch
