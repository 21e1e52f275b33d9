"""Loads a model tensor by tensor."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import Path, size
from headrace._io.engine import Engine
from headrace._io.transfer import Transfer
from headrace._models.checkpoint import read_checkpoint
from headrace._models.inspect import open_model
from headrace._models.loader import Loader
from headrace._models.wanted import Form, Wanted, choose, take_twins

# With several transfers in flight, the engine never runs dry while the next is being started.
_BATCHES_AHEAD = 4
# A framework rounds each allocation up, so that even an empty tensor takes about this much.
_SMALLEST_COST = 512


def iter_tensors(
    path: Path,
    *,
    device: Any = None,
    framework: str | None = None,
    names: Iterable[str] | None = None,
    slices: Any = None,
    dtype: Any = None,
    casting: str = "checked",
    read_ahead: int | str | None = None,
    verify: bool = True,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Generator[tuple[str, Any], None, None]:
    """Yields names and tensors, in the order of the files or of `names`. Each owns its memory.

    `read_ahead` bounds the memory of the tensors that are not yet yielded, though it always allows
    for one. By default it is 1 GiB on a GPU and 256 MiB on the host. Tied names come one after
    another, with one tensor. The rest is as in `load`, but for `device="saved"`.
    """
    model = open_model(path, engine)
    checkpoint = read_checkpoint(model)
    wanted = choose(model, names, slices, dtype, in_file_order=True, ties=checkpoint.ties)
    twins_of: dict[str, list[str]] = {}
    for name, first in take_twins(wanted, checkpoint.ties).items():
        twins_of.setdefault(first, []).append(name)
    loader = Loader(framework, device, stream, route, cache, verify, casting)
    if read_ahead is None:
        read_ahead = "256MiB" if loader.is_for_host else "1GiB"
    return _iterate(model, loader, wanted, twins_of, size(read_ahead, "read_ahead"))


def _cost(form: Form) -> int:
    return max(form.nbytes, _SMALLEST_COST)


def batches(wanted: Wanted, limit: int) -> Iterator[tuple[Wanted, int]]:
    """Parts that each take at most `limit` bytes or are one tensor, and what each takes."""
    batch: Wanted = {}
    cost = 0
    for name, form in wanted.items():
        if batch and cost + _cost(form) > limit:
            yield batch, cost
            batch, cost = {}, 0
        batch[name] = form
        cost += _cost(form)
    if batch:
        yield batch, cost


class _Started(NamedTuple):
    name: str
    tensor: Any
    transfer: Transfer
    cost: int
    """What yielding it takes off the read-ahead. Of tied names, only the last has one."""


def _iterate(
    model: _core.Model,
    loader: Loader,
    wanted: Wanted,
    twins_of: dict[str, list[str]],
    read_ahead: int,
) -> Generator[tuple[str, Any], None, None]:
    waiting = deque(batches(wanted, read_ahead // _BATCHES_AHEAD))
    started: deque[_Started] = deque()
    ahead = 0

    def top_up() -> None:
        nonlocal ahead
        while waiting and (not started or ahead + waiting[0][1] <= read_ahead):
            batch, cost = waiting.popleft()
            tensors, transfer = loader.start(model, batch)
            for (first, form), tensor in zip(batch.items(), tensors, strict=True):
                *others, last = [first, *twins_of.get(first, [])]
                started.extend(_Started(name, tensor, transfer, 0) for name in others)
                started.append(_Started(last, tensor, transfer, _cost(form)))
            ahead += cost

    def take() -> tuple[str, Any]:
        nonlocal ahead
        started[0].transfer.wait()
        name, tensor, _, cost = started.popleft()
        ahead -= cost
        top_up()
        return name, tensor

    try:
        top_up()
        while started:
            yield take()  # With no reference left here, the caller can free it at once.
    finally:
        for transfer in {each.transfer for each in started}:
            transfer._abandon()
        started.clear()
