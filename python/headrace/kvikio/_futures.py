"""Transfers in flight, under kvikIO's names."""

import headrace as hr
from headrace import _core
from headrace._arguments import Stream
from headrace.kvikio._errors import as_runtime_errors


class IOFuture:
    """What `pread` and `pwrite` give. It keeps the buffer alive, and dropping it waits."""

    def __init__(self, transfer: hr.Transfer) -> None:
        self._transfer = transfer

    def get(self) -> int:
        """Waits, and gives the bytes moved or raises the error."""
        with as_runtime_errors():
            return self._transfer.wait().bytes

    def done(self) -> bool:
        """Whether it has ended, well or badly."""
        return self._transfer.done()


class IOFutureStream:
    """What the stream calls give. It keeps the buffer alive, and dropping it waits."""

    def __init__(self, transfer: hr.Transfer, stream: Stream) -> None:
        self._future = IOFuture(transfer)
        self._stream = stream

    def check_bytes_done(self) -> int:
        """Waits for the transfer and all of its stream, and gives the bytes moved."""
        count = self._future.get()
        _core.synchronize(self._stream)
        return count
