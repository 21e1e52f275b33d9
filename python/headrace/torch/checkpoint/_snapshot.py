"""Copies a state dict to the host memory of a background save."""

import copy
import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from headrace import _core
from headrace._errors import ArgumentError
from headrace._io.engine import Engine, core_engine
from headrace._io.options import core_options, stream_for
from headrace._memory import buffers
from headrace._models.save import write_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def snapshot_of(state: Mapping[str, Any], engine: Engine | None) -> Any:
    """The snapshot's memory is free for the next one once the result has been dropped."""
    originals: dict[str, torch.Tensor] = {}

    def note(name: str, value: Any) -> None:
        if isinstance(value, DTensor) or type(value) in _PLAIN:
            if name in originals:
                raise ArgumentError(f"two tensors of the state dict have the name {name!r}")
            originals[name] = value.to_local() if isinstance(value, DTensor) else value

    with torch.no_grad():  # Otherwise `to_local` goes through autograd, which lengthens the pause.
        _map_values(state, note)
    copies = _copy_to_host(originals, engine)

    def replace(name: str, value: Any) -> Any:
        if type(value) in _PLAIN:
            vars(copies[name]).update(vars(value))  # Attributes can describe a shard too.
            return copies[name]
        if isinstance(value, DTensor):
            # `DTensor.from_local` would move the copy back to the mesh's device.
            return DTensor(copies[name], value._spec, requires_grad=False)
        return copy.deepcopy(value)

    snapshot = _map_values(state, replace)
    if torch.cuda.is_initialized():  # A deep copy may be on a GPU, and another stream will read it.
        torch.cuda.current_stream().synchronize()
    return snapshot


def _map_values(value: Any, change: Callable[[str, Any], Any], start: str = "") -> Any:
    """Goes through the containers that PyTorch's planner does, and names values as it does."""
    if isinstance(value, Mapping):
        return {key: _map_values(item, change, f"{start}{key}.") for key, item in value.items()}
    if type(value) is list:
        return [_map_values(item, change, f"{start}{index}.") for index, item in enumerate(value)]
    return change(start[:-1], value)


def _copy_to_host(
    tensors: Mapping[str, torch.Tensor], engine: Engine | None
) -> dict[str, torch.Tensor]:
    views = {name: buffers.values(it, f"the tensor {name!r}") for name, it in tensors.items()}
    snapshot = _core.Snapshot(
        [write_of(name, view) for name, view in views.items()],
        core_options(stream_for(list(views.values()), None), None, None),
        core_engine(engine),
    )
    address, size = snapshot.region()
    memory = (ctypes.c_byte * size).from_address(address)
    vars(memory)["owner"] = snapshot

    def copy_at(offset: int, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return torch.empty_like(tensor, device="cpu")
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
        return flat.view(tensor.shape)

    return dict(zip(tensors, map(copy_at, snapshot.offsets, tensors.values()), strict=True))
