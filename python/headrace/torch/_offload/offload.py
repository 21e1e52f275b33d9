"""`offload`: divides a module's weights into those that stay and those that stream."""

from __future__ import annotations

import functools
import itertools
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from headrace import _core
from headrace._arguments import HOST, size, wrong_type
from headrace._errors import ArgumentError
from headrace._io.engine import Engine, default_engine
from headrace._io.transfer import Transfer
from headrace._models.loader import Loader, LoadOptions, Rename
from headrace._models.model import Model, Source
from headrace._models.plan import apply_naming
from headrace.torch._offload import tensor
from headrace.torch._offload.closed import ClosedTensor
from headrace.torch._offload.layer import Layer, aligned
from headrace.torch._offload.placement import limit_for_full_speed, place, spread
from headrace.torch._offload.streamer import Streamer, current_stream
from headrace.torch._offload.weights import Weight, find_parts, require_values, weights_of
from headrace.torch._offload.window import Window, allocate, lasting_tensor_in

if TYPE_CHECKING:
    from typing_extensions import Self

_GPU_OVERHEAD = 96 << 20
"""The workers' scratch for casts takes up to 64 MiB. The rest is for streams and for rounding."""

_BYTES_PER_PAGE_TABLE_BYTE = 512
"""A GPU maps each pinned page of 4 KiB with 8 bytes of its own memory."""

_DECODER_SCRATCH = 256 << 20
"""The most that the engine takes on a GPU for compressed blocks on their way."""

_streamers: weakref.WeakSet[Streamer] = weakref.WeakSet()
"""Those of this process, which share the default `host_limit`."""


