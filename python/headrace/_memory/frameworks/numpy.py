"""NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

from headrace._arguments import Shape
from headrace._core import TensorSpec
from headrace._errors import FormatError, UnsupportedError
from headrace._memory.dtypes import name_of, numpy_dtype
from headrace._memory.frameworks.base import Framework
from headrace._memory.view import NOT_CONTIGUOUS, View


class NumPy(Framework):
    name = "NumPy"
    module = "numpy"
    has_gpu = False
    has_views = True

    def owns(self, value: object) -> bool:
        return isinstance(value, self._module.ndarray | self._module.generic)

    def view(self, tensor: Any) -> View:
        array = self._module.asarray(tensor)
        dtype, numpy_type = name_of(array.dtype)
        return View(
            array,
            array.ctypes.data,
            array.nbytes,
            dtype,
            array.shape,
            is_writable=array.flags.writeable and isinstance(tensor, self._module.ndarray),
            flaw="" if array.flags.c_contiguous else NOT_CONTIGUOUS,
            numpy_type=numpy_type,
        ).with_strides(array.strides, array.itemsize)

    def maker(self, spec: TensorSpec, device: int) -> Callable[[], Any]:
        element = numpy_dtype(spec.dtype, spec.numpy_type)
        if element.itemsize * math.prod(spec.shape) != spec.nbytes:
            raise FormatError("NumPy gives its type another size")
        # Unlike `empty`, this keeps a string type of no length as it is.
        return functools.partial(self._module.ndarray, spec.shape, element)

    def address_of(self, tensor: Any) -> int:
        return int(tensor.ctypes.data)

    def dense(self, tensor: Any) -> Any:
        if hasattr(tensor, "recordmask"):
            raise UnsupportedError(
                "a masked array would lose its mask. Use its .filled() or .data."
            )
        is_swapped = tensor.dtype.kind in "iufc" and not tensor.dtype.isnative
        dtype = tensor.dtype.newbyteorder("=") if is_swapped else None
        return self._module.asarray(tensor, dtype, order="C")

    def as_strided(self, dense: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        memory, size = dense.reshape(-1).view("uint8"), dense.itemsize
        steps = [stride * size for stride in strides]
        return self._module.ndarray(shape, dense.dtype, memory, offset * size, steps)

    def zeros_beside(self, tensor: Any, count: int) -> Any:
        return self._module.zeros(count, tensor.dtype)

    def identity(self, tensor: Any) -> object:
        if not isinstance(tensor, self._module.ndarray):
            return None
        return tensor.ctypes.data, tensor.strides, tensor.dtype.str
