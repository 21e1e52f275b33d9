"""Lets an event loop wait for any number of transfers, with one descriptor and no thread."""

import asyncio
import itertools
import weakref

from headrace import _core


class _Waiters:
    """The coroutines of one loop that wait. The loop watches the descriptor while there are any."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._completions = _core.Completions()
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._tokens = itertools.count()

    async def wait_for(self, transfer: _core.Transfer | _core.PendingSave) -> None:
        if not self._futures:
            self._loop.add_reader(self._completions.fileno(), self._wake)
        token = next(self._tokens)
        self._futures[token] = future = self._loop.create_future()
        try:
            transfer.notify(self._completions, token)
            await future
        finally:
            del self._futures[token]
            if not self._futures:
                self._loop.remove_reader(self._completions.fileno())

    def _wake(self) -> None:
        for token in self._completions.take():
            future = self._futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_waiters: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Waiters] = (
    weakref.WeakValueDictionary()
)


async def completion_of(transfer: _core.Transfer | _core.PendingSave) -> None:
    """Returns when the transfer has ended, well or badly."""
    loop = asyncio.get_running_loop()
    waiters = _waiters.get(loop)
    if waiters is None:
        waiters = _waiters[loop] = _Waiters(loop)
    await waiters.wait_for(transfer)
