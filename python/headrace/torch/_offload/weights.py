"""A module's weights, and the parts of stored tensors that make each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from headrace import _core
from headrace._errors import ArgumentError, UnsupportedError
from headrace._memory.dtypes import DLPACK
from headrace._models.destinations import NameIndex
from headrace._models.mismatch import Mismatch
from headrace.torch._offload.closed import ClosedTensor

_CASTABLE = (
    {"bfloat16", "float16", "float32", "float64"},
    {"bool", "int16", "int32", "int64"},
)
"""Within each of these, a cast keeps the meaning. A narrower type may be quantised."""


class Part(NamedTuple):
    """A box of a stored tensor, and its place in a weight."""

    name: str
    ranges: tuple[range, ...]
    """For each stored axis."""
    axes: tuple[int | None, ...]
    """For each stored axis, the weight's axis that it becomes. One of length 1 may have none."""
    origin: tuple[int, ...]
    """The index of the box's first element in the weight."""

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> "Part":
        return cls(name, tuple(map(range, shape)), tuple(range(len(shape))), (0,) * len(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(each.start, each.stop) for each in self.ranges)

    def view_in(self, weight: torch.Tensor) -> torch.Tensor:
        """Its place in a tensor of the weight's shape, with the axes in their stored order."""
        first = sum(at * step for at, step in zip(self.origin, weight.stride(), strict=True))
        strides = [1 if axis is None else weight.stride(axis) for axis in self.axes]
        return weight.as_strided([len(each) for each in self.ranges], strides, first)


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer. One that is tied has several places, and counts once."""

    tensor: torch.Tensor
    places: dict[str, tuple[torch.nn.Module, str]] = field(default_factory=dict)
    """By each of its names, the module and the attribute that hold it."""
    parts: tuple[Part, ...] = ()
    """There are none if no file holds it."""

    @property
    def name(self) -> str:
        return next(iter(self.places))

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, torch.nn.Parameter)

    @property
    def is_in_state(self) -> bool:
        """Whether a save of the module has it."""
        places = self.places.values()
        return any(leaf not in owner._non_persistent_buffers_set for owner, leaf in places)

    def layout(self) -> torch.Tensor:
        """A meta tensor without gaps. It keeps an order such as channels_last."""
        shape, strides, dtype = self.tensor.shape, self.tensor.stride(), self.tensor.dtype
        same = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        is_dense = same.permute(sorted(range(same.ndim), key=same.stride)[::-1]).is_contiguous()
        return same if is_dense else torch.empty(shape, dtype=dtype, device="meta")

    def replace(self, tensor: torch.Tensor) -> None:
        if self.is_parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad=self.tensor.requires_grad)
        if type(self.tensor) is torch.nn.Parameter:  # Libraries leave their marks on parameters.
            vars(tensor).update(vars(self.tensor) | vars(tensor))
        for owner, leaf in self.places.values():
            setattr(owner, leaf, tensor)
        self.tensor = tensor


def weights_of(module: torch.nn.Module) -> list[Weight]:
    """In the order in which they were registered, which is roughly that of their use."""
    weights: dict[int, Weight] = {}
    for start, owner in module.named_modules(remove_duplicate=False):
        for own in (owner.named_parameters, owner.named_buffers):
            for name, tensor in own(start, recurse=False, remove_duplicate=False):
                weight = weights.setdefault(id(tensor), Weight(tensor))
                weight.places[name] = owner, name.rpartition(".")[2]
    return list(weights.values())


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def find_parts(
    module: torch.nn.Module, weights: list[Weight], naming: _core.Selection, strict: bool
) -> None:
    """Gives each weight the stored tensor of its name. The rules are those of `load(into=)`."""
    stored_names, mismatch = NameIndex(naming.names()), Mismatch()
    placed: set[str] = set()
    for weight in weights:
        found = [name for name in map(stored_names.find, weight.places) if name is not None]
        placed.update(found)
        if found and (weight.is_in_state or weight.tensor.is_meta):
            spec = naming.at(found[-1])  # The last wins, as in `load_state_dict`.
            _require_fit(weight, spec)
            weight.parts = (Part.whole(spec.name, spec.shape),)
        elif weight.is_in_state and (strict or weight.tensor.is_meta):
            mismatch.missing.append(weight.name)
    mismatch.unplaced = [name for name in stored_names.names if name not in placed]
    if strict:
        mismatch.add_unused(module, "", [name for weight in weights for name in weight.places])
    # Leniency cannot help a meta tensor, which has no values of its own.
    has_meta = any(weight.tensor.is_meta and not weight.parts for weight in weights)
    fills_any = any(weight.parts for weight in weights)
    mismatch.report(strict=strict, needs_all=has_meta, fills_any=fills_any, what="the module")


def require_values(module: torch.nn.Module, weights: list[Weight]) -> None:
    """PyTorch lets some operations take a meta tensor, and they then give arbitrary values."""
    unset = [weight.name for weight in weights if weight.tensor.is_meta and not weight.parts]
    if name := next(iter([*unset, *_meta_attributes(module)]), None):
        raise ArgumentError(
            f"cannot offload the module: {name!r} is on the meta device, and no file holds it. "
            "Only the module's constructor can compute it, so set it first, or build the module "
            "under accelerate's init_empty_weights(), which puts only parameters on that device."
        )


def _meta_attributes(module: torch.nn.Module) -> Iterator[str]:
    for start, owner in module.named_modules():
        for leaf, value in vars(owner).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                yield f"{start}.{leaf}".lstrip(".")


def _require_fit(weight: Weight, spec: _core.TensorSpec) -> None:
    tensor, refusal = weight.tensor, f"cannot offload the tensor {weight.name!r}"
    dtype = dtype_of(tensor)
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter, ClosedTensor)
    if not is_plain or tensor.layout != torch.strided:
        raise UnsupportedError(
            f"{refusal}: it is a {type(tensor).__name__} of layout {tensor.layout}, and only plain "
            "dense tensors can stream."
        )
    if dtype not in DLPACK:
        raise UnsupportedError(f"{refusal}: its type {dtype} cannot stream.")
    if spec.shape != tuple(tensor.shape):
        raise ArgumentError(
            f"{refusal}: it has shape {spec.shape} in the file, but {tuple(tensor.shape)} in the "
            "module. Check that the file is of this model."
        )
    if spec.dtype != dtype and not any({spec.dtype, dtype} <= each for each in _CASTABLE):
        raise ArgumentError(
            f"{refusal}: it is {spec.dtype} in the file, but {dtype} in the module, and such a "
            "cast could change its meaning. Build the module with the stored type."
        )
