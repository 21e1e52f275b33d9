"""Gets tensors and parts of them from one file, by a mapping or by the engine."""

import functools
from collections.abc import Iterable
from typing import Any

from headrace._arguments import Path
from headrace._errors import ArgumentError, ArgumentTypeError, ChecksumError, OutOfRangeError
from headrace._memory.dtypes import DLPACK
from headrace._models.iterate import batches
from headrace._models.wanted import Form, Wanted, choose
from headrace.safetensors._contents import opened
from headrace.safetensors._errors import DamageError, SliceError, raising
from headrace.safetensors._mapping import Mapping
from headrace.safetensors._read_ahead import ReadAhead
from headrace.safetensors._target import Target

_HOST_READ_AHEAD = 256 << 20
_GPU_READ_AHEAD = 1 << 30


class Reader:
    """Threads may share one."""

    def __init__(self, path: Path, target: Target, may_map: bool) -> None:
        self._target = target
        # The original too is lazy only for PyTorch, and gives the other frameworks copies.
        is_lazy = may_map and target.is_host and target.is_torch
        with opened(path) as (contents, descriptor):
            self._mapping = Mapping(descriptor, contents.path) if is_lazy else None
        self.contents = contents
        self._start = functools.partial(target.start, contents.model)
        limit = 0 if is_lazy else _HOST_READ_AHEAD if target.is_host else _GPU_READ_AHEAD
        self._ahead = ReadAhead(contents.forms, self._start, target.circumstances, limit)
        self._checked: set[str] = set()  # Of the mapped tensors.

    def tensor(self, name: str) -> Any:
        if (mapped := self._mapped(name)) is not None:
            self._check([name])
            return mapped
        with raising(DamageError, instead_of=(ChecksumError,)):
            return self._ahead.take(name)

    def tensors(self) -> dict[str, Any]:
        forms = self.contents.forms
        tensors = {name: self._mapped(name) for name in forms}
        unmapped = {name: forms[name] for name, tensor in tensors.items() if tensor is None}
        self._check(name for name in forms if name not in unmapped)
        return tensors | self._load(unmapped) if unmapped else tensors

    def part(self, name: str, index: Any) -> Any:
        if (mapped := self._mapped(name)) is not None:
            part = mapped[index]
            if part.numel() >= mapped.numel():
                self._check([name])
            return part
        if isinstance(index, list) and not index:
            index = slice(0, 0)  # The original takes this one list for every framework.
        form = self._sliced(name, index)
        if form is None:
            return self.tensor(name)[index]
        stored = self.contents.form(name)
        if _is_whole(form, stored):
            return self.tensor(name)
        if self._target.has_strides and (step := _last_step(form, stored)) > 1:
            # The engine would move each element as a row of its own.
            *others, last = index if isinstance(index, tuple) else (index,)
            rows = self.part(name, (*others, slice(last.start, last.stop)))
            return self._target.framework.dense(rows[..., ::step])
        return self._load({name: form})[name]

    def stop_reading_ahead(self) -> None:
        self._ahead.stop()

    def _mapped(self, name: str) -> Any | None:
        form = self.contents.form(name)
        return self._mapping.tensor(form, self.contents.offsets[name]) if self._mapping else None

    def _check(self, names: Iterable[str]) -> None:
        """Reads mapped tensors that have checksums once, into memory that is then dropped.

        The caller still gets the mapping, so a model may be larger than memory.
        """
        model, forms = self.contents.model, self.contents.forms
        unchecked = {
            name: forms[name]
            for name in names
            if name not in self._checked and model.describe(name)[2]
        }
        for batch, _ in batches(unchecked, _HOST_READ_AHEAD):
            self._load(batch)
            self._checked.update(batch)

    def _sliced(self, name: str, index: Any) -> Form | None:
        """None for an index that is left to PyTorch, such as a list or a mask."""
        with raising(SliceError, instead_of=(ArgumentError, ArgumentTypeError, OutOfRangeError)):
            try:
                return choose(self.contents.model, [name], {name: index}, None, False)[name]
            except ArgumentTypeError:
                if self._target.is_torch:
                    return None
                raise

    def _load(self, wanted: Wanted) -> dict[str, Any]:
        tensors, transfer = self._start(wanted)
        with raising(DamageError, instead_of=(ChecksumError,)):
            transfer.wait()
        return dict(zip(wanted, tensors, strict=True))


def _is_whole(sliced: Form, stored: Form) -> bool:
    steps = (item[2] or 1 for item in sliced.slice if isinstance(item, tuple))
    return sliced.shape == stored.shape and all(step > 0 for step in steps)


def _last_step(sliced: Form, stored: Form) -> int:
    """The step on the last axis if the index ends with that, and its elements are whole bytes."""
    items = [item for item in sliced.slice if item is not None]
    reaches_last = ... in items or len(items) == len(stored.shape)
    last = sliced.slice[-1]
    if reaches_last and isinstance(last, tuple) and stored.dtype in DLPACK:
        return last[2] or 1
    return 1
