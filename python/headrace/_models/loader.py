"""Loads tensors into new memory of a framework."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from headrace import _core
from headrace._arguments import HOST, Stream, device_number, stream_from
from headrace._errors import Error, FormatError, UnsupportedError
from headrace._io.options import load_options
from headrace._io.transfer import Transfer
from headrace._memory.frameworks import framework_named
from headrace._models.wanted import Form, Wanted

_BULK = 1 << 30
"""Above the usual batches of a read-ahead, whose memory an allocator has cached anyway."""


class Loader:
    def __init__(
        self,
        framework: str | None,
        device: Any,
        stream: Any,
        route: str | None,
        cache: str | None,
        verify: bool,
        casting: str = "checked",
    ) -> None:
        self._framework = framework_named(framework)
        if device is None:
            device = "host" if self._framework.has_host else "cuda"
        self._device = device_number(device)
        if self._device != HOST:
            _core.require_gpu(self._device)
            self._device = device_number(device, self._framework.current_gpu())
        self._framework.require_device(self._device)
        self._stream = None if stream is None else stream_from(stream, self._device)
        self._settings = route, cache, verify, casting
        load_options(None, *self._settings)  # A generator would find a wrong name only as it runs.

    @property
    def device(self) -> int:
        return self._device

    @property
    def is_for_host(self) -> bool:
        return self._device == HOST

    @property
    def stream(self) -> Stream | None:
        """The one that new tensors are for, as of now."""
        return self._stream or self._framework.current_stream(self._device)

    def start(self, model: _core.Model, wanted: Wanted) -> tuple[list[Any], Transfer]:
        """The tensors, and the one transfer that is filling them."""
        tensors, addresses = self.allocate(model, wanted)
        return tensors, Transfer(model.load(wanted, addresses, self.options(), tuple(tensors)))

    def allocate(self, model: _core.Model, wanted: Wanted) -> tuple[list[Any], list[int]]:
        """Tensors that are yet to be filled, and their addresses."""
        counts = Counter(wanted.values())
        is_bulk = sum(form.nbytes * count for form, count in counts.items()) > _BULK
        makers: dict[Form, Callable[[], Any]] = {}
        for form, count in counts.items():
            try:
                makers[form] = self._maker(form, count if is_bulk else 1)
            except (FormatError, UnsupportedError) as error:
                raise _refusal(model, wanted, form, error) from None
        tensors = [makers[form]() for form in wanted.values()]
        return tensors, list(map(self._framework.address_of, tensors))

    def require_type(self, empty: Form) -> None:
        """Raises if the framework has no such tensors."""
        self._framework.maker(empty, self._device)

    def new_tensor(self, form: Form, recycler: _core.Recycler) -> tuple[Any, int]:
        """One of a series that is freed as it is used, and its address."""
        # A caching allocator gives freed memory to the stream that it was made for. That must be
        # the one whose kernels may still be reading it.
        with contextlib.ExitStack() as scope:
            if self._stream and self._device != HOST:
                scope.enter_context(self._framework.making_current(self._stream))
            tensor = self._framework.recycled(form, self._device, recycler)
        return tensor, self._framework.address_of(tensor)

    def copy_of(self, tensor: Any, form: Form, recycler: _core.Recycler) -> Any:
        """A complete copy of such a tensor, for the stream of the moment."""
        copy, address = self.new_tensor(form, recycler)
        original = self._framework.address_of(tensor)
        _core.copy((address, form.nbytes), (original, form.nbytes), self.stream)
        return copy

    def options(self) -> _core.Options:
        """For a transfer into tensors that have just been made."""
        return load_options(self._follows(), *self._settings)

    def _maker(self, form: Form, in_bulk: int) -> Callable[[], Any]:
        if in_bulk > 1:
            return self._framework.bulk_maker(form, self._device, in_bulk)
        return self._framework.maker(form, self._device)

    def _follows(self) -> Stream | None:
        # A caching allocator hands out memory that its stream's queued kernels still use.
        current = self._framework.current_stream(self._device)
        if current and self._stream and current != self._stream:
            _core.synchronize(current)
        return self._stream or current


def _refusal(model: _core.Model, wanted: Wanted, form: Form, error: Error) -> Error:
    """Names the first tensor of that form, and its file."""
    name = next(name for name, each in wanted.items() if each == form)
    path = os.fsdecode(model.files()[model.describe(form.tied_to or name)[1]])
    refusal = type(error)(f"cannot load the tensor {name!r} of {path!r}: {error}")
    refusal.path = path
    return refusal
