"""Runs a model's own `load_weights`, and turns its copies into reads. Nothing here needs vLLM.

That code takes each stored tensor, narrows it to its rank's part, and copies the part into a
parameter. It runs once, on real host tensors, while a `Plan` watches its calls of PyTorch:

- A view of a stored tensor is followed.
- A copy from such a view becomes a read, which waits so that all can be one transfer.
- Any other call first gets the values that it would have had: the waiting reads are done if it
  touches their memory, and a stored tensor is read to the host if it is not a mapped one.

So the plan needs to know nothing about models, only which of PyTorch's calls read no values.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from headrace import ArgumentError, Engine, Model, Read, UnsupportedError, default_engine
from headrace._memory.frameworks.torch import on_huge_pages
from headrace.vllm._slices import read_for_copy

Weights = Iterator[tuple[str, Any]]

_Tensor = torch.Tensor

_PROPERTIES = """
    T data device dtype grad_fn is_cpu is_cuda is_meta itemsize layout mT nbytes ndim requires_grad
    shape
"""
_METHODS = """
    __len__ chunk detach dim element_size is_contiguous is_floating_point narrow ndimension numel
    permute select size split squeeze stride t transpose unbind unflatten unsqueeze view
"""
_VIEW_OR_COPY = {_Tensor.__getitem__, _Tensor.contiguous, _Tensor.reshape, _Tensor.to}
_MAY_READ_NO_VALUES = _VIEW_OR_COPY | {
    *(getattr(_Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(_Tensor, name) for name in _METHODS.split()),
    *(torch.chunk, torch.narrow, torch.split, torch.squeeze, torch.transpose, torch.unsqueeze),
}

_SCALAR_BYTES = 64
"""Quantised models have thousands of such tensors, whose values their loaders look at."""


class Plan(TorchFunctionMode):  # type: ignore[misc]
    """Watches the calls in its `with` block. At the end, all reads are done and all tensors plain.

    An extension that takes a tensor's memory without any call of PyTorch's cannot be seen. Where
    one may run on a parameter, give `may_wait=False`, and each read is done at once.
    """

    def __init__(self, may_wait: bool) -> None:
        super().__init__()
        self._may_wait = may_wait
        self._models = ExitStack()
        self._waiting: list[tuple[Model, Read]] = []
        self._destinations: set[int | None] = set()
        self._stored: weakref.WeakSet[_Stored] = weakref.WeakSet()

    def open(self, path: str | list[str]) -> Model:
        """A model that closes with the plan. So does its engine, which frees its GPU memory."""
        usual = default_engine()
        engine = Engine(
            threads=usual.threads,
            staging_limit=usual.staging_limit,
            route=usual.route,
            cache=usual.cache,
        )
        return self._models.enter_context(Model(path, engine=engine))

    def mapped(self, model: Model, weights: Weights, prefix: str = "") -> Weights:
        """The same weights, which hold the model's tensors under `prefix` and their names."""
        while True:
            # Watching the calls that map a tensor would take longer than making them.
            with torch._C.DisableTorchFunction():
                if (weight := next(weights, None)) is None:
                    return
                name, tensor = weight
                stored_name = name.removeprefix(prefix)
                info = model.tensors.get(stored_name)
                if info and (info.shape, _dtype(info.dtype)) == (tensor.shape, tensor.dtype):
                    tensor = self._watch(_Stored(model, stored_name, tensor, has_values=True))
            yield name, tensor

    def unread(self, model: Model, names: Iterable[str]) -> Weights:
        """The names, with tensors whose memory stays untouched until their values are needed."""
        infos = {name: model.tensors[name] for name in names}
        scalars = [name for name, info in infos.items() if info.nbytes <= _SCALAR_BYTES]
        ready = model.load(names=scalars, framework="torch") if scalars else {}
        for name, info in infos.items():
            if name in ready:
                yield name, ready.pop(name)
            elif (dtype := _dtype(info.dtype)) is None:
                yield name, model.load(names=[name], framework="torch")[name]
            else:
                whole = torch.empty(info.shape, dtype=dtype, device="cpu")
                yield name, self._watch(_Stored(model, name, whole, has_values=False))

    def finish_reads(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._destinations.clear()
        with torch._C.DisableTorchFunction():
            # Earlier writes to the same memory may be queued on any stream.
            for gpu in {read.into.device for _, read in waiting if read.into.is_cuda}:
                torch.cuda.synchronize(gpu)
            for model, group in itertools.groupby(waiting, lambda each: each[0]):
                _read_in_order(model, [read for _, read in group])

    def __exit__(self, kind: type | None, *details: object) -> None:
        super().__exit__(kind, *details)
        with self._models:
            if kind is None:
                self.finish_reads()
                for stored in list(self._stored):  # The model has kept these.
                    stored.hand_over()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors_in((*args, *kwargs.values()))
        stored = _stored_of(tensors[-1]) if tensors else None
        if function is _Tensor.copy_ and stored:
            with torch._C.DisableTorchFunctionSubclass():
                if args[0].is_meta:  # That is how vLLM counts elements before it reloads a layer.
                    return function(*args, **kwargs)
                if self._plan_copy(args[0], tensors[-1], stored):
                    return args[0]
        if len(tensors) == 1 and function in _MAY_READ_NO_VALUES:
            (tensor,) = tensors
            if stored:
                with torch._C.DisableTorchFunctionSubclass():
                    result = function(*args, **kwargs)
                if not _has_copied(function, tensor, result):
                    for view in _tensors_in([result]):
                        stored.follow(view)
                    return result
                is_complete = stored.has_values
            else:
                result = function(*args, **kwargs)
                is_complete = not (_has_copied(function, tensor, result) and self._awaits(tensor))
            if is_complete:
                return result
            del result  # It is a copy of values that have not arrived.
        _hand_over(tensors)
        if any(map(self._awaits, tensors)):
            self.finish_reads()
        return function(*args, **kwargs)

    def _awaits(self, tensor: Any) -> bool:
        return bool(self._waiting) and _memory_of(tensor) in self._destinations

    def _watch(self, stored: _Stored) -> Any:
        self._stored.add(stored)
        return stored.follow(stored.whole.detach())

    def _plan_copy(self, destination: Any, view: Any, stored: _Stored) -> bool:
        # vLLM has dispatch modes that count or rewrite copies, and those must see this one.
        if stored.may_have_changed or torch._C._len_torch_dispatch_stack():
            return False
        read = read_for_copy(destination, view, stored.name, stored.whole)
        if read is None:
            return False
        self._waiting.append((stored.model, read))
        self._destinations |= {_memory_of(destination), None}
        if not self._may_wait:
            self.finish_reads()
        return True


class _Stored:
    """A tensor of a file, the host memory that stands for it, and the views of that memory."""

    def __init__(self, model: Model, name: str, whole: Any, has_values: bool) -> None:
        self.model, self.name, self.whole = model, name, whole
        self.has_values = has_values
        self.may_have_changed = False
        self._views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def follow(self, view: Any) -> Any:
        with self._lock:
            view.stored, view.__class__ = self, _Weight
            self._views[id(view)] = view
        return view

    def hand_over(self) -> None:
        """Fills the memory and makes plain tensors of its views, for code that may use it."""
        with self._lock, torch._C.DisableTorchFunction():
            self.may_have_changed = True
            if not self.has_values:
                self.model.read([Read(self.name, into=on_huge_pages(self.whole))])
                self.has_values = True
            for view in list(self._views.values()):
                view.__class__ = _Tensor
                del view.stored
            self._views.clear()


class _Weight(_Tensor):  # type: ignore[misc, valid-type]
    """A view of the stored tensor that its attribute `stored` gives."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """A plan sees only the calls of its own thread. Those of other threads come here."""
        kwargs = kwargs or {}
        _hand_over(_tensors_in((*args, *kwargs.values())))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


def _stored_of(tensor: Any) -> _Stored | None:
    # Another thread may hand the tensor over at any moment.
    return getattr(tensor, "stored", None) if isinstance(tensor, _Weight) else None


def _hand_over(tensors: Iterable[Any]) -> None:
    for stored in filter(None, map(_stored_of, tensors)):
        stored.hand_over()


def _read_in_order(model: Model, reads: list[Read]) -> None:
    """One transfer refuses reads that overlap, before any byte moves. The later one must win."""
    try:
        model.read(reads, casting="unsafe")
    except (ArgumentError, UnsupportedError):
        if len(reads) > 1:
            _read_in_order(model, reads[: len(reads) // 2])
            _read_in_order(model, reads[len(reads) // 2 :])
        else:  # The destination is one that only PyTorch can fill.
            (read,) = reads
            read.into.copy_(model.load(names=[read.name], framework="torch")[read.name][read.index])


def _tensors_in(values: Iterable[Any]) -> list[Any]:
    tensors = []
    for value in values:
        if isinstance(value, _Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            tensors += _tensors_in(value)
        elif isinstance(value, slice):
            tensors += _tensors_in((value.start, value.stop, value.step))
    return tensors


def _has_copied(function: Callable[..., Any], tensor: Any, result: Any) -> bool:
    if function not in _VIEW_OR_COPY:
        return False
    memory = _memory_of(tensor)
    return memory is None or memory != _memory_of(result)


def _memory_of(tensor: Any) -> int | None:
    """None for a tensor that has no memory of its own, and so may wrap any other's."""
    try:
        with torch._C.DisableTorchFunctionSubclass():
            return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return None


def _dtype(name: str) -> Any:
    """None where PyTorch counts the elements differently, as for float4, or lacks the type."""
    return getattr(torch, name, None)
