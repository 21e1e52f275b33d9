"""Aligned batches of some arrays' rows, for a training loop."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace import _arguments, _core
from headrace._arguments import natural, wrong_type
from headrace._arrays.read_ahead import Read, read_ahead
from headrace._arrays.stored_array import StoredArray, open_array
from headrace._core import TensorSpec
from headrace._errors import ArgumentError
from headrace._io.transfer import Transfer
from headrace._memory.dtypes import dtype_name, family_of
from headrace._models.loader import Loader, LoadOptions


def batches(
    arrays: Any,
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    rank: int = 0,
    ranks: int = 1,
    drop_last: bool = False,
    device: Any = None,
    framework: str | None = None,
    dtype: Any = None,
    casting: str = "checked",
    with_rows: bool = False,
    read_ahead: int | str = "256MiB",
    shuffle_window: int | str = "256MiB",
    verify: bool = True,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
) -> "Batches":
    """Gives a loader, each pass over which is one epoch. It reads ahead on the engine's threads.

    Each batch is complete, is in C order and owns its memory. As with `chunks`, it may be kept, or
    dropped as soon as the work on it is queued on the stream. An error may come some batches early.

    Args:
        arrays: An array from `open_array` or its path, or a dict, list or tuple of them, all of one
            length. A batch has the same structure, with the same rows of each.
        batch_size: The rows in a batch of one rank.
        shuffle: Gives the rows in an order that depends only on `seed`, the epoch, and how the
            arrays are cut into chunks. Call `set_epoch` for a new order.
        seed: It must be the same on all ranks.
        rank: Which part of each epoch to take.
        ranks: How many parts there are. All have equally many batches. For that, the last batches
            may be smaller, though never empty. Where that cannot be, `drop_last` is needed.
        drop_last: Gives only full batches, and leaves out the rows at the end of the epoch's order.
        device: As in `load`, like `framework`, `casting`, `verify`, `route` and `cache`.
        dtype: Casts on the way. A dict or list has a type for each array, or None. Of several
            arrays, a single type casts those of its kind: the floats, the integers or the complex.
        with_rows: Yields `(rows, batch)`, where `rows` lists the numbers of the batch's rows.
        read_ahead: The most bytes in batches that have not been yielded. It always allows two.
        shuffle_window: For Zarr and chunked HDF5 arrays larger than this: the most decoded bytes
            of chunks whose rows are mixed. It changes the order. Up to four times as much is kept
            in host memory for each array.
        stream: Where the batches are used. By default the framework's current stream.
    """
    items, pack = _taken_apart(arrays)
    stored = [_opened(item) for item in items]
    settings = {
        "batch_size": natural(batch_size, "batch_size"),
        "shuffle": bool(shuffle),
        "ranks": natural(ranks, "ranks"),
        "drop_last": bool(drop_last),
    }
    plan = _core.BatchPlan(
        [array._core for array in stored],
        _casts(dtype, arrays, stored),
        rank=natural(rank, "rank"),
        read_ahead=_arguments.size(read_ahead, "read_ahead"),
        shuffle_window=_arguments.size(shuffle_window, "shuffle_window"),
        **settings,  # type: ignore[arg-type]
    )
    options = LoadOptions(
        device, framework, casting=casting, verify=verify, stream=stream, route=route, cache=cache
    )
    loader = Loader(options)
    for number in range(len(stored)):
        loader.require_type(plan.spec(number, 0))
    source = _Source(plan, loader, len(stored), pack, bool(with_rows), bool(verify))
    fixed = {**settings, "rows": len(stored[0]), "window": plan.window()}
    return Batches(source, natural(seed, "seed", 2**64), fixed)


def _taken_apart(arrays: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The arrays, and a function that gives their tensors the same structure."""
    if isinstance(arrays, Mapping):
        keys = list(arrays)
        return list(arrays.values()), lambda tensors: dict(zip(keys, tensors, strict=True))
    if isinstance(arrays, list | tuple):
        return list(arrays), list if isinstance(arrays, list) else tuple
    return [arrays], lambda tensors: tensors[0]


def _opened(array: Any) -> StoredArray:
    if isinstance(array, str | bytes | os.PathLike):
        return open_array(array)
    if not isinstance(array, StoredArray):
        raise wrong_type("each of the arrays", "a path or come from open_array", array)
    return array


def _casts(dtype: Any, arrays: Any, stored: list[StoredArray]) -> list[str | None]:
    if isinstance(dtype, Mapping):
        keys = list(arrays) if isinstance(arrays, Mapping) else []
        for key in dtype:
            if key not in keys:
                raise ArgumentError(f"dtype= has the key {key!r}, which names none of the arrays")
        dtype = [dtype.get(key) for key in keys]
    if isinstance(dtype, list | tuple):
        return [None if each is None else dtype_name(each) for each in dtype]
    name = None if dtype is None else dtype_name(dtype)
    if name is None or len(stored) < 2:
        return [name] * len(stored)
    # A cast of all to a narrow float would round the labels.
    casts = [name if array.dtype in family_of(name) else None for array in stored]
    if not any(casts):
        raise ArgumentError(
            f"no array is of the kind of {name}. Give dtype= a type for each array."
        )
    return casts


