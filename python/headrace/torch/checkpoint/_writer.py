"""Writes each rank's shards as they lie, and commits them together."""

import io
import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter, WriteItem
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from headrace import _core
from headrace._arguments import HOST, Path, Shape, path_bytes
from headrace._errors import ArgumentError, UnsupportedError
from headrace._io.engine import Engine, core_engine
from headrace._io.options import core_options, stream_for
from headrace._io.transfer import finished
from headrace._memory import buffers
from headrace._memory.view import View
from headrace._models.save import user_metadata, write_of
from headrace._models.structure import Survey
from headrace.torch.checkpoint._snapshot import snapshot_of
from headrace.torch.checkpoint._types import in_elements, torch_dtype, torch_shape


class _Value(NamedTuple):
    """An item that is no tensor."""

    node: str
    """Its JSON."""
    shapes: dict[str, Shape]
    """Of the tensors within it."""


class _Written(NamedTuple):
    """What the coordinator learns of an item."""

    value: _Value | None
    shards: list[str]
    """All the files of its rank, if it is the rank's first item."""


class Writer(StorageWriter, AsyncStager):  # type: ignore[misc]
    """For `dcp.save` and `dcp.async_save`. It saves atomically and durably, with checksums.

    No tensor is gathered, and no pickle is stored. A value that `headrace.load` could not rebuild
    from a PyTorch file is an error that names its key. Let one save to a folder end before the next
    begins.

    Under `dcp.async_save` the call returns once this rank's tensors are copied to host memory. That
    is pinned if they are on a GPU, and is kept for the next save until `free_snapshot_memory`.

    Args:
        path: A folder that all ranks see. It is made if need be, and keeps all but its previous
            weights. PyTorch's `checkpoint_id` takes its place.
        compress: Stores the tensors in `.hrz` files, without loss.
        metadata: Strings for the header. Those of the coordinator count.
        cache: "keep" leaves the files in the page cache.
        engine: By default `default_engine()`.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        compress: bool = False,
        metadata: Mapping[str, str] | None = None,
        cache: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        core_options(None, None, cache)
        self._path = b""
        self._compress = bool(compress)
        self._metadata = user_metadata(metadata)
        self._cache = cache
        self._engine = engine
        self.reset(path)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        if checkpoint_id is not None:  # The working folder may change before a background save.
            folder = os.fsdecode(_core.local_path(path_bytes(checkpoint_id)))
            self._path = os.fsencode(pathlib.Path(folder).absolute()) if folder else b""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        path = path_bytes(checkpoint_id)
        return path.startswith(b"file://") or not _core.is_url(path)

    @property
    def should_synchronize_after_execute(self) -> bool:
        return False

    def stage(self, state_dict: Mapping[str, Any]) -> Any:
        return snapshot_of(state_dict, self._engine)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not self._path:
            raise ArgumentError("the Writer has no path. Give it one, or give a checkpoint_id.")
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError(
                "with use_collectives=False, no rank knows when all have written, so none could "
                "commit. Leave it on."
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    # The plans stay as they are, since a planner that caches them would hand out stale additions.
    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        _core.begin_staged_save(self._path, self._compress)
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        views: list[tuple[str, View]] = []
        items = []
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                value, own = self._decode(item.index.fqn, data)
            else:
                value, own = None, dict([_part_of(item, data)])
            views += own.items()
            items.append((item.index, sum(view.nbytes for view in own.values()), value))
        shards = self._write(views)
        done: Future[list[WriteResult]] = Future()
        done.set_result(
            [
                WriteResult(index, size, _Written(value, [] if number else shards))
                for number, (index, size, value) in enumerate(items)
            ]
        )
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        written = [(it.index.fqn, it.storage_data) for of_rank in results for it in of_rank]
        values = {name: it.value for name, it in written if it.value}
        entries = metadata.state_dict_metadata
        places = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        shapes: list[tuple[str, Shape]] = []
        items: list[tuple[str, tuple[str | int, ...], str | None]] = []
        # The places have the state dict's order, which the sharing of replicas has not disturbed.
        for name in filter(entries.__contains__, {**places, **entries}):
            keys, entry = _keys_from(places.get(name)), entries[name]
            if isinstance(entry, TensorStorageMetadata):
                shapes.append((name, in_elements(entry.size, entry.properties.dtype)))
                items.append((name, keys, None))
            else:
                _require_loadable(name, keys, values[name])
                shapes += values[name].shapes.items()
                items.append((name, keys, values[name].node))
        _core.commit_staged_save(
            self._path,
            [shard for _, it in written for shard in it.shards],
            shapes,
            items,
            self._compress,
            self._metadata,
            core_engine(self._engine),
        )

    def _decode(self, name: str, archive: io.BytesIO) -> tuple[_Value, dict[str, View]]:
        """Takes apart what the planner has pickled, without unpickling it."""
        content = bytearray(archive.getbuffer())
        node, tensors = _core.describe_item(buffers.source(content).region, name, self._path)
        views = {}
        for spec, strides in tensors:
            shape, dtype = torch_shape(spec), torch_dtype(spec)
            tensor = torch.empty(shape, dtype=dtype)
            if spec.nbytes:
                count = (len(content) - spec.offset) // tensor.element_size()
                rest = torch.frombuffer(content, dtype=dtype, count=count, offset=spec.offset)
                tensor = rest.as_strided(shape, strides or tensor.stride())
            views[spec.name] = buffers.values(tensor, f"the tensor {spec.name!r}")
        return _Value(node, {name: view.shape for name, view in views.items()}), views

    def _write(self, views: list[tuple[str, View]]) -> list[str]:
        # The thread of a background save has no current GPU, so its snapshot names no stream.
        stream = stream_for([view for _, view in views if view.device != HOST], None)
        shards, report = _core.stage_shards(
            self._path,
            [write_of(name, view) for name, view in views],
            self._compress,
            core_options(stream, None, self._cache),
            core_engine(self._engine),
        )
        finished(report)
        return list(shards)


def _part_of(item: WriteItem, tensor: torch.Tensor) -> tuple[str, View]:
    """Its stored name and its memory."""
    name, data = item.index.fqn, item.tensor_data
    view = buffers.values(tensor, f"the tensor {name!r}")
    whole, offset = (in_elements(it, tensor.dtype) for it in (data.size, data.chunk.offsets))
    return _core.part_name(name, whole, offset, view.shape), view


def _keys_from(place: object) -> tuple[str | int, ...]:
    """Another planner than the default one may keep anything in the place of the keys."""
    if isinstance(place, tuple) and all(type(key) in (str, int) for key in place):
        return place
    return ()


def _require_loadable(name: str, keys: tuple[str | int, ...], value: _Value) -> None:
    try:
        Survey().decode(json.loads(value.node), keys or (name,))
    except ValueError as error:
        raise ArgumentError(f"cannot save {name!r}: {error}") from None
