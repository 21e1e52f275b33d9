"""Gives the overlapping views of a PyTorch file common memory, as `torch.load` does."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import Shape
from headrace._memory.frameworks.base import Framework


class _View(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int
    """Like the strides, in elements."""

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((length - 1) * stride for length, stride in self._axes())

    def without_broadcast(self) -> "_View":
        return self._replace(
            shape=tuple(length if stride else 1 for length, stride in self._axes())
        )

    def is_in_c_order(self) -> bool:
        return all(
            length == 1 or stride == math.prod(self.shape[axis + 1 :])
            for axis, (length, stride) in enumerate(self._axes())
        )

    def is_dense(self) -> bool:
        axes = sorted(self._axes(), key=lambda axis: -axis[1])
        return _View(tuple(it[0] for it in axes), tuple(it[1] for it in axes), 0).is_in_c_order()

    def _axes(self) -> Iterator[tuple[int, int]]:
        return zip(self.shape, self.strides, strict=True)


class _Group:
    """Views that span common elements of one storage."""

    def __init__(self, views: dict[str, _View]) -> None:
        self.views = views
        self.size = max(view.end for view in views.values())
        parts = {view.without_broadcast(): name for name, view in views.items()}
        wholes = [it for it in parts if math.prod(it.shape) == self.size and it.is_dense()]
        needed = [max(wholes, key=_View.is_in_c_order)] if wholes else parts
        self.reads = {parts[part]: part for part in needed}
        """The tensors that have to be read, each without the repeats of its broadcast axes."""
        self._is_read_in_place = any(map(_View.is_in_c_order, wholes))

    def share(self, tensors: dict[str, Any], framework: Framework) -> None:
        """Replaces the tensors that were read by all the views. Ties become one object."""
        memory = tensors[next(iter(self.reads))]
        if not self._is_read_in_place:
            memory = framework.zeros_beside(memory, self.size)
            for name, part in self.reads.items():
                framework.as_strided(memory, *part)[...] = tensors[name]
            if stream := framework.view(memory).stream:  # A result is ready for any stream.
                _core.synchronize(stream)
        made = {view: framework.as_strided(memory, *view) for view in set(self.views.values())}
        tensors.update({name: made[view] for name, view in self.views.items()})


class SharedViews:
    """Narrows a whole load to the tensors that its views need, and then makes the views."""

    def __init__(self, naming: _core.Selection, groups: Iterable[list[_core.StoredView]]) -> None:
        self._naming = naming
        self._groups = [
            _Group(
                {
                    it.name: _View(naming.at(it.name).shape, tuple(it.strides), it.offset)
                    for it in group
                }
            )
            for group in groups
        ]
        self.names = {name for group in self._groups for name in group.views}
        self.slices = {
            name: tuple(map(slice, part.shape))
            for group in self._groups
            for name, part in group.reads.items()
        }

    def is_read(self, name: str) -> bool:
        return name in self.slices or name not in self.names

    def complete(self, tensors: dict[str, Any], framework: Framework) -> dict[str, Any]:
        """The tensors of all names, from those that were read."""
        for group in self._groups:
            group.share(tensors, framework)
        return {name: tensors[name] for name in self._naming.names()}
