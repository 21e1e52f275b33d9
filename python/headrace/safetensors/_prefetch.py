"""The loader that `safe_open.prefetch` gives."""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from headrace import _core
from headrace._arguments import HOST, wrong_type
from headrace._arrays.read_ahead import abandon
from headrace._errors import ArgumentError, CancelledError, ChecksumError, UnsupportedError
from headrace._io.transfer import Transfer
from headrace._memory.frameworks.torch import Torch
from headrace._models.loader import Loader
from headrace.safetensors._contents import Contents
from headrace.safetensors._errors import DamageError, SafetensorError, raising

if TYPE_CHECKING:
    from typing_extensions import Self

_BATCH_BYTES = 128 << 20
"""A tensor is ready when its whole transfer is, so each transfer is kept short."""


class PrefetchLoader:
    """Tensors that are loading in the background. Each is handed out once. Threads may share one.

    They are ready for any stream. The loader outlives its file's `with` block, and dropping it
    closes it.
    """

    def __init__(self, contents: Contents, loader: Loader, plan: object) -> None:
        self._lock = threading.Lock()
        self._untaken: dict[str, tuple[Any, Transfer]] = {}
        self._is_closed = False
        self._loader = loader
        indices = _indices_of(contents, plan)
        self._names = dict.fromkeys(indices)
        selection = _core.Selection(contents.model)
        try:
            with raising(SafetensorError, instead_of=(ArgumentError, UnsupportedError)):
                for name, index in indices.items():
                    selection.add(name, index)
                for batch in selection.split(_BATCH_BYTES):
                    tensors, transfer = loader.start(contents.model, batch)
                    for name, tensor in batch.by_name(tensors).items():
                        self._untaken[name] = tensor, transfer
        except BaseException:
            self.close()
            raise

    def names(self) -> list[str]:
        """Those of the plan, taken or not, in the order of the file."""
        return list(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def take(self, name: str) -> Any:
        """Waits until the tensor has arrived."""
        if name not in self._names:
            raise SafetensorError(f"{name!r} is not in the prefetch plan")
        if (tensor := self._take(name)) is None:
            raise SafetensorError(f"{name!r} was already delivered: each tensor is taken once")
        return tensor

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """The names and tensors that are not yet taken, in the order of the file."""
        for name in self._names:
            if (tensor := self._take(name)) is not None:
                yield name, tensor

    def close(self) -> None:
        """Stops the load, and frees the tensors that are not yet taken."""
        with self._lock:
            self._is_closed = True
            untaken, self._untaken = self._untaken, {}
        abandon({transfer for _, transfer in untaken.values()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _take(self, name: str) -> Any | None:
        """None if it is taken already."""
        with self._lock:
            if self._is_closed:
                raise SafetensorError("the prefetch loader is closed")
            if name not in self._untaken:
                return None
            tensor, transfer = self._untaken.pop(name)
        with (
            raising(SafetensorError, instead_of=(CancelledError,)),
            raising(DamageError, instead_of=(ChecksumError,)),
        ):
            transfer.wait()
        device = self._loader.device
        if isinstance(self._loader.framework, Torch) and device != HOST:
            # Otherwise the allocator could reuse the memory while the taker's stream reads it.
            tensor.record_stream(sys.modules["torch"].cuda.current_stream(device))
        return tensor


def _indices_of(contents: Contents, plan: object) -> dict[str, Any]:
    """In the order of the file."""
    if plan is None:
        return dict.fromkeys(contents.specs, ())
    if not isinstance(plan, Mapping):
        raise wrong_type("the prefetch plan", "a dict", plan)
    if not plan:
        raise SafetensorError("the prefetch plan selects no tensors")
    if not all(isinstance(name, str) for name in plan):
        raise SafetensorError("the keys of a prefetch plan must be the names of tensors")
    indices = {name: _rows_of(contents.spec(name), rows) for name, rows in plan.items()}
    return {name: indices[name] for name in contents.specs if name in indices}


def _rows_of(spec: _core.TensorSpec, rows: object) -> Any:
    """Unlike Python, the original refuses bounds that lie outside the rows."""
    if rows is None:
        return ()
    if not isinstance(rows, slice) or rows.step not in (None, 1):
        fault = "it must be None, or a slice with a step of 1"
    elif not spec.shape:
        fault = "the tensor is 0-d"
    elif not all(it is None or hasattr(it, "__index__") for it in (rows.start, rows.stop)):
        fault = "its bounds must be integers or None"
    elif any(abs(operator.index(it or 0)) > spec.shape[0] for it in (rows.start, rows.stop)):
        fault = f"it is out of range for {spec.shape[0]} rows"
    else:
        return rows
    raise SafetensorError(f"cannot prefetch {rows!r} of {spec.name!r}: {fault}")
