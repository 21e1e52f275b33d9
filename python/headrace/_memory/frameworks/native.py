"""Headrace's own arrays."""

import functools
from collections.abc import Callable
from typing import Any

from headrace import _core
from headrace._arguments import HOST
from headrace._memory.array import Array
from headrace._memory.frameworks.base import Framework
from headrace._memory.view import View
from headrace._models.wanted import Form


class Native(Framework):
    name = "hr.Array"

    def owns(self, value: object) -> bool:
        return isinstance(value, Array)

    def view(self, tensor: Array) -> View:
        return tensor._view()

    def maker(self, form: Form, device: int) -> Callable[..., Any]:
        if form.numpy_type:
            raise self.lacks(form.dtype, form.numpy_type)
        memory = _core.MemoryKind.pageable if device == HOST else _core.MemoryKind.device
        return functools.partial(Array, form.shape, form.dtype, device, memory)

    def recycled(self, form: Form, device: int, recycler: _core.Recycler) -> Any:
        return self.maker(form, device)(recycler)

    def address_of(self, tensor: Array) -> int:
        return tensor._view().address