class Batches:
    """A loader, from `batches`. Its length is the number of this rank's batches in an epoch.

    A pass starts at the first batch of the current epoch, or where `load_state_dict` has put it.
    """

    def __init__(self, source: "_Source", seed: int, settings: dict[str, Any]) -> None:
        self._source = source
        self._settings = settings
        self._seed = seed
        self._position = _Position(0)
        self._resumes = False

    @property
    def epoch(self) -> int:
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. A state that was loaded for this epoch stays."""
        if natural(epoch, "epoch") != self.epoch or not self._resumes:
            self._position, self._resumes = _Position(natural(epoch, "epoch")), False

    def state_dict(self) -> dict[str, Any]:
        """Where the latest pass is, in plain values. It is the same on all ranks."""
        position = {"seed": self._seed, "epoch": self.epoch, "batch": self._position.batch}
        return position | self._settings | {"window": list(self._settings["window"])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from there, with that seed and epoch.

        It raises `ArgumentError` if the state is of other settings, which give other batches.
        """
        if not isinstance(state, Mapping):
            raise wrong_type("the state", "a dict from state_dict", state)
        if missing := self.state_dict().keys() - state.keys():
            raise ArgumentError(f"the state has no {min(missing)!r}. Give one from state_dict.")
        for key, value in self._settings.items():
            if state[key] != value:
                raise ArgumentError(
                    f"cannot resume: the state has {key}={state[key]}, but this loader {value}. "
                    "Use the same arrays and options, or start an epoch with set_epoch."
                )
        batch = natural(state["batch"], "the state's batch", len(self) + 1)
        seed, epoch = natural(state["seed"], "seed", 2**64), natural(state["epoch"], "epoch")
        self._seed, self._position, self._resumes = seed, _Position(epoch, batch), True

    def __len__(self) -> int:
        return self._source.plan.size()

    def __iter__(self) -> Generator[Any, None, None]:
        first = self._position.batch if self._resumes else 0
        self._position, self._resumes = _Position(self.epoch, first), False
        return self._source.iterate(self._seed, self._position)


@dataclass
class _Position:
    """Each pass counts in its own, so that one which was left behind cannot change the state."""

    epoch: int
    batch: int = 0


class _Batch(NamedTuple):
    rows: list[int] | None
    specs: list[TensorSpec]
    tensors: list[Any]
    stream: _arguments.Stream | None
    """The stream that its memory was allocated for."""


class _Source(NamedTuple):
    plan: _core.BatchPlan
    loader: Loader
    arrays: int
    pack: Callable[[list[Any]], Any]
    with_rows: bool
    verify: bool

    def iterate(self, seed: int, position: _Position) -> Generator[Any, None, None]:
        plan, loader = self.plan, self.loader
        epoch = _core.EpochReads(plan, seed, position.epoch, self.verify)
        recyclers = [_core.Recycler(plan.batches_in_flight() + 1) for _ in range(self.arrays)]

        def reads(first: int) -> Iterator[Read[_Batch]]:
            while count := plan.group_from(first):
                yield [1] * count, functools.partial(self._start, epoch, first, count, recyclers)
                first += count

        def for_user(batch: _Batch) -> Any:
            tensors = batch.tensors
            # Once dropped, they would go back to the stream that was current when their read began,
            # with no regard for the kernels on this one.
            if batch.stream != loader.stream:
                tensors = list(map(loader.copy_of, tensors, batch.specs, recyclers))
            position.batch += 1
            return (batch.rows, self.pack(tensors)) if self.with_rows else self.pack(tensors)

        try:
            ready = read_ahead(reads(position.batch), plan.batches_in_flight() - 1)
            with contextlib.closing(ready):
                # Unlike a loop, `map` keeps no reference, so the caller can free a batch at once.
                yield from map(for_user, ready)
        finally:
            for recycler in recyclers:
                recycler.close()

    # The memory may be that of a dropped batch which kernels still read. They were queued before
    # this call, so the transfer starts after them.
    def _start(
        self, epoch: _core.EpochReads, first: int, count: int, recyclers: list[_core.Recycler]
    ) -> tuple[list[_Batch], Transfer]:
        plan, loader = self.plan, self.loader
        group: list[_Batch] = []
        stream, address_of = loader.stream, loader.framework.address_of
        regions: list[list[tuple[int, int]]] = [[] for _ in recyclers]
        for size, alike in itertools.groupby(range(first, first + count), plan.rows_in):
            numbers = list(alike)
            specs = [plan.spec(array, size) for array in range(self.arrays)]
            by_array = []
            for spec, recycler, of_array in zip(specs, recyclers, regions, strict=True):
                by_array.append(loader.new_tensors(spec, recycler, len(numbers)))
                of_array += zip(map(address_of, by_array[-1]), itertools.repeat(spec.nbytes))
            for number, *tensors in zip(numbers, *by_array, strict=True):
                rows = epoch.rows_of(number, 1) if self.with_rows else None
                group.append(_Batch(rows, specs, tensors, stream))
        return group, Transfer(epoch.read(first, regions, loader.options(), tuple(group)))
