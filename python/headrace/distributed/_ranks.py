"""The ranks of a `torch.distributed` group, and the axes along which they split tensors."""

import ctypes
import json
import operator
import os
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

from headrace import _errors
from headrace._arguments import HOST, text, wrong_type
from headrace._errors import ArgumentError, CancelledError, Error, OutOfRangeError, UnsupportedError
from headrace._memory.dtypes import import_optional

_Result = TypeVar("_Result")


class Ranks:
    """The bindings wrap it as the `Ranks` of C++."""

    def __init__(self, group: Any) -> None:
        self._torch = import_optional("torch", "headrace.distributed")
        self._dist = dist = self._torch.distributed
        if not (dist.is_available() and dist.is_initialized()):
            raise ArgumentError("there are no ranks: call torch.distributed.init_process_group()")
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ArgumentError("this rank is not in the group, and so must not make the call")
        if not isinstance(group, dist.ProcessGroup | None):
            raise wrong_type("group", "a process group", group)
        self._group = dist.group.WORLD if group is None else group
        self.rank: int = self._group.rank()
        self.size: int = self._group.size()
        config = dist.get_backend_config(self._group)
        self._backends = dict(pair.split(":") for pair in config.split(","))
        if not self._backends.keys() & {"cpu", "cuda"}:
            raise UnsupportedError(f"a group of {config} takes neither host nor CUDA memory")
        self._message_device = HOST if "cpu" in self._backends else self._gpu()
        self.device = self._message_device
        """Whose memory `share` takes."""

    def prefer_gpu(self) -> None:
        """All ranks call this, or none. Only NCCL gains: gloo copies GPU memory to the host."""
        if self._backends.get("cuda") == "nccl":
            self.device = self._gpu()

    def agree(
        self,
        operation: str,
        work: Callable[[], _Result],
        summary: Callable[[_Result], Any] = lambda _: None,
    ) -> tuple[_Result, list[Any]]:
        """Returns the result of `work`, and every rank's summary of its own, sent as JSON.

        If `work` fails on one rank, all raise the same type of error. C++ does this for its own
        work, but its error codes cannot name all of Python's types. `work` calls no collective.
        """
        try:
            result = work()
            message = json.dumps([operation, None, summary(result)])
        except BaseException as error:
            self.all_gather(json.dumps([operation, _encode_error(error), None]).encode())
            raise
        replies = [json.loads(reply) for reply in self.all_gather(message.encode())]
        for rank, (theirs, failure, _) in enumerate(replies):
            if theirs != operation:
                raise ArgumentError(
                    f"cannot {operation}: rank {rank} is trying to {theirs}. "
                    "Make the same calls on all ranks."
                )
            if failure:
                raise _decode_error(rank, *failure)
        return result, [reply[2] for reply in replies]

    def all_gather(self, message: bytes) -> list[bytes]:
        """Every rank's message, in the order of the ranks. None may be empty."""
        torch = self._torch
        place = "cpu" if self._message_device == HOST else f"cuda:{self._message_device}"
        lengths = torch.full((self.size,), len(message), dtype=torch.int64, device=place)
        self._share(lengths, [1] * self.size)
        sizes = lengths.tolist()

        # Padding the messages to one size lets a single collective carry them all.
        room = max(sizes)
        joined = bytearray(room * self.size)
        joined[room * self.rank : room * self.rank + len(message)] = message
        on_host = torch.frombuffer(joined, dtype=torch.uint8)
        shared = on_host.to(place)
        self._share(shared, [room] * self.size)
        on_host.copy_(shared)
        return [bytes(joined[room * rank : room * rank + size]) for rank, size in enumerate(sizes)]

    def share(self, address: int, sizes: list[int]) -> None:
        """The memory is one part for each rank. Each has filled its own, and then has them all."""
        torch, size = self._torch, sum(sizes)
        if self.device == HOST:
            memory = (ctypes.c_ubyte * size).from_address(address)
            self._share(torch.frombuffer(memory, dtype=torch.uint8), sizes)
            return
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        with torch.cuda.device(self.device):
            # Left to PyTorch's default device, the tensor could be a copy of the memory.
            array = SimpleNamespace(__cuda_array_interface__=interface)
            self._share(torch.as_tensor(array, device=f"cuda:{self.device}"), sizes)
            torch.cuda.current_stream().synchronize()

    def _share(self, whole: Any, sizes: list[int]) -> None:
        dist, parts = self._dist, whole.split(sizes)
        if len(set(sizes)) == 1:
            all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            all_gather(whole, parts[self.rank], group=self._group)
            return
        for rank, part in enumerate(parts):
            if part.numel():
                dist.broadcast(part, dist.get_global_rank(self._group, rank), group=self._group)

    def _gpu(self) -> int:
        bound = getattr(self._group, "bound_device_id", None)
        return int(self._torch.cuda.current_device() if bound is None else bound.index)


def axes_from(split: object) -> dict[str, int]:
    if not isinstance(split, Mapping | None):
        raise wrong_type("split", "a dict from names to axes", split)
    return {text(name, "a tensor's name"): _axis(it, name) for name, it in (split or {}).items()}


def _axis(value: Any, name: str) -> int:
    try:
        axis = operator.index(value)
    except TypeError:
        raise wrong_type(f"the axis to split {name!r} along", "an integer", value) from None
    if abs(axis) >= 2**31:
        raise OutOfRangeError(f"cannot split the tensor {name!r}: it has no axis {axis}")
    return axis


def _encode_error(error: BaseException) -> list[Any]:
    if isinstance(error, Error):
        number = getattr(error, "errno", None)
        return [type(error).__name__, str(error), error.path, error.offset, number]
    return [CancelledError.__name__, f"the call was stopped by {error!r}", None, None, None]


def _decode_error(
    rank: int, kind: str, message: str, path: str | None, offset: int | None, number: int | None
) -> Error:
    error: Error = getattr(_errors, kind, Error)(f"on rank {rank}, {message}")
    error.path, error.offset = path, offset
    if isinstance(error, OSError) and number:
        error.errno, error.strerror = number, os.strerror(number)
    return error
