"""The frameworks. None is imported until a user names it or passes one of its tensors."""

import functools
import sys

from headrace import _core
from headrace._arguments import Stream
from headrace._errors import ArgumentError
from headrace._memory.frameworks.base import Framework, Native, Read
from headrace._memory.frameworks.cupy import CuPy
from headrace._memory.frameworks.jax import Jax
from headrace._memory.frameworks.numpy import NumPy
from headrace._memory.frameworks.torch import Torch

_KINDS: tuple[type[Framework], ...] = (Native, Torch, NumPy, CuPy, Jax)
_BY_MODULE = {kind.module: kind for kind in _KINDS}
_ALIASES = {None: "headrace", "pt": "torch", "pytorch": "torch", "np": "numpy", "flax": "jax"}


@functools.cache
def _instance(module: str) -> Framework:
    return _BY_MODULE[module]()


def framework_named(name: str | None) -> Framework:
    module = _ALIASES.get(name, name) if isinstance(name, str | None) else None
    if module not in _BY_MODULE:
        raise ArgumentError(f"there is no framework {name!r}. Use torch, numpy, cupy or jax.")
    return _instance(module).require_supported()


def framework_of(value: object) -> Framework | None:
    for module in _BY_MODULE:
        if sys.modules.get(module) is not None and _instance(module).owns(value):
            return _instance(module).require_supported()
    return None


def imported_frameworks() -> list[Framework]:
    return [_instance(module) for module in _BY_MODULE if sys.modules.get(module) is not None]


def stream_in_use() -> Stream | None:
    """A framework's current stream, unless all are on the default stream of the first GPU."""
    streams = (framework.stream_in_use() for framework in imported_frameworks())
    return next((found for found in streams if found not in (None, (0, 0))), None)


def quick_reader(kind: type, read_slowly: Read) -> _core.QuickReader | None:
    usable = (framework for framework in imported_frameworks() if not framework.is_too_old)
    readers = (framework.quick_reader(kind, read_slowly) for framework in usable)
    return next(filter(None, readers), None)
