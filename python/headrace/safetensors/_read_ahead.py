"""Serves single tensors, with the next ones already on their way."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

from headrace._errors import Error
from headrace._io.transfer import Transfer
from headrace._models.wanted import Wanted
from headrace.safetensors._forecast import Forecast

Start = Callable[[Wanted], tuple[list[Any], Transfer]]

# PyTorch and JAX report a full GPU as a RuntimeError.
_FAILURES = (Error, MemoryError, RuntimeError)


class ReadAhead:
    """Each tensor is handed out once. A guess that fails is never the caller's error.

    `circumstances` gives whatever a new tensor depends on, such as the current stream. One that
    was made in others is not handed out. Threads may share this.
    """

    def __init__(
        self, forms: Wanted, start: Start, circumstances: Callable[[], object], limit: int
    ) -> None:
        self._forms, self._start, self._circumstances = forms, start, circumstances
        self._forecast = Forecast({name: form.nbytes for name, form in forms.items()}, limit)
        self._is_stopped = False
        self._made_in: object = None
        self._adopt()

    def take(self, name: str) -> Any:
        try:
            return self._take_and_guess(name)
        except _FAILURES:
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
            circumstances = self._circumstances()
            if circumstances != self._made_in:
                self._made_in = circumstances
                self._drop()
            if not self._forecast.note(name):
                self._cancel()
            is_started = name in self._started
            tensor, transfer = self._started.pop(name) if is_started else self._start_one(name)
            with contextlib.suppress(*_FAILURES):
                self._guess()
        return _arrived(tensor, transfer)

    def _start_one(self, name: str) -> tuple[Any, Transfer]:
        (tensor,), transfer = self._start({name: self._forms[name]})
        return tensor, transfer

    def _guess(self) -> None:
        while not self._is_stopped and (batch := self._forecast.next_batch()):
            tensors, transfer = self._start({name: self._forms[name] for name in batch})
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
