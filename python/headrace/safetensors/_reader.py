"""Gets tensors and parts of them from one file, by a mapping or by the engine."""

import functools
import operator
import sys
from collections.abc import Iterable
from typing import Any

from headrace import _core
from headrace._arguments import HOST, Path, device_number, text
from headrace._errors import (
    ArgumentError,
    ArgumentTypeError,
    ChecksumError,
    OutOfRangeError,
    UnsupportedError,
)
from headrace._io.transfer import Transfer
from headrace._memory.dtypes import DLPACK
from headrace._memory.frameworks import framework_named
from headrace._memory.frameworks.numpy import NumPy
from headrace._memory.frameworks.torch import Torch
from headrace._models.loader import Loader, LoadOptions
from headrace.safetensors._contents import opened
from headrace.safetensors._errors import DamageError, SafetensorError, SliceError, raising
from headrace.safetensors._mapping import Mapping
from headrace.safetensors._prefetch import PrefetchLoader
from headrace.safetensors._read_ahead import ReadAhead


class Reader:
    """Threads may share one."""

    def __init__(self, path: Path, framework: str, device: Any, may_map: bool) -> None:
        self._loader = loader = _loader_for(framework, device)
        self._framework = framework
        self._is_torch = isinstance(loader.framework, Torch)
        # The original too is lazy only for PyTorch, and gives the other frameworks copies.
        is_lazy = may_map and loader.device == HOST and self._is_torch
        with opened(path) as (contents, descriptor):
            is_lazy &= contents.model.format() == "safetensors"
            self._mapping = Mapping(descriptor, contents.path) if is_lazy else None
        self.contents = contents
        # These must not refer to the reader, or its file would stay open until a collection.
        self._ahead = ReadAhead(
            {name: spec.nbytes for name, spec in contents.specs.items()},
            lambda names: _start(loader, contents.model, _whole(contents.model, names)),
            functools.partial(_context_of, loader),
            0 if is_lazy else loader.read_ahead,
        )
        self._checked: set[str] = set()  # Of the mapped tensors.

    def tensor(self, name: str) -> Any:
        if (mapped := self._mapped(name)) is not None:
            self._check([name])
            return mapped
        with raising(DamageError, instead_of=(ChecksumError,)):
            return self._ahead.take(name)

    def tensors(self) -> dict[str, Any]:
        tensors = {name: self._mapped(name) for name in self.contents.specs}
        self._check(name for name, tensor in tensors.items() if tensor is not None)
        unmapped = [name for name, tensor in tensors.items() if tensor is None]
        return tensors | self._load(_whole(self.contents.model, unmapped)) if unmapped else tensors

    def part(self, name: str, index: Any) -> Any:
        if (mapped := self._mapped(name)) is not None:
            part = mapped[index]
            if part.numel() >= mapped.numel():
                self._check([name])
            return part
        if isinstance(index, list) and not index:
            index = slice(0, 0)  # The original takes this one list for every framework.
        selection = _core.Selection(self.contents.model)
        if (shape := self._add_part(selection, name, index)) is None:
            return self.tensor(name)[index]
        stored, items = self.contents.spec(name), index if isinstance(index, tuple) else (index,)
        if shape == stored.shape and all(_step(item) > 0 for item in items):
            return self.tensor(name)
        framework = self._loader.framework
        if isinstance(framework, Torch | NumPy) and (step := _last_step(items, stored)) > 1:
            # The engine would move each element as a row of its own.
            rows = self.part(name, (*items[:-1], slice(items[-1].start, items[-1].stop)))
            return framework.dense(rows[..., ::step])
        return self._load(selection)[name]

    def prefetch(self, plan: object, device: Any) -> PrefetchLoader:
        loader = self._loader if device is None else _loader_for(self._framework, device)
        return PrefetchLoader(self.contents, loader, plan)

    def stop_reading_ahead(self) -> None:
        self._ahead.stop()

    def _mapped(self, name: str) -> Any | None:
        spec = self.contents.spec(name)
        return self._mapping.tensor(spec) if self._mapping else None

    def _check(self, names: Iterable[str]) -> None:
        """Reads mapped tensors that have checksums once, into memory that is then dropped.

        The caller still gets the mapping, so a model may be larger than memory.
        """
        specs = self.contents.specs
        unchecked = [it for it in names if it not in self._checked and specs[it].has_checksum]
        for batch in _whole(self.contents.model, unchecked).split(self._loader.read_ahead):
            self._checked.update(self._load(batch))

    def _add_part(self, selection: _core.Selection, name: str, index: Any) -> object:
        """Gives its shape, or None for an index that is left to PyTorch, such as a list or mask."""
        with raising(SliceError, instead_of=(ArgumentError, ArgumentTypeError, OutOfRangeError)):
            try:
                return selection.add(name, index).shape
            except ArgumentTypeError:
                if self._is_torch:
                    return None
                raise

    def _load(self, selection: _core.Selection) -> dict[str, Any]:
        tensors, transfer = _start(self._loader, self.contents.model, selection)
        with raising(DamageError, instead_of=(ChecksumError,)):
            transfer.wait()
        return selection.by_name(tensors)


def _loader_for(framework: str, device: Any) -> Loader:
    with raising(SafetensorError, instead_of=(ArgumentError, UnsupportedError)):
        found = framework_named(text(framework, "framework"))
        # To the original, a bare "cuda" is the first GPU and not the current one.
        number = HOST if device is None else device_number(device, current_gpu=0)
        if not found.has_gpu:
            found.require_device(number)
    return Loader(LoadOptions("host" if number == HOST else number, framework))


def _whole(model: _core.Model, names: Iterable[str]) -> _core.Selection:
    """It has no aliases, since the original gives each name memory of its own."""
    selection = _core.Selection(model)
    for name in names:
        selection.add(name)
    return selection


def _start(
    loader: Loader, model: _core.Model, selection: _core.Selection
) -> tuple[list[Any], Transfer]:
    with raising(SafetensorError, instead_of=(UnsupportedError,)):
        return loader.start(model, selection)


def _context_of(loader: Loader) -> object:
    """What a new tensor is bound to: its allocator's stream, and inference mode."""
    is_torch = isinstance(loader.framework, Torch)
    return loader.stream, is_torch and sys.modules["torch"].is_inference_mode_enabled()


def _step(item: Any) -> int:
    return operator.index(item.step or 1) if isinstance(item, slice) else 1


def _last_step(items: tuple[Any, ...], stored: _core.TensorSpec) -> int:
    """The step on the last axis if the index ends with that, and its elements are whole bytes."""
    axes = [item for item in items if item is not None]
    reaches_last = any(item is ... for item in axes) or len(axes) == len(stored.shape)
    return _step(items[-1]) if reaches_last and stored.dtype in DLPACK else 1
