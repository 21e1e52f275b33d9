"""Headrace's own arrays."""

from headrace import _core
from headrace._arguments import HOST, Shape
from headrace._array import Array
from headrace._frameworks.base import Framework
from headrace._view import View


class Native(Framework):
    name = "hr.Array"

    def owns(self, value: object) -> bool:
        return isinstance(value, Array)

    def view(self, tensor: Array) -> View:
        return tensor._view()

    def allocate(self, dtype: str, shape: Shape, numpy_type: str, device: int) -> tuple[Array, int]:
        if numpy_type:
            raise self.lacks(dtype, numpy_type)
        memory = _core.MemoryKind.pageable if device == HOST else _core.MemoryKind.device
        array = Array(shape, dtype, device, memory)
        return array, array._view().address
