"""Turns what a user saves into named tensors, and the checkpoint that puts them together again."""

from collections.abc import Collection, Mapping
from typing import Any

from headrace._arguments import text
from headrace._errors import ArgumentTypeError
from headrace._memory import buffers
from headrace._memory.frameworks import framework_of
from headrace._memory.frameworks.torch_strides import axis_order_of
from headrace._memory.view import View
from headrace._models.checkpoint import Checkpoint
from headrace._models.structure import MODULES, Place, describe, encode, is_plain, name_of


def flatten(
    holder: Any, state: Any, stream: object, repeat_tied: bool | None
) -> tuple[dict[str, View], Checkpoint]:
    """`state` is what is saved: `holder` itself, or its `state_dict()`."""
    tensors = _Tensors(state, stream)
    structure = encode(state, tensors.add)
    is_flat = isinstance(state, Mapping) and len(state) == tensors.named
    firsts = tensors.firsts
    left_out: Collection[str] = ()
    if repeat_tied is None and (is_flat or hasattr(holder, "named_modules")):
        left_out = _declared_ties(holder, firsts)
    elif not repeat_tied:
        left_out = {name for name, first in firsts.items() if name != first}
    views = {name: view for name, view in tensors.views.items() if name not in left_out}
    originals: dict[str, str] = {}  # For each group of tied names, the first that is stored.
    for name in views:
        originals.setdefault(firsts[name], name)
    aliases = {name: originals[first] for name, first in firsts.items() if name != originals[first]}
    return views, Checkpoint(
        structure=None if is_flat else structure,
        modules=structure.get(MODULES) if is_flat else None,
        ties={name: to for name, to in aliases.items() if name not in views},
        repeats={name: to for name, to in aliases.items() if name in views},
        axis_orders={} if is_flat else tensors.axis_orders(views),
    ).with_devices({name: view.device for name, view in views.items()})


def _declared_ties(holder: Any, firsts: Mapping[str, str]) -> set[str]:
    """The names that transformers fills from others, where they do share their memory."""
    if not hasattr(holder, "get_expanded_tied_weights_keys"):
        return set()
    declared = holder.get_expanded_tied_weights_keys(all_submodels=True)
    return {
        name
        for name, source in declared.items()
        if name in firsts and source not in declared and firsts[name] == firsts.get(source)
    }


def named_views(tensors: Mapping[Any, Any], stream: object) -> dict[str, View]:
    """For formats with no metadata, and so no structure and no ties."""
    views = {}
    for name, value in tensors.items():
        if is_plain(value) or isinstance(value, Mapping | list | tuple):
            raise ArgumentTypeError(
                f"cannot save {name!r}: NumPy's formats hold only tensors, and this is of type "
                f"{type(value).__name__}. Save to a .safetensors file or a folder."
            )
        views[text(name, "a tensor's name")] = buffers.values(value, f"the tensor {name!r}", stream)
    return views


def _refusal(value: object, place: Place) -> ArgumentTypeError:
    remedy = " Save its state_dict()." if hasattr(value, "state_dict") else ""
    return ArgumentTypeError(
        f"cannot save {describe(place)}: it is of type {type(value).__name__}. A checkpoint may "
        "hold tensors, numbers, strings, bytes, None, paths, and PyTorch's types, devices and "
        f"sizes, in dicts, lists, tuples, deques, sets and namespaces.{remedy}"
    )


class _Tensors:
    def __init__(self, state: Any, stream: object) -> None:
        self.views: dict[str, View] = {}
        self.firsts: dict[str, str] = {}
        """For each name, the first name with the same memory, type and shape."""
        self.named = 0
        """How many tensors are top-level values with a string as their key."""
        self._stream = stream
        self._top_keys = state if isinstance(state, Mapping) else {}
        self._values: dict[str, Any] = {}  # Kept alive, so that no address is reused.
        self._names_by_memory: dict[object, str] = {}

    def add(self, value: Any, place: Place) -> str:
        is_named = len(place) == 1 and isinstance(place[0], str)
        self.named += is_named
        name = text(place[0] if is_named else self._new_name(place), "a tensor's name")
        what = f"the tensor {name!r}" if is_named else f"the value at {describe(place)}"
        try:
            view = buffers.values(value, what, self._stream)
        except ArgumentTypeError:
            raise _refusal(value, place) from None
        first = name
        if view.nbytes:
            framework = framework_of(value)
            memory = (framework and framework.identity(value)) or view.address
            key = (memory, view.dtype, view.numpy_type, view.shape)
            first = self._names_by_memory.setdefault(key, name)
        self.views[name] = self.views.get(first, view)
        self.firsts[name], self._values[name] = first, value
        return name

    def axis_orders(self, names: Collection[str]) -> dict[str, list[int]]:
        return {name: order for name in names if (order := axis_order_of(self._values[name]))}

    def _new_name(self, place: Place) -> str:
        name = stem = name_of(place)
        count = 1
        while name in self.views or name in self._top_keys:
            count += 1
            name = f"{stem}#{count}"
        return name
