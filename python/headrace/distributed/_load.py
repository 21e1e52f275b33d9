"""Loads a model on all ranks."""

from collections.abc import Mapping
from typing import Any

from headrace import _core
from headrace._arguments import Path, path_bytes
from headrace._errors import ArgumentError
from headrace._io.engine import Engine, core_engine
from headrace._io.hub import fetch_model
from headrace._io.transfer import finished
from headrace._models.checkpoint import read_checkpoint
from headrace._models.loader import LoadOptions, Names, Rename
from headrace._models.plan import Plan, apply_naming, indices_by_name, is_saved, plan_load
from headrace.distributed._ranks import Ranks, axes_from


def load(
    path: Path,
    *,
    group: Any = None,
    split: Mapping[str, int] | None = None,
    device: Any = None,
    framework: str | None = None,
    prefix: str | None = None,
    rename: Rename = None,
    names: Names = None,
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
    The rest, such as its own slices, each rank reads itself. Sharing takes two buffers of up to
    64 MiB, beyond `staging_limit`. Shared bytes count in the `verified_bytes` of their reader.
    `cache="auto"` decides for 64 MiB at a time, so give "bypass" to keep a model out of the cache.

    NCCL shares GPU memory, on the group's `device_id` or else the current GPU, and gloo shares host
    memory. A group with both uses NCCL if every rank's tensors are on a GPU.

    Ranks may have copies of the model under different paths. Copies are refused if their headers or
    checksums differ, or without checksums, if samples of eight tensors do.

    Args:
        group: A process group. By default all ranks.
        split: For some names, the axis along which each rank gets only its part, as from
            `torch.chunk`. The last ranks' parts may be shorter or empty. A packed type is split
            between bytes.
    """
    options = LoadOptions(
        device, framework, names, slices, dtype, casting, into, strict, verify, stream, route, cache
    )._replace(prefix=prefix, rename=rename)
    ranks = Ranks(group)
    (name, core), _ = ranks.agree(
        "load", lambda: (fetch_model(path_bytes(path)), core_engine(engine))
    )
    model = _core.open_on_ranks(ranks, name, core)

    def prepare() -> Plan:
        if isinstance(device, Mapping | list | tuple) or is_saved(device):
            raise ArgumentError(f"each rank loads onto one device, not {device!r}")
        checkpoint = read_checkpoint(model)
        naming = apply_naming(model, options, checkpoint)
        parts = indices_by_name(naming, slices)
        for name, axis in axes_from(split).items():
            if name in parts:
                raise ArgumentError(f"{name!r} is in both slices= and split=")
            parts[name] = tuple(_core.slice_for(ranks, model, naming.model_name(name), axis))
        return plan_load(naming, checkpoint, options._replace(slices=parts))

    plan, on_gpus = ranks.agree("load", prepare, lambda plan: plan.is_on_gpu)
    if all(on_gpus):
        ranks.prefer_gpu()
    finished(_core.load_on_ranks(ranks, model, plan.selections, plan.options))
    return plan.result()
