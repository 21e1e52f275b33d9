"""Reads lazy tensors to their devices in large transfers, ahead of the library that takes them."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from headrace import _core
from headrace._arrays.read_ahead import FAILURES, abandon
from headrace._errors import ChecksumError
from headrace._io.transfer import Transfer
from headrace._models.loader import LoadOptions
from headrace._models.model import PendingLoad
from headrace._models.plan import plan_reads
from headrace._patch.lazy_tensor import LazyTensor
from headrace._patch.tally import not_sped_up, sped_up

if TYPE_CHECKING:
    from typing_extensions import Self

BATCH = 256 << 20
"""Transfers under 64 MiB reach only half the speed of PCIe."""

AHEAD = 4 << 30
"""Enough to keep PCIe busy while a library plans. It is memory that the model will need anyway."""

MAPPED_PLACES = {"cpu", "disk"}
"""Here a mapped tensor costs no time or memory, and PyTorch casts it as fast as the engine."""


def keeps_mappings(device_map: Any) -> bool:
    """Whether a load with this `device_map` has nothing to gain, if the library maps its files."""
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    return all(("cpu" if it is None else str(it)) in MAPPED_PLACES for it in places)


@dataclass(eq=False)
class Request:
    """A place in a queue."""

    lazy: LazyTensor
    device: torch.device
    end: int
    """The bytes of all requests up to this one."""
    tensor: torch.Tensor | None = None
    """It is set once a transfer has started, and cleared if that fails."""
    transfer: Transfer | None = None
    """It is cleared once it has ended, since it keeps the tensors of its whole batch alive."""


class ReadQueue:
    """It belongs to one thread. When its block ends, no read is in flight.

    Reads start in the order of `add`, and at most `AHEAD` bytes and one batch beyond the last
    request that was taken. A read that fails is left to PyTorch, and so gives the library's own
    result or error. Only a wrong checksum is raised as it is.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._waiting: deque[Request] = deque()
        self._in_flight: dict[Transfer, list[Request]] = {}
        self._added = self._started = self._taken = self._arrived = 0
        self._start_time = time.perf_counter()

    def serves(self, lazy: LazyTensor, device: torch.device) -> bool:
        """Whether the engine gives the same tensor as PyTorch would, and sooner."""
        if lazy.original is not None and device.type in MAPPED_PLACES:
            return False
        if device.type not in ("cpu", "cuda"):
            not_sped_up(self._what, "the device is neither the host nor a CUDA GPU")
            return False
        if not lazy.is_cast_alike:
            not_sped_up(self._what, "only PyTorch does some of the casts")
            return False
        return True

    def add(self, lazy: LazyTensor, device: torch.device) -> Request:
        self._added += lazy.nbytes
        self._waiting.append(request := Request(lazy, device, self._added))
        self._top_up(smallest=BATCH)
        return request

    def take(self, request: Request) -> torch.Tensor:
        """Waits for the tensor, and keeps no reference to it."""
        self._taken = max(self._taken, request.end)
        self._top_up(smallest=0)
        if request.transfer:
            self._finish(request.transfer)
        tensor, request.tensor = request.tensor, None
        return request.lazy.real().to(request.device) if tensor is None else tensor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._waiting.clear()
        abandon(set(self._in_flight))
        while self._in_flight:
            _forget(self._in_flight.popitem()[1])
        if self._arrived:
            sped_up(self._what, self._arrived, time.perf_counter() - self._start_time)

    def _top_up(self, smallest: int) -> None:
        while (
            self._waiting
            and self._added - self._started >= smallest
            and self._started <= self._taken + AHEAD
        ):
            batch_end = self._started + BATCH
            groups: dict[tuple[_core.Model, Any], list[Request]] = defaultdict(list)
            while self._waiting and self._started < batch_end:
                request = self._waiting.popleft()
                groups[request.lazy.model, request.device].append(request)
                self._started = request.end
            for (model, _), requests in groups.items():
                self._start(model, requests)

    def _start(self, model: _core.Model, requests: list[Request]) -> None:
        reads = []
        try:
            for request in requests:
                request.tensor, parts = request.lazy.allocate(request.device)
                reads += parts
            plan = plan_reads(model, reads, LoadOptions(casting="unsafe"))
            transfer = PendingLoad(model, plan).transfer
        except FAILURES as error:
            self._give_up(requests, error)
            return
        self._in_flight[transfer] = requests
        for request in requests:
            request.transfer = transfer

    def _finish(self, transfer: Transfer) -> None:
        try:
            self._arrived += transfer.wait().bytes
        except ChecksumError:
            raise
        except FAILURES as error:
            self._give_up(self._in_flight[transfer], error)
        for request in self._in_flight.pop(transfer):
            request.transfer = None

    def _give_up(self, requests: list[Request], error: Exception) -> None:
        _forget(requests)
        not_sped_up(self._what, f"a read raised {type(error).__name__}")


def _forget(requests: list[Request]) -> None:
    for request in requests:
        request.tensor = request.transfer = None
