"""Turns what a user saves into named tensors, and the checkpoint that puts them together again."""

from collections.abc import Mapping
from typing import Any

from headrace import _buffers
from headrace._arguments import text
from headrace._checkpoint import Checkpoint
from headrace._errors import ArgumentTypeError
from headrace._frameworks import framework_of
from headrace._structure import Place, describe, encode, is_plain
from headrace._view import View


def flatten(state: Any, stream: object, repeat_tied: bool) -> tuple[dict[str, View], Checkpoint]:
    tensors = _Tensors(state, stream, repeat_tied)
    structure = encode(state, tensors.add)
    is_flat = isinstance(state, Mapping) and len(state) == tensors.named
    devices = {name: view.device for name, view in tensors.views.items()}
    return tensors.views, Checkpoint.of(None if is_flat else structure, tensors.ties, devices)


def named_views(tensors: Mapping[Any, Any], stream: object) -> dict[str, View]:
    """For formats with no metadata, and so no structure and no ties."""
    views = {}
    for name, value in tensors.items():
        if is_plain(value) or isinstance(value, Mapping | list | tuple):
            raise ArgumentTypeError(
                f"cannot save {name!r}: NumPy's formats hold only tensors, and this is of type "
                f"{type(value).__name__}. Save to a .safetensors file or a folder."
            )
        views[text(name, "a tensor's name")] = _buffers.values(
            value, f"the tensor {name!r}", stream
        )
    return views


class _Tensors:
    def __init__(self, state: Any, stream: object, repeat_tied: bool) -> None:
        self.views: dict[str, View] = {}
        self.ties: dict[str, str] = {}
        self.named = 0
        """How many were directly under a string."""
        self._stream, self._repeat_tied = stream, repeat_tied
        self._top_keys = state if isinstance(state, Mapping) else {}
        self._stored: dict[object, tuple[str, object]] = {}  # The original keeps its address taken.

    def add(self, value: Any, place: Place) -> str:
        is_named = len(place) == 1 and isinstance(place[0], str)
        self.named += is_named
        name = text(place[0] if is_named else self._new_name(place), "a tensor's name")
        what = f"the tensor {name!r}" if is_named else f"the value at {describe(place)}"
        view = _buffers.values(value, what, self._stream)
        stored = name
        if view.nbytes and not self._repeat_tied:
            framework = framework_of(value)
            memory = (framework and framework.identity(value)) or view.address
            key = (memory, view.dtype, view.numpy_type, view.shape)
            stored, _ = self._stored.setdefault(key, (name, value))
        if stored == name:
            self.views[name] = view
        else:
            self.ties[name] = stored
        return name

    def _new_name(self, place: Place) -> str:
        name = stem = ".".join(map(str, place))
        count = 1
        while name in self.views or name in self.ties or name in self._top_keys:
            count += 1
            name = f"{stem}#{count}"
        return name
