"""A stored tensor that records what a library does to it, so that one read can give the result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from headrace import _core
from headrace._arguments import path_bytes
from headrace._errors import Error
from headrace._io.engine import core_engine
from headrace._memory.dtypes import DLPACK
from headrace._memory.frameworks.torch import HOLDS_A_HUGE_PAGE, on_huge_pages
from headrace._models.loader import Loader, LoadOptions
from headrace._models.model import Read
from headrace._patch.tally import not_sped_up

_CAST_ALIKE = {torch.float32, torch.float16, torch.bfloat16}
"""Between these, a load casts as PyTorch does. PyTorch rounds float64 twice, and clamps float8."""


@dataclass(frozen=True, eq=False, repr=False)
class LazyTensor:
    """It passes for a host tensor, and for a slice of safetensors.

    It records one slicing, a `torch.cat` of such slices, and casts. Anything else makes it real
    first. It is no `torch.Tensor`, so that it can never end up as a module's parameter.
    """

    model: _core.Model
    name: str
    shape: torch.Size
    stored_dtype: torch.dtype
    original: Any = None
    """The mapped tensor or slice that the library opened, if it could open the file."""
    parts: tuple[tuple[Any, int], ...] = ((..., 0),)
    """The index of each part, with its length on the `axis` that joins them."""
    axis: int = 0
    casts: tuple[torch.dtype, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.casts[-1] if self.casts else self.stored_dtype

    @property
    def nbytes(self) -> int:
        return int(self.shape.numel() * self.dtype.itemsize)

    @property
    def is_cast_alike(self) -> bool:
        """Whether the engine's cast gives the same bits as PyTorch's recorded ones."""
        return len(self.casts) < 2 and (
            not self.casts or {self.stored_dtype, self.dtype} <= _CAST_ALIKE
        )

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def contiguous(self) -> Any:
        return self if self._is_whole() else self.real().contiguous()

    def __getitem__(self, index: Any) -> Any:
        if index is ...:
            return self
        items = index if isinstance(index, tuple) else (index,)
        are_ranges = all(isinstance(item, slice) and item.step is None for item in items)
        if not (are_ranges and self._is_whole() and len(items) <= len(self.shape)):
            return self.real()[index]
        lengths = [len(range(size)[item]) for size, item in zip(self.shape, items, strict=False)]
        shape = torch.Size([*lengths, *self.shape[len(items) :]])
        return replace(self, shape=shape, parts=((index, 0),))

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A cast is recorded. With a device, the result is real."""
        given = [each for each in (*args, *kwargs.values()) if each is not None]
        if len(given) > 1 or not all(isinstance(each, torch.dtype) for each in given):
            return self.real().to(*args, **kwargs)
        return self if given in ([], [self.dtype]) else replace(self, casts=(*self.casts, *given))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a stored tensor has no attribute {name!r}")
        return getattr(self.real(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.is_floating_point and args:
            return args[0].is_floating_point()
        is_cat = function is torch.cat and len(args) == 1 and kwargs.keys() == {"dim"}
        if is_cat and (joined := _joined(args[0], kwargs["dim"])):
            return joined
        return function(*made_real(args), **{key: made_real(it) for key, it in kwargs.items()})

    def real(self) -> torch.Tensor:
        """On the host, with PyTorch doing all that was recorded, as if it had never been lazy."""
        parts = [self._stored_part(index) for index, _ in self.parts]
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts, dim=self.axis)
        for dtype in self.casts:
            tensor = tensor.to(dtype)
        return tensor

    def allocate(self, device: torch.device) -> tuple[torch.Tensor, list[Read]]:
        """New memory for the result, and the reads that fill it."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device=device)
        if tensor.is_cpu and self.nbytes >= HOLDS_A_HUGE_PAGE:
            on_huge_pages(tensor)
        indices, lengths = zip(*self.parts, strict=True)
        views = tensor.split(lengths, self.axis) if len(indices) > 1 else [tensor]
        pairs = zip(indices, views, strict=True)
        return tensor, [Read(self.name, index=index, into=view) for index, view in pairs]

    def _is_whole(self) -> bool:
        return len(self.parts) == 1 and self.parts[0][0] is ...

    def _stored_part(self, index: Any) -> torch.Tensor:
        if self.original is None:
            return _read_to_host(self.model, self.name, index)
        return self.original[index]


def made_real(value: Any) -> Any:
    """With real tensors in place of lazy ones, in lists and tuples too."""
    if isinstance(value, LazyTensor):
        return value.real()
    return type(value)(map(made_real, value)) if type(value) in (list, tuple) else value


def open_lazily(path: str, *, with_ties: bool = False) -> dict[str, Any]:
    """The tensors of a file or an index, in the order in which safetensors would list them.

    That order counts, since the first floating tensor may decide a model's type.
    """
    model = _open(path)
    files, specs = model.files(), list(map(model.at, model.names()))
    if model.format() in ("safetensors", "hrz"):
        specs.sort(key=lambda spec: (files[spec.file], spec.name))
    tensors = {
        spec.name: _lazy(model, spec) or _read_to_host(model, spec.name, ...) for spec in specs
    }
    return tensors | {tied: tensors[name] for tied, name in model.ties() if with_ties}


def make_lazy(originals: Mapping[str, Any], paths: Iterable[str], what: str) -> dict[str, Any]:
    """Puts lazy tensors in place of the mapped ones that a library has opened from these files.

    As in the libraries, the last file that has a name gives its tensor.
    """
    tensors = dict(originals)
    try:
        models = list(map(_open, paths))
    except Error:  # Headrace is stricter with files than the libraries are.
        not_sped_up(what, "Headrace cannot open the weights, and `headrace inspect` says why")
        return tensors
    for model in models:
        for name, stored in (dict(model.ties()) | {it: it for it in model.names()}).items():
            if (original := originals.get(name)) is not None:
                lazy = _lazy(model, model.at(stored), original)
                tensors[name] = lazy if lazy and _stands_for(lazy, original) else original
    return tensors


def _open(path: str) -> _core.Model:
    return _core.Model([path_bytes(path)], core_engine(None))


def _lazy(model: _core.Model, spec: _core.TensorSpec, original: Any = None) -> LazyTensor | None:
    """None for a packed type, whose shape in PyTorch is not the stored one."""
    if spec.dtype not in DLPACK:
        return None
    return LazyTensor(
        model, spec.name, torch.Size(spec.shape), getattr(torch, spec.dtype), original
    )


def _stands_for(lazy: LazyTensor, original: Any) -> bool:
    """A PyTorch file may hold subclasses and other strides, which `Tensor.to` would keep."""
    if hasattr(original, "get_shape"):
        return bool(original.get_shape() == lazy.get_shape())
    return (
        type(original) is torch.Tensor
        and not original.requires_grad
        and (original.shape, original.dtype) == (lazy.shape, lazy.dtype)
        and original.stride() == torch.empty(lazy.shape, device="meta").stride()
    )


def _joined(tensors: Any, axis: int) -> LazyTensor | None:
    """None unless all are single slices of one stored tensor, in one type."""
    first: LazyTensor = tensors[0]
    for each in tensors:
        if not isinstance(each, LazyTensor) or len(each.parts) > 1:
            return None
        if (each.model, each.name, each.casts) != (first.model, first.name, first.casts):
            return None
    parts = tuple((each.parts[0][0], each.shape[axis]) for each in tensors)
    shape = list(first.shape)
    shape[axis] = sum(length for _, length in parts)
    return replace(first, shape=torch.Size(shape), parts=parts, axis=axis)


def _read_to_host(model: _core.Model, name: str, index: Any) -> torch.Tensor:
    selection = _core.Selection(model)
    selection.add(name, index)
    (tensor,), transfer = Loader(LoadOptions("cpu", "torch")).start(model, selection)
    transfer.wait()
    return tensor