@dataclass(frozen=True)
class Limits:
    device: torch.device
    memory: int
    host: int

    @classmethod
    def checked(cls, device: Any, memory_limit: int | str, host_limit: int | str | None) -> Limits:
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        number = Loader(LoadOptions(device, "torch")).device
        memory = size(memory_limit, "memory_limit")
        if host_limit is None:  # A third is left for the program, and for the rest of the machine.
            available = (_core.available_memory() or 0) - (memory if number == HOST else 0)
            # Linux counts the cached pages of other offloads as available, even once pinned.
            taken = sum(streamer.cached_bytes for streamer in list(_streamers))
            host_limit = max(available * 2 // 3 - taken, 0)
        place = torch.device("cpu" if number == HOST else f"cuda:{number}")
        return cls(place, memory, size(host_limit, "host_limit"))


def offload(
    module: torch.nn.Module,
    path: Source,
    *,
    memory_limit: int | str,
    device: Any = None,
    host_limit: int | str | None = None,
    prefix: str | None = None,
    rename: Rename = None,
    strict: bool = True,
    verify: bool = True,
) -> Offload:
    """Makes a module run on a device with its weights in their files, for inference.

        with torch.device("meta"):
            model = Transformer(config)
        offload(model, "weights/", device="cuda:0", memory_limit="8GiB")

    The weights that fit are loaded now. The others become tensors without memory, whose values are
    read ahead of each operation that takes them. The module decides the types. A buffer that no
    file holds is moved to the device. If this raises, the module is as it was.

    Args:
        module: It may be on the meta device, except for the buffers that no file holds.
        path: As in `headrace.load`. The files must not change while the module is in use.
        memory_limit: The most that the weights may take on the device. Activations are not counted.
            It must hold the largest layer, which is one module's own parameters and buffers.
        device: By default the current GPU, or the host if there is none.
        host_limit: The most of the page cache that the streamed weights may take, pinned for a GPU.
            The rest are read past the cache on each pass. By default it is two thirds of the
            available memory, less what the process's other offloads take.
        prefix: As in `headrace.load`, like `rename`.
        strict: `False` passes over stored tensors that the module lacks, and keeps the values of
            the module's tensors that the files lack.
        verify: Checks each tensor's stored checksum on its first read.
    """
    if not isinstance(module, torch.nn.Module):
        raise wrong_type("module", "a torch.nn.Module", module)
    limits = Limits.checked(device, memory_limit, host_limit)
    options = LoadOptions(prefix=prefix, rename=rename, verify=verify)
    weights = weights_of(module)
    if any(isinstance(weight.tensor, tensor.StreamedTensor) for weight in weights):
        raise ArgumentError("the module is offloaded already. Close that offload first.")
    model = open_model(path)
    find_parts(module, weights, apply_naming(model, options), strict)
    return Offload(module, weights, model, limits, options)


def open_model(path: Source) -> _core.Model:
    """It has an engine of its own, since an engine keeps its memory until it ends."""
    usual = default_engine()
    engine = Engine(threads=usual.threads, route=usual.route, cache=usual.cache)
    return Model(path, engine=engine)._open()


class Offload:
    """Says where a module's weights are, and what limits its speed. `offload` makes it.

    The module keeps working if this is dropped. As a context manager, it closes at the end.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        weights: list[Weight],
        model: _core.Model,
        limits: Limits,
        options: LoadOptions,
    ) -> None:
        require_values(module, weights)
        if not any(weight.parts for weight in weights):
            raise ArgumentError("cannot offload the module: the files hold none of its weights")
        self.device = limits.device
        self.resident: dict[str, int] = {}
        """The bytes of each weight that stays on the device, by its name."""
        self.streamed: dict[str, int] = {}
        """The same for those that each pass reads."""
        self.window_bytes = 0
        """The device's memory through which those pass."""
        self.cached_bytes = 0
        """The stored bytes of the streamed weights that stay in the page cache."""
        self.uncached_bytes = 0
        """Those that each pass reads from storage, since they are beyond `host_limit`."""
        self._module = weakref.ref(module)
        self._streamer: Streamer | None = None
        with torch.inference_mode(mode=False), torch.no_grad():
            tensors = self._new_tensors(weights, model, limits, options)
            self._from_files = {weight.name for weight in weights if weight.parts}
            for weight in weights:
                self._install(weight, tensors[weight])

    @property
    def resident_bytes(self) -> int:
        return sum(self.resident.values())

    @property
    def streamed_bytes(self) -> int:
        return sum(self.streamed.values())

    @property
    def pinned_bytes(self) -> int:
        """Those of `cached_bytes` that a GPU reads in place. The first pass pins them."""
        return self._streamer.pinned_bytes if self._streamer else 0

    @property
    def limited_by(self) -> str | None:
        """What limited the latest pass: "bus", "disk" or "compute". None before the first.

        On the host, the bus is the copy out of the page cache.
        """
        return self._streamer.stalls.limit() if self._streamer else "compute"

    @property
    def notes(self) -> list[str]:
        """Why a faster route was not used."""
        return list(self._streamer.notes) if self._streamer else []

    def close(self) -> None:
        """Frees the memory, the pinned pages and the files.

        The weights become meta tensors that raise if they are used. The module can be offloaded
        again, or given values by `load_state_dict(assign=True)`.
        """
        if self._streamer:
            self._streamer.close()
        if (module := self._module()) is not None:
            with torch.inference_mode(mode=False):
                for weight in weights_of(module):
                    if weight.name in self._from_files:
                        weight.replace(ClosedTensor(weight.layout()))
        self._from_files = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        show = _core.format_size
        lines = [
            f"resident    {show(self.resident_bytes)} in {len(self.resident)} tensors",
            f"streamed    {show(self.streamed_bytes)} in {len(self.streamed)} tensors",
            f"window      {show(self.window_bytes)} on {self.device}",
            f"page cache  {show(self.cached_bytes)}, with {show(self.pinned_bytes)} pinned",
            f"uncached    {show(self.uncached_bytes)}",
            f"limited by  {self.limited_by or 'nothing yet'}",
        ]
        return "\n".join([*lines, *(f"note        {note}" for note in self.notes)])

    def _new_tensors(
        self, weights: list[Weight], model: _core.Model, limits: Limits, options: LoadOptions
    ) -> dict[Weight, torch.Tensor]:
        layers = _layers_of(weights, model, self.device)
        kept = [weight for weight in weights if not weight.parts]
        room = _room_for(list(layers), kept, model, limits)
        resident, window = place([layer.size for layer in layers], room)
        staying = {it: layers[it] for index, it in enumerate(layers) if index in resident}
        tensors = _load(staying, model, self.device, options)
        tensors |= {weight: weight.tensor.detach().to(self.device) for weight in kept}
        if streamed := [layer for layer in layers if layer not in staying]:
            streamer = self._stream(streamed, model, window, limits, options)
            for layer in streamed:
                for weight in layers[layer]:
                    source = tensor.Source(weight.name, streamer, layer)
                    tensors[weight] = tensor.StreamedTensor(source, weight.layout(), self.device)
        return tensors

    def _stream(
        self,
        layers: list[Layer],
        model: _core.Model,
        window_bytes: int,
        limits: Limits,
        options: LoadOptions,
    ) -> Streamer:
        # A cache that evicts its oldest pages keeps nothing of a pass that is larger than it is.
        sizes = dict(enumerate(layer.stored_bytes for layer in layers))
        cached = {layers[index] for index in spread(sizes, limits.host)}
        self._streamer = Streamer(model, layers, cached, Window(window_bytes, self.device), options)
        _streamers.add(self._streamer)
        self.cached_bytes = self._streamer.cached_bytes
        self.uncached_bytes = sum(sizes.values()) - self.cached_bytes
        self.window_bytes = window_bytes
        return self._streamer

    def _install(self, weight: Weight, new: torch.Tensor) -> None:
        weight.replace(new)
        if isinstance(new, tensor.StreamedTensor):
            self.streamed[weight.name] = new.nbytes
            if weight.tensor.requires_grad:
                weight.tensor.register_hook(functools.partial(tensor.refuse_backward, weight.name))
        elif weight.parts or weight.is_in_state:
            self.resident[weight.name] = new.nbytes


def _layers_of(
    weights: list[Weight], model: _core.Model, device: torch.device
) -> dict[Layer, list[Weight]]:
    def layer_key(weight: Weight) -> object:
        owner, _ = weight.places[weight.name]
        is_list = isinstance(owner, torch.nn.ParameterList | torch.nn.ParameterDict)
        return weight if is_list else owner

    stored = (weight for weight in weights if weight.parts)
    groups = (list(group) for _, group in itertools.groupby(stored, layer_key))
    return {Layer(model, group, device): group for group in groups}


def _room_for(layers: list[Layer], kept: list[Weight], model: _core.Model, limits: Limits) -> int:
    """What the limit leaves for the layers. The `kept` weights are in no file, so they all stay."""
    fixed = sum(aligned(it.tensor.nbytes, limits.device) for it in kept if it.is_in_state)
    room = limits.memory - fixed
    largest = max(layers, key=lambda layer: layer.size)
    full_speed = limit_for_full_speed([layer.size for layer in layers])
    if room < largest.size:
        beside = f", beside {fixed} bytes of weights that no file holds" if fixed else ""
        raise ArgumentError(
            f"a memory_limit of {limits.memory} bytes is too small: the largest layer, "
            f"{largest.name or 'the module itself'!r}, takes {largest.size} bytes{beside}. Give at "
            f"least {largest.size + fixed}, or for full speed {full_speed + fixed}."
        )
    total = sum(layer.size for layer in layers)
    if limits.device.type == "cpu" or total <= room:
        return room
    overhead = _GPU_OVERHEAD + min(total, limits.host) // _BYTES_PER_PAGE_TABLE_BYTE
    if model.format() == "hrz":
        overhead += _DECODER_SCRATCH
    # A limit that has no room for the overhead beside a useful window is for the weights alone.
    return max(room - overhead, min(room, full_speed))


def _load(
    layers: dict[Layer, list[Weight]],
    model: _core.Model,
    device: torch.device,
    options: LoadOptions,
) -> dict[Weight, torch.Tensor]:
    """They share one allocation, so that an allocator's rounding cannot add up."""
    memory = allocate(sum(layer.size for layer in layers), device)
    tensors, reads, start = {}, [], 0
    for layer, weights in layers.items():
        reads.append(layer.reads_into(memory.data_ptr() + start))
        for weight in weights:
            offset = start + layer.offsets[weight.name]
            tensors[weight] = lasting_tensor_in(memory, offset, weight.layout())
        start += layer.size
    Transfer(model.start(reads, options.for_core(current_stream(device)), memory)).wait()
    return tensors
