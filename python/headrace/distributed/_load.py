"""Loads a model on all ranks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import HOST, Path, path_bytes
from headrace._errors import ArgumentError
from headrace._io.engine import Engine, core_engine
from headrace._io.options import load_options, stream_for
from headrace._io.transfer import finished
from headrace._memory.frameworks import framework_named
from headrace._models.checkpoint import Checkpoint, read_checkpoint
from headrace._models.into import plan_fillings, require_agreement
from headrace._models.load_places import is_saved
from headrace._models.loader import Loader
from headrace._models.wanted import Ties, Wanted, by_name, choose, indices_from, take_twins
from headrace.distributed._ranks import Ranks
from headrace.distributed._split import axes_from


def load(
    path: Path,
    *,
    group: Any = None,
    split: Mapping[str, int] | None = None,
    device: Any = None,
    framework: str | None = None,
    names: Iterable[str] | None = None,
    slices: Any = None,
    dtype: Any = None,
    casting: str = "checked",
    into: Any = None,
    strict: bool = True,
    verify: bool = True,
    stream: Any = None,
    route: str | None = None,
    cache: str | None = None,
    engine: Engine | None = None,
) -> Any:
    """As `headrace.load`, onto one device for each rank. All get the same save of the model.

    What all ranks ask for alike is read by one of them, and shared while the next part is read.
    The rest, such as its own slices, each rank reads itself.

    Args:
        group: A process group. By default all ranks.
        split: For some names, the axis along which each rank gets only its part, as from
            `torch.chunk`. The last ranks' parts may be shorter or empty.
    """
    ranks = Ranks(group)
    (name, core), _ = ranks.agree("load", lambda: (path_bytes(path), core_engine(engine)))
    model = _core.open_on_ranks(ranks, name, core)

    def prepare() -> _Plan:
        if isinstance(device, Mapping | list | tuple) or is_saved(device):
            raise ArgumentError(f"each rank loads onto one device, not {device!r}")
        checkpoint = read_checkpoint(model)
        ties = checkpoint.ties
        indices = _with_parts(ranks, model, slices, split, ties)
        if into is None:
            loader = Loader(framework, device, stream, route, cache, verify, casting)
            wanted = choose(model, names, indices, dtype, in_file_order=False, ties=ties)
            return _plan_new(model, checkpoint, wanted, loader, is_flat=names is not None)
        framework_named(framework)
        fillings = plan_fillings(
            model, into, names, indices, ties, strict=strict, dtype=dtype, casting=casting
        )
        forms = {filling.name: filling.form for filling in fillings}
        require_agreement(model, fillings, dict.fromkeys(forms, device), dtype, ties)
        views = [filling.view for filling in fillings]
        return _Plan(
            forms,
            [view.address for view in views],
            views,
            load_options(stream_for(views, stream), route, cache, verify, casting),
            any(view.device != HOST for view in views),
            lambda: into,
        )

    plan, on_gpus = ranks.agree("load", prepare, lambda plan: plan.is_on_gpu)
    if all(on_gpus):
        ranks.prefer_gpu()
    finished(_core.load_on_ranks(ranks, model, plan.forms, plan.addresses, plan.options))
    return plan.result()


class _Plan(NamedTuple):
    forms: Wanted
    addresses: list[int]
    owners: object
    options: _core.Options
    is_on_gpu: bool
    result: Callable[[], Any]
    """For when the memory is filled."""


def _with_parts(ranks: Ranks, model: _core.Model, slices: Any, split: object, ties: Ties) -> Any:
    """Adds this rank's parts to `slices`."""
    indices = dict(by_name(model, slices, ties)) if indices_from(model, slices, ties) else {}
    for name, axis in axes_from(split).items():
        if name in indices:
            raise ArgumentError(f"{name!r} is in both slices= and split=")
        indices[name] = tuple(_core.slice_for(ranks, model, ties.get(name, name), axis))
    return indices


def _plan_new(
    model: _core.Model, checkpoint: Checkpoint, wanted: Wanted, loader: Loader, is_flat: bool
) -> _Plan:
    order = list(wanted)
    twins = take_twins(wanted, checkpoint.ties)
    tensors, addresses = loader.allocate(model, wanted)

    def result() -> Any:
        if model.format() == "npy" and tensors:
            return tensors[0]
        made = dict(zip(wanted, tensors, strict=True))
        loaded = {name: made[twins.get(name, name)] for name in order}
        return loaded if is_flat else checkpoint.rebuild(loaded)

    return _Plan(wanted, addresses, tensors, loader.options(), not loader.is_for_host, result)
