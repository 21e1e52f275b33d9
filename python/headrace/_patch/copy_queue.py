"""Joins copies of PyTorch's tensors into large transfers, which run while more are added."""

import bisect
import contextlib
import os
import threading
import time
from typing import NamedTuple

import torch
from torch import Tensor

from headrace._arguments import Stream
from headrace._errors import Error
from headrace._io.engine import core_engine
from headrace._io.transfer import Transfer
from headrace._patch.tally import not_sped_up, sped_up

SMALL = 4 << 20
"""Below this size, PyTorch copies as fast as a transfer does."""

# The first transfer starts early, and later ones grow, since PCIe idles briefly between two.
_FIRST_BATCH = 128 << 20


class _Copy(NamedTuple):
    """Each is a `.data`, which holds the memory whatever becomes of the caller's tensor.

    A storage would hold it too, but once Python has seen one, it is freed under the GIL.
    """

    destination: Tensor
    source: Tensor


class CopyQueue:
    """Copies between tensors of one type and layout, with no gaps. For one thread.

    A module already holds the destinations when they are filled. So every copy must arrive, even
    after an error or Ctrl-C, and PyTorch makes those that the engine does not.
    """

    def __init__(self, what: str, is_batched: bool) -> None:
        self.what = what
        self.is_batched = is_batched
        self._stream: Stream | None = None
        self._is_to_gpu = False
        self._unstarted: list[_Copy] = []
        self._started: list[tuple[Transfer | None, list[_Copy]]] = []
        self._unstarted_bytes = self._started_bytes = 0
        self._unfilled: list[tuple[int, int]] = []  # The destinations' addresses, in order.
        self._since = 0.0
        self._spent_sources: list[Tensor] = []
        _releaser.wait()

    def add(self, destination: Tensor, source: Tensor, stream: Stream | None) -> None:
        """The copy follows the earlier work on `stream`, and the copies that it overlaps."""
        if not self.is_batched:
            self.copy_now(destination, source, stream)
            return
        if stream != self._stream or self._conflicts(destination):
            self.finish()
        self._append(destination, source, stream)
        self._spent_sources.append(self._unstarted[-1].source)
        if self._unstarted_bytes >= max(_FIRST_BATCH, self._started_bytes // 2):
            self._start()

    def copy_now(self, destination: Tensor, source: Tensor, stream: Stream | None) -> None:
        self.finish()
        self._append(destination, source, stream)
        self.finish()

    def finish(self) -> None:
        """Returns when every copy has arrived."""
        if not self._unfilled:
            return
        if self._unstarted:
            self._start()
        moved = 0
        while self._started:
            moved += self._await(*self._started[0])
            del self._started[0]
        self._unfilled.clear()
        self._started_bytes = 0
        if moved:
            sped_up(self.what, moved, time.perf_counter() - self._since)

    def close(self) -> None:
        try:
            self.finish()
        finally:
            self.finish()  # Ctrl-C may have cut the first short.
            _releaser.release(self._spent_sources)

    def _conflicts(self, destination: Tensor) -> bool:
        """While all copies go one way, none can overwrite another's source."""
        if self._unfilled and destination.is_cuda != self._is_to_gpu:
            return True
        start, end = _addresses(destination)
        before_end = bisect.bisect_left(self._unfilled, (end, 0))
        return before_end > 0 and self._unfilled[before_end - 1][1] > start

    def _append(self, destination: Tensor, source: Tensor, stream: Stream | None) -> None:
        if not self._unfilled:
            self._since = time.perf_counter()
        self._stream, self._is_to_gpu = stream, destination.is_cuda
        bisect.insort(self._unfilled, _addresses(destination))
        self._unstarted.append(_Copy(destination.data, source.data))
        self._unstarted_bytes += source.nbytes

    def _start(self) -> None:
        transfer = None
        if self._started_bytes + self._unstarted_bytes >= SMALL:
            regions = [(_region(it.destination), _region(it.source)) for it in self._unstarted]
            try:
                transfer = Transfer(core_engine(None).copy(regions, self._stream, self._unstarted))
            except Error as error:
                not_sped_up(self.what, str(error))
        self._started.append((transfer, self._unstarted))
        self._started_bytes += self._unstarted_bytes
        self._unstarted, self._unstarted_bytes = [], 0

    def _await(self, transfer: Transfer | None, copies: list[_Copy]) -> int:
        """Returns the bytes that the engine moved."""
        if transfer is not None:
            try:
                return transfer.wait().bytes
            except Error as error:
                not_sped_up(self.what, str(error))
        with torch.inference_mode():  # Any tensor may be written there.
            for destination, source in copies:
                destination.copy_(source)
        return 0


def _region(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes


def _addresses(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes


class _Releaser:
    """Lets go of host tensors on a thread, since Linux takes four times as long to free a model's
    pages as the engine takes to copy them.

    It starts only after the last copy, since unmapping memory holds up every allocation.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def release(self, tensors: list[Tensor]) -> None:
        """Empties the list, in time. Small tensors, and those on a GPU, are let go at once."""
        tensors[:] = [tensor for tensor in tensors if tensor.is_cpu and tensor.nbytes >= 64 << 10]
        if not tensors:
            return
        thread = threading.Thread(target=tensors.clear, name="headrace-release")
        with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
            thread.start()
            self._thread = thread

    def wait(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()


_releaser = _Releaser()
# A child, such as a DataLoader's worker, would keep those pages for as long as it lives.
os.register_at_fork(before=_releaser.wait)
