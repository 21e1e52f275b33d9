"""Serves single tensors, with the next ones already on their way."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from headrace._arrays.read_ahead import FAILURES
from headrace._errors import Error
from headrace._io.transfer import Transfer
from headrace._models.loader import BATCHES_AHEAD

Start = Callable[[list[str]], tuple[list[Any], Transfer]]

# Two neighbours are often chance, as with a weight and its bias.
_SHORTEST_RUN = 3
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
        share = window // BATCHES_AHEAD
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


class ReadAhead:
    """Each tensor is handed out once. A guess that fails is never the caller's error.

    `context` gives whatever a new tensor depends on, such as the current stream. One that
    was made in another is not handed out. Threads may share this.
    """

    def __init__(
        self, sizes: Mapping[str, int], start: Start, context: Callable[[], object], limit: int
    ) -> None:
        self._start, self._context = start, context
        self._forecast = Forecast(sizes, limit)
        self._is_stopped = False
        self._made_in: object = None
        self._adopt()

    def take(self, name: str) -> Any:
        try:
            return self._take_and_guess(name)
        except FAILURES:
            pass  # The fault may be a neighbour's, or the memory held by guesses.
        with self._own_lock():
            self._drop()
        return _arrived(*self._start_one(name))

    def stop(self) -> None:
        """Frees what was read ahead, and guesses no more."""
        with self._own_lock():
            self._is_stopped = True
            self._drop()

    def _take_and_guess(self, name: str) -> Any:
        with self._own_lock():
            context = self._context()
            if context != self._made_in:
                self._made_in = context
                self._drop()
            if not self._forecast.note(name):
                self._cancel()
            is_started = name in self._started
            tensor, transfer = self._started.pop(name) if is_started else self._start_one(name)
            with contextlib.suppress(*FAILURES):
                self._guess()
        return _arrived(tensor, transfer)

    def _start_one(self, name: str) -> tuple[Any, Transfer]:
        (tensor,), transfer = self._start([name])
        return tensor, transfer

    def _guess(self) -> None:
        while not self._is_stopped and (batch := self._forecast.next_batch()):
            tensors, transfer = self._start(batch)
            for name, tensor in zip(batch, tensors, strict=True):
                self._started[name] = tensor, transfer

    def _drop(self) -> None:
        self._forecast.restart()
        self._cancel()

    def _cancel(self) -> None:
        transfers = {transfer for _, transfer in self._started.values()}
        self._started.clear()
        for transfer in transfers:
            transfer.cancel()
        for transfer in transfers:
            with contextlib.suppress(Error):
                transfer.wait()  # One that had ended is recorded, though nobody wanted it.

    def _own_lock(self) -> threading.Lock:
        if self._process != os.getpid():
            self._adopt()
        return self._lock

    def _adopt(self) -> None:
        """Starts afresh in this process: after a fork, the transfers are still the parent's."""
        self._lock = threading.Lock()
        self._started: dict[str, tuple[Any, Transfer]] = {}
        self._forecast.restart()
        self._process = os.getpid()


def _arrived(tensor: Any, transfer: Transfer) -> Any:
    transfer.wait()
    return tensor
