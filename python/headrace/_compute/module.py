"""Kernels, compiled at run time or loaded."""

import os
from collections.abc import Iterable
from typing import Any

from headrace import _core
from headrace._arguments import Path, device_name, device_number, path_bytes, text, wrong_type
from headrace._compute.launch_arguments import READERS
from headrace._errors import ArgumentError
from headrace._memory.array import empty
from headrace._memory.dtypes import OPAQUE


def _each(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise wrong_type(name, "a list", values)
    return list(values)


def _whole_text(value: object, name: str) -> str:
    checked = text(value, name)
    if "\0" in checked:
        raise ArgumentError(f"{name} holds a null character: {value!r}")
    return checked


def _texts(values: Iterable[str], name: str) -> list[str]:
    return [_whole_text(value, f"each of {name}") for value in _each(values, name)]


class Module:
    """Kernels and their variables, for one GPU. It is thread-safe.

    - Small substitutes are provided for the C headers that kernels use, such as stdio.h, stdint.h,
      float.h and math.h.
    - Compiled C++ kernels are checked in full, from their mangled names. For a plain name in
      compiled code, only the number and the sizes of the parameters are known, so arrays of any
      type pass. Give typed numbers there, such as `np.float32(2)`.
    - Code for another GPU, and PTX that is newer than the driver, are errors. A fatbin whose
      members are all compressed needs driver 550. NVRTC 13 is used only from driver 580 and for
      Turing or later.
    - The disk cache holds up to 256 MiB, and honours XDG_CACHE_HOME. A source is not cached if a
      macro names one of its headers, if it uses `__has_include`, or if `flags` has "-I". Line
      information is always kept, and a source string is saved in the cache, where Nsight Compute
      finds it.

    Args:
        code: CUDA C++ or PTX as a string, a cubin or a fatbin as bytes, or the `pathlib.Path` of
            any of these. NVRTC compiles CUDA C++ unless the disk cache has it, and needs no GPU.
        device: By default the first GPU.
        architecture: Such as "sm_90a", or "compute_80" for PTX. By default the GPU's, or
            without one "sm_80".
        instances: Templates to instantiate with the rest, such as "scale<float>". Only those that
            use the module's variables must be named here.
        include_folders: Where the source's own headers are.
        flags: For NVRTC, such as "-DTILE=32" or "--use_fast_math".
    """

    def __init__(
        self,
        code: Path,
        *,
        device: Any = None,
        architecture: str | None = None,
        instances: Iterable[str] = (),
        include_folders: Iterable[Path] = (),
        flags: Iterable[str] = (),
    ) -> None:
        if isinstance(code, os.PathLike):
            given = path_bytes(code)
        elif isinstance(code, str):
            given = text(code, "the code").encode()
        elif isinstance(code, bytes | bytearray | memoryview):
            given = bytes(code)
        else:
            raise wrong_type("the code", "a string, bytes or a path", code)
        self._core = _core.Module(
            given,
            isinstance(code, os.PathLike),
            None if device is None else device_number(device),
            "" if architecture is None else _whole_text(architecture, "architecture"),
            _texts(instances, "instances"),
            [path_bytes(folder) for folder in _each(include_folders, "include_folders")],
            _texts(flags, "flags"),
            READERS,
        )

    def kernel(self, name: str) -> _core.Kernel:
        """By its name in the source: "scale", "image::blur" or "scale<float>".

        One of several overloads goes by its signature.
        """
        return self._core.kernel(_whole_text(name, "the kernel's name"))

    def set(self, name: str, value: Any) -> None:
        """Fills the start of a `__constant__` or `__device__` variable.

        The value is a number, a list of numbers, or an array of the variable's element type.
        It first synchronizes the whole GPU, which CUDA forbids while any thread captures a graph.
        """
        self._core.set(_whole_text(name, "the variable's name"), value)

    def get(self, name: str) -> Any:
        """Synchronizes as `set` does, and returns a flat NumPy copy. A struct comes as bytes."""
        region, dtype = self._core.variable(_whole_text(name, "the variable's name"))
        dtype = "uint8" if dtype == OPAQUE else dtype
        count = 8 * region[1] // _core.bits_of(dtype)
        copy = empty(count, dtype, device="host")
        _core.copy(copy._view().region, region, None)
        return copy.numpy()

    @property
    def kernels(self) -> list[str]:
        """The names of the kernels that need no template arguments, and of the `instances`."""
        return self._core.kernels()

    @property
    def image(self) -> bytes:
        """The compiled code. A `Module` can be made from it on a machine without NVRTC."""
        return self._core.image()

    @property
    def log(self) -> str:
        """The compiler's warnings."""
        return self._core.log()

    @property
    def device(self) -> str:
        return device_name(self._core.device())

    def __repr__(self) -> str:
        return f"<Module for {self.device} with {', '.join(self.kernels) or 'no kernels'}>"
