"""A worker process, so that a library that crashes or hangs takes nothing else with it."""

import gc
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

Values = dict[str, float]
Trial = Callable[[], Values]

# Freeing GPU memory stalls all DMA for about 2.5 ms a GiB. The next trial must not pay for that.
STALL_SECONDS = 0.1


class TrialError(Exception):
    pass


def on_cpus(count: int | None, trial: Trial) -> Values:
    """The worker keeps to those CPUs afterwards, so each count needs a worker of its own."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    return trial()


def _serve(connection: Connection, parents_end: Connection, torch_gpu: str | None) -> None:
    parents_end.close()
    warnings.filterwarnings("ignore", message="copy=False")
    if torch_gpu:
        import torch

        torch.cuda.set_device(torch_gpu)
        torch.cuda.synchronize()
    gc.freeze()
    while True:
        trial = connection.recv()
        try:
            answer = trial()
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        gc.collect()
        if torch_gpu:  # Every load pays for its allocations, and finds no stale bytes.
            torch.cuda.empty_cache()
            time.sleep(STALL_SECONDS)
        connection.send(answer)


class Worker:
    """Forked, so that PyTorch is imported only once. So the parent must never start CUDA.

    With `torch_gpu`, the worker starts PyTorch on that GPU before its first trial.
    """

    def __init__(self, torch_gpu: str | None = None) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._connection, torch_gpu))
        self._process.start()
        theirs.close()
        assert self._process.pid
        self._group = self._process.pid
        os.setpgid(self._group, self._group)  # The programs that a trial starts end with it.

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def run(self, trial: Trial, timeout: float) -> Values:
        try:
            self._connection.send(trial)
            if not self._connection.poll(timeout):
                self.stop()
                raise TrialError(f"no answer in {timeout:.1f} s")
            answer: Values | str = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(2)
            self.stop()
            raise TrialError(f"crashed with exit code {self._process.exitcode}") from None
        if isinstance(answer, str):
            if "CUDA error" in answer:  # The CUDA context stays broken.
                self.stop()
            raise TrialError(answer)
        return answer

    def stop(self) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)
            self._connection.close()
            self._process.join(5)
