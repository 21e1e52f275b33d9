"""NumPy."""

from typing import Any

from headrace._arguments import Shape
from headrace._errors import UnsupportedError
from headrace._frameworks.base import Framework
from headrace._numpy_types import import_optional, name_of, numpy_dtype
from headrace._view import NOT_CONTIGUOUS, View


class NumPy(Framework):
    name = "NumPy"
    has_gpu = False

    def __init__(self) -> None:
        self._numpy = import_optional("numpy", 'framework="numpy"')

    def owns(self, value: object) -> bool:
        return isinstance(value, self._numpy.ndarray | self._numpy.generic)

    def view(self, tensor: Any) -> View:
        array = self._numpy.asarray(tensor)
        dtype, numpy_type = name_of(array.dtype)
        return View(
            array,
            array.ctypes.data,
            array.nbytes,
            dtype,
            array.shape,
            is_writable=array.flags.writeable and isinstance(tensor, self._numpy.ndarray),
            flaw="" if array.flags.c_contiguous else NOT_CONTIGUOUS,
            numpy_type=numpy_type,
        )

    def allocate(self, dtype: str, shape: Shape, numpy_type: str, device: int) -> tuple[Any, int]:
        # Unlike `empty`, this keeps a string type of no length as it is.
        array = self._numpy.ndarray(shape, numpy_dtype(dtype, numpy_type))
        return array, array.ctypes.data

    def dense(self, tensor: Any) -> Any:
        if hasattr(tensor, "recordmask"):
            raise UnsupportedError(
                "a masked array would lose its mask. Use its .filled() or .data."
            )
        is_swapped = tensor.dtype.kind in "iufc" and not tensor.dtype.isnative
        dtype = tensor.dtype.newbyteorder("=") if is_swapped else None
        return self._numpy.asarray(tensor, dtype, order="C")
