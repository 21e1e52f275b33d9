"""Saves one model from all ranks."""

from collections.abc import Mapping
from typing import Any

from headrace import _core
from headrace._arguments import HOST, Path
from headrace._errors import ArgumentError
from headrace._io.engine import Engine
from headrace._io.transfer import Report, finished
from headrace._models.checkpoint import Ties
from headrace._models.save import PreparedSave, save_options, user_metadata
from headrace.distributed._merge import Contribution, merge
from headrace.distributed._ranks import Ranks, axes_from


def save(
    tensors: Any,
    path: Path,
    *,
    group: Any = None,
    split: Mapping[str, int] | None = None,
    compress: bool = False,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    repeat_tied: bool | None = None,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Report:
    """As `headrace.save`: all ranks' tensors become one ordinary model, in a folder that all see.

    Each rank writes shards of its own, and its report is of those. The ranks' dicts are merged.
    What several ranks give is stored once, and must be equal. The metadata is rank 0's.

    Args:
        group: A process group. By default all ranks.
        split: For the names of which this rank has only a part, the axis along which the parts
            are joined, in the order of the ranks. They may have any lengths. Joining takes host
            memory for the split tensors that this rank writes.
    """
    ranks = Ranks(group)

    def prepare() -> tuple[PreparedSave, dict[str, int], Contribution]:
        options = save_options(None, compress, max_shard_size, metadata, route, cache)
        prepared = PreparedSave(tensors, path, options, repeat_tied, stream, engine)
        own = Contribution.of(prepared.checkpoint, prepared.views)
        return prepared, _by_stored_name(axes_from(split), own.ties), own

    (prepared, axes, _), gathered = ranks.agree("save", prepare, lambda result: result[2])
    contributions = [Contribution(*fields) for fields in gathered]
    merged = merge(contributions)
    prepared.options.metadata = user_metadata(metadata) | merged.metadata()
    prepared.writes = [write for write in prepared.writes if write[0] not in merged.ties]
    axes = {name: axis for name, axis in axes.items() if name not in merged.ties}
    if all({*each.devices.values()} - {HOST} for each in contributions):
        ranks.prefer_gpu()
    return finished(_core.save_on_ranks(ranks, axes, *prepared.arguments()))


def _by_stored_name(axes: dict[str, int], ties: Ties) -> dict[str, int]:
    for tied, stored in ties.items():
        if axes.get(tied) != axes.get(stored):
            raise ArgumentError(
                f"{tied!r} and {stored!r} are one tensor, but split= does not treat them alike"
            )
    return {name: axis for name, axis in axes.items() if name not in ties}
