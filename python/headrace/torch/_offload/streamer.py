"""Keeps the window full of the layers that are needed next.

The host and a GPU take the same steps. A read follows the work that its stream has at the time of
the call, and so all that used its part of the window before. An operation starts only once the host
has seen its reads end. So it never runs on the bytes of a read that failed.
"""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from headrace import _core
from headrace._arguments import Stream, one_stream
from headrace._arrays.read_ahead import abandon
from headrace._errors import ArgumentError, Error, UnsupportedError
from headrace._io.transfer import Report, Transfer
from headrace._models.loader import LoadOptions
from headrace.torch._offload.closed import NO_VALUES
from headrace.torch._offload.layer import Layer
from headrace.torch._offload.order import Order
from headrace.torch._offload.stalls import Stalls
from headrace.torch._offload.window import Window

_BATCH = 64 << 20
"""Smaller transfers do not keep PCIe busy, so small layers share one."""

_MOST_LAYERS_AHEAD = 64


def current_stream(device: torch.device) -> Stream | None:
    if device.type == "cpu":
        return None
    return torch.cuda.current_stream(device).cuda_stream, device.index


@dataclass(eq=False)
class _Batch:
    layers: list[Layer]
    transfer: Transfer


class Streamer:
    """Whoever uses the window holds `lock`, from `fetch` until the operation has been queued."""

    def __init__(
        self,
        model: _core.Model,
        layers: Sequence[Layer],
        cached: Collection[Layer],
        window: Window,
        options: LoadOptions,
    ) -> None:
        """The `cached` layers stay in the page cache, and the others are read past it."""
        self.stalls = Stalls(len(layers))
        self.cached_bytes = sum(layer.stored_bytes for layer in cached)
        self.pinned_bytes = 0
        self.notes: dict[str, None] = {}
        self._opened: tuple[_core.Model, Window] | None = model, window
        self._layers = layers
        self._cached = cached
        self._options = options
        self._device = window.memory.device
        self._stream = current_stream(self._device)
        self._pins = self._device.type == "cuda"
        self._process, self._lock = os.getpid(), threading.RLock()
        self._order = Order(layers)
        self._unread = set(layers)
        self._arriving: dict[Layer, _Batch] = {}
        self._in_use: Sequence[Layer] | None = ()
        """None during a fetch, and after one that an error or Ctrl-C has cut short."""

    @property
    def lock(self) -> contextlib.AbstractContextManager[bool]:
        if self._process != os.getpid():  # Neither its holder nor the reads survived the fork.
            self._process, self._lock, self._in_use = os.getpid(), threading.RLock(), None
        return self._lock

    @property
    def window(self) -> Window:
        return self._open()[1]

    def fetch(self, layers: Sequence[Layer]) -> None:
        """Waits until these layers, which fit together, are in the window. Others may leave it."""
        window = self.window
        self._follow_current_stream()
        if layers == self._in_use:
            return
        if self._in_use is None:  # A layer may have a place whose bytes never came.
            self._empty_window()
        self._in_use = None
        for layer in layers:
            self._order.note(layer)
        wanted = self._wanted(layers)
        self._evict([layer for layer in window.offsets if layer not in wanted])
        if not self._start_missing(wanted, layers):  # The layers that stayed leave no gap for them.
            self._empty_window()
            self._start_missing(wanted, layers)
        for layer in layers:
            self._await(layer)
        self._in_use = layers

    def close(self) -> None:
        with self.lock:
            if self._opened is None:
                return
            self._empty_window()
            self.window.close()
            self._opened, self.cached_bytes, self.pinned_bytes = None, 0, 0
            for layer in self._layers:
                layer.close()

    def _open(self) -> tuple[_core.Model, Window]:
        if self._opened is None:
            raise ArgumentError(NO_VALUES)
        return self._opened

    def _follow_current_stream(self) -> None:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a CUDA graph cannot capture a streamed weight, whose memory is soon reused. Run "
                "the model without graphs."
            )
        if (stream := current_stream(self._device)) != self._stream:
            # Reads follow one stream, and the allocator must know of each that uses the window.
            self._stream = one_stream([stream, self._stream])
            self.window.memory.record_stream(torch.cuda.current_stream(self._device))

    def _wanted(self, needed: Sequence[Layer]) -> dict[Layer, None]:
        """Those layers, and as many of the next as the window has room for, in order."""
        wanted = dict.fromkeys(needed)
        room = self.window.size - sum(layer.size for layer in needed)
        for layer in itertools.islice(self._order.upcoming(), _MOST_LAYERS_AHEAD):
            if layer not in wanted:
                if (room := room - layer.size) < 0:
                    break
                wanted[layer] = None
        return wanted

    def _empty_window(self) -> None:
        abandon({batch.transfer for batch in self._arriving.values()})
        self._arriving.clear()
        self.window.offsets.clear()

    def _evict(self, layers: list[Layer]) -> None:
        for layer in layers:
            if batch := self._arriving.get(layer):
                if all(each in layers for each in batch.layers):
                    batch.transfer.cancel()
                with contextlib.suppress(Error):  # Whoever needs one of its layers reads it again.
                    self._finish(batch)
            if layer in self.window.offsets:
                self.window.remove(layer)

    def _start_missing(self, wanted: dict[Layer, None], needed: Sequence[Layer]) -> bool:
        """Starts all that finds a gap, in order. Gives whether all the needed layers have one."""
        window = self.window
        batch_size = min(_BATCH, window.size // 8)
        missing = [layer for layer in wanted if layer not in window.offsets]
        ahead = sum(layer.size for layer in window.offsets if layer not in needed)
        placed = list(itertools.takewhile(window.add, missing))
        for layers in self._batches(placed, batch_size):
            is_needed = layers[0] in needed
            is_short = layers[-1] is placed[-1] and sum(it.size for it in layers) < batch_size
            if is_short and not is_needed and ahead >= 4 * batch_size:
                break  # It can wait for company.
            # The error of a read ahead comes again when its layer is needed.
            with contextlib.nullcontext() if is_needed else contextlib.suppress(Error):
                self._start(layers)
        for layer in placed:
            if layer not in self._arriving:
                window.remove(layer)
        return all(layer in window.offsets for layer in needed)

    def _batches(self, layers: list[Layer], batch_size: int) -> Iterator[list[Layer]]:
        for _, alike in itertools.groupby(layers, self._options_for):
            batch: list[Layer] = []
            for layer in alike:
                batch.append(layer)
                if sum(each.size for each in batch) >= batch_size:
                    yield batch
                    batch = []
            if batch:
                yield batch

    def _options_for(self, layer: Layer) -> LoadOptions:
        return self._options._replace(
            verify=self._options.verify and layer in self._unread,
            cache="keep" if layer in self._cached else "bypass",
        )

    def _start(self, layers: list[Layer]) -> None:
        model, window = self._open()
        reads = [layer.reads_into(window.address_of(layer)) for layer in layers]
        options = self._options_for(layers[0]).for_core(self._stream)
        batch = _Batch(layers, Transfer(model.start(reads, options, window.memory)))
        self._arriving.update(dict.fromkeys(layers, batch))

    def _await(self, layer: Layer) -> None:
        stalled_seconds, cause = 0.0, "bus"
        if batch := self._arriving.get(layer):
            start = time.perf_counter()
            report = self._finish(batch)
            # The host also waits when it is ahead of the GPU, but then the GPU has work.
            if self._device.type == "cpu" or torch.cuda.current_stream(self._device).query():
                stalled_seconds = time.perf_counter() - start
            if 2 * report.cached_bytes < report.stored_bytes:
                cause = "disk"
        self.stalls.note(stalled_seconds, cause)

    def _finish(self, batch: _Batch) -> Report:
        """After an error, none of the batch's layers is in the window."""
        try:
            report = batch.transfer.wait()
        except Error:
            for layer in batch.layers:
                self.window.remove(layer)
                del self._arriving[layer]
            raise
        for layer in batch.layers:
            del self._arriving[layer]
        self.notes.update(dict.fromkeys(report.notes))
        if first_read := [layer for layer in batch.layers if layer in self._unread]:
            self._unread.difference_update(first_read)
            self._pin([layer for layer in first_read if layer in self._cached])
        return report

    def _pin(self, layers: list[Layer]) -> None:
        """It follows their first read, which has filled the cache on all the engine's threads."""
        if not self._pins:
            return
        names = [name for layer in layers for name in layer.stored_names]
        try:
            self.pinned_bytes += self._open()[0].pin(names, self._device.index)
        except Error as error:
            self._pins = False
            self.notes[f"further pages are copied by the CPU, and not pinned: {error}"] = None
