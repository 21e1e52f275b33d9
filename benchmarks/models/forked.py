"""A worker process, so that a library that crashes or hangs takes nothing else with it."""

import gc
import multiprocessing
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from trials import Values

Trial = Callable[[], Values]

# Freeing GPU memory stalls all DMA for about 2.5 ms a GiB. The next trial must not pay for that.
CLEARING_SECONDS = 0.1


class TrialError(Exception):
    pass


def serve(connection: Connection, other_end: Connection, device: str) -> None:
    other_end.close()
    warnings.filterwarnings("ignore", message="copy=False")
    gc.freeze()
    if device != "cpu":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()
    while True:
        trial = connection.recv()
        try:
            answer = trial()
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        # Every load pays for its allocations, as a first one does, and finds no stale bytes.
        gc.collect()
        torch.cuda.empty_cache()
        if device != "cpu":
            time.sleep(CLEARING_SECONDS)
        connection.send(answer)


class Worker:
    """Forked, to import PyTorch only once. So the parent must never start CUDA."""

    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, self._connection, device))
        self._process.start()
        theirs.close()

    @property
    def alive(self) -> bool:
        return not self._connection.closed and self._process.is_alive()

    def begin(self, trial: Trial) -> None:
        self._connection.send(trial)

    def finish(self, patience: float) -> Values:
        try:
            if not self._connection.poll(max(patience, 0)):
                self.stop()
                raise TrialError(f"no answer in {patience:.1f} s")
            answer: Values | str = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(2)
            self.stop()
            raise TrialError(f"crashed with exit code {self._process.exitcode}") from None
        if isinstance(answer, str):
            if "CUDA error" in answer:  # The context stays broken.
                self.stop()
            raise TrialError(answer)
        return answer

    def kill(self) -> None:
        self._process.kill()
        self._connection.close()

    def stop(self) -> None:
        self.kill()
        self._process.join(5)
