"""Streams and events, for programs that use no framework."""

import collections
import contextlib
import threading
import weakref
from typing import Any

from headrace import _core
from headrace._arguments import HOST, device_name, device_number, stream_from, wrong_type
from headrace._errors import ArgumentError
from headrace._io.copy import checked_pair
from headrace._io.options import stream_for
from headrace._memory.array import Array
from headrace._memory.frameworks import stream_in_use
from headrace._memory.view import View

# Transfers and frameworks keep only a stream's handle, and may use it after its `Stream` is gone.
# So no stream is destroyed: a dropped one waits here, under its GPU, for the next `Stream`.
_dropped: dict[int, collections.deque[_core.Stream]] = collections.defaultdict(collections.deque)


def _idle_stream(gpu: int) -> _core.Stream:
    with contextlib.suppress(IndexError):
        oldest = _dropped[gpu].popleft()
        if oldest.done():
            return oldest
        _dropped[gpu].append(oldest)
    return _core.Stream(gpu)


def _gpu_for(what: str, device: Any) -> int:
    gpu = device_number(device)
    if gpu == HOST:
        raise ArgumentError(f"{what} needs a GPU, since the host queues no work. Give 'cuda:N'.")
    return gpu


class Stream:
    """A queue of work on one GPU. Its work runs in order, and may overlap that of other streams.

    Every `stream=` of Headrace takes it. Other libraries take it by `__cuda_stream__`, or by its
    `handle`. It neither waits for the default stream nor holds that up. But work on an `Array`
    always follows the earlier kernels and copies that were given that array, on any stream.

    A stream may be dropped with work queued, which still runs. It is thread-safe.
    """

    def __init__(self, device: Any = "cuda:0") -> None:
        self._gpu = _gpu_for("a stream", device)
        self._core = _idle_stream(self._gpu)
        self._handle_and_gpu = self._core.handle(), self._gpu
        self._holds: collections.deque[_core.Hold] = collections.deque()
        self._holds_lock = threading.Lock()
        weakref.finalize(self, _dropped[self._gpu].append, self._core)

    @property
    def device(self) -> str:
        return device_name(self._gpu)

    @property
    def handle(self) -> int:
        """The `cudaStream_t`, as `torch.cuda.ExternalStream` wants it."""
        return self._handle_and_gpu[0]

    def copy(self, destination: Any, source: Any) -> None:
        """Queues a copy, and returns without waiting for it.

        The two have one type and shape, as for `hr.copy`. Each is on the stream's GPU or in pinned
        memory, and is kept alive for the copy. Later uses of an `Array` wait for the copy. For any
        other buffer, such as a NumPy view of an `Array`, wait for the stream or an event yourself.
        """
        target, origin = views = checked_pair(_unordered(destination), _unordered(source))
        self._require_reachable(target, "the destination")
        self._require_reachable(origin, "the source")
        _require_same_size_and_apart(target, origin)
        if target.nbytes:
            stream_for(views, self)  # This orders the stream behind the arrays' last uses.
            self._core.copy(target.region, origin.region)
            self._protect([view.owner for view in views])

    def prefetch(self, array: Array, *, to_host: bool = False) -> None:
        """Queues the move of a managed array to the stream's GPU, or to the host.

        That is faster than the page faults that would otherwise move it. It changes no value, and
        does nothing where pages do not move on demand, as under WSL.
        """
        if not isinstance(array, Array):
            raise wrong_type("the array", "an hr.Array", array)
        if array.memory != "managed":
            raise ArgumentError(f'cannot prefetch {array.memory} memory. Use memory="managed".')
        array._order_before(self._handle_and_gpu)
        self._core.prefetch(array._bare_view().region, bool(to_host))
        array._note_use(self._handle_and_gpu)

    def wait(self, event: "Event") -> None:
        """Makes later work on this stream wait for `event`, of any GPU. The host does not wait."""
        _require_event(event, "the event")._core.order_before(self._handle_and_gpu)

    def done(self) -> bool:
        """Whether all the work queued so far has run."""
        is_done = self._core.done()
        self._release_finished()
        return is_done

    def synchronize(self) -> None:
        """Waits for all the work queued so far."""
        _core.synchronize(self._handle_and_gpu)
        self._release_finished()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<Stream {self.handle:#x} on {self.device}>"

    def _require_reachable(self, view: View, what: str) -> None:
        if view.device == HOST and view.nbytes and _core.device_of(view.address) == HOST:
            raise ArgumentError(
                f"cannot queue the copy: {what} is ordinary host memory, which a GPU cannot reach "
                'by itself. Use hr.empty(..., memory="pinned"), or hr.copy, which waits.'
            )
        if view.device not in (HOST, self._gpu):
            raise ArgumentError(
                f"cannot queue the copy: {what} is on {device_name(view.device)}, and the stream "
                f"is on {self.device}. Use hr.copy between GPUs."
            )

    def _protect(self, owners: list[object]) -> None:
        """Keeps their memory from being freed until the work that was just queued has run."""
        for owner in owners:
            if isinstance(owner, Array):
                owner._note_use(self._handle_and_gpu)
        if others := [owner for owner in owners if not isinstance(owner, Array)]:
            self._holds.append(_core.Hold(self._handle_and_gpu, others))
        self._release_finished()

    def _release_finished(self) -> None:
        finished = []  # They are freed after the lock, since that may wait for the whole GPU.
        with self._holds_lock:
            while self._holds and self._holds[0].done():
                finished.append(self._holds.popleft())


def _unordered(buffer: object) -> object:
    """The usual view of a pinned `Array` would make the host wait for the array's last copy."""
    return buffer._bare_view() if isinstance(buffer, Array) else buffer


def _require_same_size_and_apart(target: View, origin: View) -> None:
    if target.nbytes != origin.nbytes:
        raise ArgumentError(
            f"cannot queue the copy: the destination has {target.nbytes} bytes, but the source has "
            f"{origin.nbytes}. Give them one size."
        )
    if abs(target.address - origin.address) < target.nbytes:
        raise ArgumentError("cannot queue the copy: the destination overlaps the source")


class Event:
    """A mark in a stream. It is done when the GPU has run the work before it, and notes that time.

    An event that has not been recorded counts as done, so nothing waits for it.
    """

    def __init__(self, device: Any = "cuda:0") -> None:
        self._gpu = _gpu_for("an event", device)
        self._core = _core.Event(self._gpu)
        self._is_recorded = False

    @property
    def device(self) -> str:
        return device_name(self._gpu)

    def record(self, stream: Any = None) -> "Event":
        """Moves the mark behind the work queued so far on `stream`, and returns the event.

        The stream is by default PyTorch's or CuPy's current one, or else the default stream.
        """
        if stream is not None:
            handle, gpu = stream_from(stream, self._gpu)
        elif (current := stream_in_use()) and current[1] == self._gpu:
            handle, gpu = current
        else:
            handle, gpu = 0, self._gpu
        if gpu != self._gpu:
            raise ArgumentError(
                f"cannot record an event of {self.device} on a stream of {device_name(gpu)}. "
                "Make the event with that device."
            )
        self._core.record((handle, gpu))
        self._is_recorded = True
        return self

    def done(self) -> bool:
        """Whether the GPU has reached the mark."""
        return self._core.done()

    def synchronize(self) -> None:
        """Waits until the GPU has reached the mark."""
        self._core.synchronize()

    def elapsed(self, end: "Event") -> float:
        """Waits for both events, and returns the seconds from this one to `end` on the GPU."""
        if _require_event(end, "the end")._gpu != self._gpu:
            raise ArgumentError(
                f"cannot time from an event of {self.device} to one of {end.device}: "
                "each GPU has its own clock"
            )
        if not (self._is_recorded and end._is_recorded):
            which = "end" if self._is_recorded else "start"
            raise ArgumentError(f"cannot time two events: the {which} has not been recorded")
        return end._core.seconds_since(self._core)

    def __repr__(self) -> str:
        return f"<Event on {self.device}>"


def _require_event(value: object, name: str) -> Event:
    if not isinstance(value, Event):
        raise wrong_type(name, "an hr.Event", value)
    return value
