"""The read-ahead that chunk streams and `iter_tensors` share."""

import weakref

import pytest

import headrace as hr
from headrace._arrays.read_ahead import read_ahead


class MockTransfer:
    def __init__(self, error=None):
        self.error, self.events = error, []

    def wait(self):
        self.events.append("wait")
        if self.error:
            raise self.error

    def cancel(self):
        self.events.append("cancel")

    def _abandon(self):
        self.events.append("abandon")


def reads_of(costs, transfers):
    """Read `i` gives the items (i, 0), (i, 1) and so on, and adds its transfer to the list."""

    def start(i):
        transfers.append(MockTransfer())
        return [(i, j) for j in range(len(costs[i]))], transfers[-1]

    return [(each, lambda i=i: start(i)) for i, each in enumerate(costs)]


def test_items_come_in_order_and_what_is_ahead_stays_within_the_limit():
    transfers = []
    items = read_ahead(reads_of([[4, 4], [3], [3], [50], [1]], transfers), 10)
    assert [(item, len(transfers)) for item in items] == [
        ((0, 0), 3),
        ((0, 1), 3),
        ((1, 0), 3),
        ((2, 0), 4),  # One read is always ahead, whatever it costs.
        ((3, 0), 5),
        ((4, 0), 5),
    ]


@pytest.mark.parametrize("fails_to_start", [False, True])
def test_an_error_comes_in_its_turn(fails_to_start):
    def start_bad():
        if fails_to_start:
            raise hr.ArgumentError("the third")
        return [None], MockTransfer(hr.ArgumentError("the third"))

    items = read_ahead([*reads_of([[1], [1]], []), ([1], start_bad)], 10)
    assert [next(items), next(items)] == [(0, 0), (1, 0)]
    with pytest.raises(hr.ArgumentError, match="the third"):
        next(items)


def test_it_reads_less_far_ahead_when_memory_is_short():
    alive = weakref.WeakSet()

    def start():
        if len(alive) == 2:
            raise MemoryError
        alive.add(item := MockTransfer())
        return [item], MockTransfer()

    assert sum(map(bool, read_ahead([([1], start)] * 6, 4))) == 6


def test_dropping_it_cancels_and_waits_for_what_is_in_flight():
    transfers = []
    items = read_ahead(reads_of([[1]] * 9, transfers), 2)
    next(items)
    del items
    assert [each.events for each in transfers] == [["wait"], *[["cancel", "abandon"]] * 2]
