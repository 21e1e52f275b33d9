"""The options of a load, and the new tensors of a framework that it fills."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from headrace import _core
from headrace._arguments import HOST, Stream, device_number, one_stream, stream_from
from headrace._core import TensorSpec
from headrace._errors import FormatError, UnsupportedError
from headrace._io.options import load_options
from headrace._io.transfer import Transfer
from headrace._memory.frameworks import framework_named

Names: TypeAlias = Iterable[str] | Callable[[str], object] | None
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None

BATCHES_AHEAD = 4
"""With several transfers in flight, the engine is never idle while the next is being started."""

_BULK = 1 << 30
"""Above the usual batches of a read-ahead, whose memory an allocator has cached anyway."""


class LoadOptions(NamedTuple):
    """`headrace.load` explains them."""

    device: Any = None
    framework: str | None = None
    names: Names = None
    slices: Any = None
    dtype: Any = None
    casting: str = "checked"
    into: Any = None
    strict: bool = True
    verify: bool = True
    stream: Any = None
    route: str | None = None
    cache: str | None = None
    prefix: str | None = None
    rename: Rename = None
    progress: bool = False

    def for_core(self, stream: Stream | None) -> _core.Options:
        return load_options(stream, self.route, self.cache, self.verify, self.casting)


class Loader:
    """Makes and fills tensors of one framework on one device. Making it checks the options."""

    def __init__(self, options: LoadOptions) -> None:
        self.framework = framework_named(options.framework)
        device = options.device
        if device is None:
            device = "host" if self.framework.has_host else "cuda"
        self.device = device_number(device)
        if self.device != HOST:
            _core.require_gpu(self.device)
            self.device = device_number(device, self.framework.current_gpu())
        self.framework.require_device(self.device)
        self.read_ahead = 256 << 20 if self.device == HOST else 1 << 30
        """The default, in bytes."""
        self._stream = None if options.stream is None else stream_from(options.stream, self.device)
        self._options = options
        options.for_core(None)

    @property
    def stream(self) -> Stream | None:
        """The one that new tensors are for, at this moment."""
        return self._stream or self.framework.current_stream(self.device)

    def start(self, model: _core.Model, selection: _core.Selection) -> tuple[list[Any], Transfer]:
        """The tensors, without their aliases, and the one transfer that is filling them."""
        tensors = allocate(model, selection, lambda _: self)
        return tensors, Transfer(model.start([selection], self.options(), tuple(tensors)))

    def options(self, *others: "Loader") -> _core.Options:
        """For a transfer into tensors that this loader and the others have just made."""
        # A caching allocator hands out memory that its stream's queued kernels still use.
        current = [each.framework.current_stream(each.device) for each in (self, *others)]
        return self._options.for_core(one_stream([self._stream, *current]))

    def require_type(self, empty: TensorSpec) -> None:
        """Raises if the framework has no such tensors."""
        self.framework.maker(empty, self.device)

    def new_tensor(self, spec: TensorSpec, recycler: _core.Recycler) -> tuple[Any, int]:
        """One of a series that is freed as it is used, and its address."""
        [tensor] = self.new_tensors(spec, recycler, 1)
        return tensor, self.framework.address_of(tensor)

    def new_tensors(self, spec: TensorSpec, recycler: _core.Recycler, count: int) -> list[Any]:
        """Several of such a series."""
        # A caching allocator gives freed memory to the stream that it was made for. That must be
        # the one whose kernels may still be reading it.
        with contextlib.ExitStack() as scope:
            if self._stream and self.device != HOST:
                scope.enter_context(self.framework.making_current(self._stream))
            make = self.framework.recycling_maker(spec, self.device, recycler)
            return [make() for _ in range(count)]

    def copy_of(self, tensor: Any, spec: TensorSpec, recycler: _core.Recycler) -> Any:
        """A complete copy of such a tensor, for the stream of the moment."""
        copy, address = self.new_tensor(spec, recycler)
        original = self.framework.address_of(tensor)
        _core.copy((address, spec.nbytes), (original, spec.nbytes), self.stream)
        return copy


def allocate(
    model: _core.Model, selection: _core.Selection, loader_for: Callable[[int], Loader]
) -> list[Any]:
    """Gives the selection new tensors as its memory. `loader_for` takes one of its places."""
    groups, members = selection.group_alike()
    if not groups:
        return []
    totals: Counter[int] = Counter()
    for spec, place, count in groups:
        totals[place] += spec.nbytes * count
    makers = []
    for spec, place, count in groups:
        loader = loader_for(place)
        try:
            if count > 1 and totals[place] > _BULK:
                makers.append(loader.framework.bulk_maker(spec, loader.device, count))
            else:
                makers.append(loader.framework.maker(spec, loader.device))
        except (FormatError, UnsupportedError) as error:
            path = os.fsdecode(model.files()[spec.file])
            refusal = type(error)(f"cannot load the tensor {spec.name!r} of {path!r}: {error}")
            refusal.path = path
            raise refusal from None
    tensors = [makers[group]() for group in members]
    selection.set_memory(list(map(loader.framework.address_of, tensors)), [])
    return tensors
