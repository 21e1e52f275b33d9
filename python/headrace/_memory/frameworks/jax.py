"""JAX. Two of the names used here are different in JAX 0.6, the newest for Python 3.10."""

import functools
from collections.abc import Callable
from typing import Any

from headrace._arguments import HOST, Shape, device_name, device_number
from headrace._core import TensorSpec
from headrace._errors import UnsupportedError
from headrace._memory.dtypes import DLPACK, name_of, numpy_dtype
from headrace._memory.frameworks.base import Framework
from headrace._memory.view import View


class Jax(Framework):
    name = "JAX"
    module = "jax"
    oldest_version = (0, 6, 2)  # For `Array.format`.
    has_own_queue = True

    def __init__(self) -> None:
        super().__init__()
        self._zeros = functools.lru_cache(maxsize=1024)(self._compile_zeros)

    def owns(self, value: object) -> bool:
        return isinstance(value, self._module.Array)

    def view(self, tensor: Any) -> View:
        dtype, numpy_type = name_of(tensor.dtype)
        if len(tensor.devices()) > 1:
            raise UnsupportedError("a JAX array that is spread over devices has no one address")
        (device,) = tensor.devices()
        address = tensor.block_until_ready().unsafe_buffer_pointer()
        return View(
            tensor,
            address,
            tensor.nbytes,
            dtype,
            tensor.shape,
            device_number(device),
            is_writable=False,
            flaw="" if _is_in_c_order(tensor) else "not in C order",
            numpy_type=numpy_type,
        )

    def maker(self, spec: TensorSpec, device: int) -> Callable[[], Any]:
        # JAX holds most of the GPU, so the memory must be its own. It has no mutable arrays, but
        # this one is filled before JAX or the user can have seen its values.
        if spec.dtype not in DLPACK:
            raise self.lacks(spec.dtype, spec.numpy_type)
        zeros = self._zeros(spec.dtype, spec.shape, device)
        jax = self._module
        enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64

        def make() -> Any:
            with enable_x64(True):  # Else 64-bit values would lose their upper half.
                return zeros()

        return make

    def address_of(self, tensor: Any) -> int:
        return int(tensor.block_until_ready().unsafe_buffer_pointer())

    def dense(self, tensor: Any) -> Any:
        is_usable = len(tensor.devices()) == 1 and _is_in_c_order(tensor)
        return tensor if is_usable else self._module.device_get(tensor).copy(order="C")

    def await_result(self, result: object) -> None:
        if result is not None:
            self._module.block_until_ready(result)

    def require_device(self, device: int) -> None:
        self._device(device)

    def _device(self, number: int) -> Any:
        try:
            devices = self._module.local_devices(backend="cpu" if number == HOST else "gpu")
            return next(device for device in devices if device_number(device) == number)
        except (RuntimeError, StopIteration) as error:
            raise UnsupportedError(f"this JAX cannot use {device_name(number)}") from error

    def _compile_zeros(self, dtype: str, shape: Shape, device: int) -> Any:
        place = self._module.sharding.SingleDeviceSharding(self._device(device))
        element = numpy_dtype(dtype)
        return self._module.jit(
            lambda: self._module.numpy.zeros(shape, element), out_shardings=place
        )


def _is_in_c_order(array: Any) -> bool:
    form = array.format
    layout = form.layout if hasattr(form, "layout") else form.device_local_layout
    return layout is None or tuple(layout.major_to_minor) == tuple(range(array.ndim))
