"""Reads what a rank needs of a model, straight into its tensors."""

import io
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    CheckpointException,
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    LoadPlan,
    LoadPlanner,
    Metadata,
    ReadItem,
    StorageReader,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from headrace import _core
from headrace._arguments import Path, Shape
from headrace._errors import ArgumentError, FileChangedError, UnsupportedError
from headrace._io.engine import Engine, core_engine
from headrace._io.options import load_options
from headrace._models.model import Model, Read
from headrace._models.structure import Decoder, UnbuildableError
from headrace.torch.checkpoint._items import Item, items_of
from headrace.torch.checkpoint._types import in_elements, torch_dtype, torch_shape


class _Needs(NamedTuple):
    """What the coordinator learns of a rank. The numbers are those of stored tensors."""

    fingerprint: int
    whole: set[int]
    """Those that it checks by reading them."""
    partial: dict[int, int]
    """Those of which it reads too little for that, with their sizes."""


class Reader(StorageReader):  # type: ignore[misc]
    """For `dcp.load`, on any number of ranks. It runs no code from the files.

    It takes what a `Writer` has saved, a folder of PyTorch's own writer, and any model or
    checkpoint that `headrace.load` takes. A value of a foreign class is an error that names its
    key, but only if it is asked for. Tensors within values, such as in a tuple, come on the host.

    Args:
        path: A folder, a file or a URL. PyTorch's `checkpoint_id` takes its place.
        verify: Checks the stored checksums. If no rank needs all of an uncompressed part, one rank
            reads that part once more to check it.
        casting: As in `headrace.load`, for tensors of other types than the stored ones.
        cache: What to do about the page cache: "auto", "keep" or "bypass".
        engine: By default `default_engine()`.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        verify: bool = True,
        casting: str = "checked",
        cache: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        load_options(None, None, cache, verify, casting)
        self._path = path
        self._verify, self._casting, self._cache, self._engine = verify, casting, cache, engine
        self._model: Model
        self._items: dict[str, Item] = {}
        self._failure: Exception | None = None

    def reset(self, checkpoint_id: Path | None = None) -> None:
        if checkpoint_id is not None:
            self._path = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return True

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # `dcp.load` drops any `Exception` from here, and asks once more with its rank. If that
        # worked, this rank alone would leave out a collective, and all would hang.
        failure, self._failure = self._failure, None
        if failure is not None and "rank" in kwargs:
            failures = {kwargs["rank"]: (failure, traceback.StackSummary())}
            raise CheckpointException("read_metadata", failures) from failure
        try:
            return self._open()
        except Exception as error:
            self._failure = error
            raise

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        core = self._model._open()
        boxes = [self._box_of(item) for item in plan.items if item.type == LoadItemType.TENSOR]
        whole, partial = _core.parts_reached(core, boxes if self._verify else [])
        return replace(plan, storage_data=_Needs(_core.fingerprint(core), whole, partial))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        needs: list[_Needs] = [plan.storage_data for plan in plans]
        if len({each.fingerprint for each in needs}) > 1:
            raise FileChangedError(
                f"cannot load {str(self._path)!r}: the ranks see different checkpoints. Give all "
                "the same one, and load it when no save to it is under way."
            )
        return [
            replace(plan, storage_data=checks)
            for plan, checks in zip(plans, _share_checks(needs), strict=True)
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        with self._model as model, torch.no_grad():
            tensors = [item for item in plan.items if item.type == LoadItemType.TENSOR]
            values = [
                (item, self._encode(item.storage_index.fqn))
                for item in plan.items
                if item.type == LoadItemType.BYTE_IO
            ]
            for batch in [tensors] if _resolves_in_place(planner) else zip(tensors):
                self._read(batch, planner)
            _core.check_stored(model._open(), plan.storage_data, core_engine(self._engine))
        for item, archive in values:
            planner.load_bytes(item, archive)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _open(self) -> Metadata:
        """Each tensor is offered as one chunk, since a read finds its own way among the parts."""
        if self._path is None:
            raise ArgumentError("the Reader has no path. Give it one, or give a checkpoint_id.")
        self._model = Model(self._path, engine=self._engine)
        self._items = items_of(self._model)
        core = self._model._open()
        entries = {}
        for name, item in self._items.items():
            if item.tensor is None:
                entries[name] = BytesStorageMetadata()
            elif (dtype := torch_dtype(spec := core.at(item.tensor))) is not None:
                size = torch_shape(spec)
                chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
                entries[name] = TensorStorageMetadata(TensorProperties(dtype), size, [chunk])
        return Metadata(entries, planner_data={name: self._items[name].keys for name in entries})

    def _box_of(self, item: ReadItem) -> tuple[str, Shape, Shape]:
        """The stored name, and the offset and shape of what is read."""
        name = self._items[item.storage_index.fqn].node["tensor"]
        dtype = torch_dtype(self._model._open().at(name))
        return name, in_elements(item.storage_offsets, dtype), in_elements(item.lengths, dtype)

    def _read(self, items: Sequence[ReadItem], planner: LoadPlanner) -> None:
        targets = [planner.resolve_tensor(item).detach() for item in items]
        reads = {}  # Tied tensors are one memory, which is filled once.
        for item, target in zip(items, targets, strict=True):
            name, offset, shape = self._box_of(item)
            index = tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))
            memory = target.data_ptr(), target.shape, target.stride(), target.dtype
            reads[memory] = Read(name, index=index, into=target)
        self._model.read(
            reads.values(), casting=self._casting, verify=self._verify, cache=self._cache
        )
        for item, target in zip(items, targets, strict=True):
            planner.commit_tensor(item, target)

    def _encode(self, name: str) -> io.BytesIO:
        """The planner unpickles whatever it gets, so it gets only a pickle of plain values."""

        def load(tensor: str) -> Any:
            return self._model.load(names=[tensor], framework="torch", verify=self._verify)[tensor]

        keys, node = self._items[name]
        try:
            value = Decoder(load).decode(node, keys)
        except UnbuildableError as error:
            raise UnsupportedError(
                f"cannot load {name!r} of {str(self._path)!r}: {error}. Leave it out of the state "
                "dict."
            ) from None
        archive = io.BytesIO()
        torch.save(value, archive)
        archive.seek(0)
        return archive


def _resolves_in_place(planner: LoadPlanner) -> bool:
    """Any other planner may hand out one buffer again and again, or a new one for each item."""
    kind = type(planner)
    return getattr(planner, "supports_batched_resolve", False) or all(
        getattr(kind, method) is getattr(DefaultLoadPlanner, method)
        for method in ("resolve_tensor", "commit_tensor")
    )


def _share_checks(needs: Sequence[_Needs]) -> Iterable[list[int]]:
    """Gives each stored tensor that no rank reads whole to the least busy of those that read it."""
    checked = set().union(*(each.whole for each in needs))
    readers: dict[int, list[int]] = {}
    for rank, each in enumerate(needs):
        for number in each.partial.keys() - checked:
            readers.setdefault(number, []).append(rank)
    shares: list[list[int]] = [[] for _ in needs]
    sizes = [0] * len(needs)
    for number, ranks in sorted(readers.items()):
        rank = min(ranks, key=sizes.__getitem__)
        shares[rank].append(number)
        sizes[rank] += needs[rank].partial[number]
    return shares
