"""Patches safetensors' `safe_open` for PyTorch on a GPU, and with it `load_file` and `load_model`.

The library still opens the file, lists it and raises its own errors. The drop-in reads the tensors.
On the host the library maps the file and reads nothing, so there is nothing to gain.
"""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable
from typing import Any

from headrace._patch import tally
from headrace._patch.patcher import Patcher, in_force, require, untraced
from headrace._patch.torch_load import SMALLEST_FILE

_WHAT = "safetensors"


def patch(patcher: Patcher, module: Any) -> None:
    library = require(module, "safe_open")
    # `safetensors.torch` may have copied the stand-in from its package, which `undo` must drop.
    module.safe_open = library = getattr(library, "_library", library)
    patcher.set(module, "safe_open", _stand_in_for(library))


@functools.cache
def _stand_in_for(library: Any) -> type:
    """It is a class, since programs name `safe_open` in `isinstance` and in annotations."""

    class LikeTheLibrarys(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (library, _File))

        def __getattr__(cls, name: str) -> Any:
            if name.startswith("__"):  # `torch.compile` would make instances of a context manager.
                raise AttributeError(name)
            return getattr(library, name)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if in_force.is_set():
            return untraced(_open, library, *args, **kwargs)
        return library(*args, **kwargs)

    names = {"__module__": "safetensors", "__doc__": library.__doc__, "_library": library}
    return LikeTheLibrarys(library.__name__, (), names | {"__new__": new})


def _open(library: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("filename", "framework", "device"), args, strict=False)) | kwargs
    path, device = given.get("filename"), given.get("device")
    if given.get("framework") not in ("pt", "torch", "pytorch") or not _is_gpu(device):
        return library(*args, **kwargs)
    before = _status(path)
    theirs = library(*args, **kwargs)
    if before is None or before.st_size < SMALLEST_FILE:
        tally.not_sped_up(_WHAT, "the file is too small to gain")
        return theirs

    from headrace._arrays.read_ahead import FAILURES
    from headrace.safetensors import safe_open

    try:
        ours = safe_open(path, "pt", device, backend="pread")  # type: ignore[arg-type]
    except (*FAILURES, OSError) as error:
        tally.not_sped_up(_WHAT, f"opening the file failed with {type(error).__name__}")
        return theirs
    # If the file was replaced meanwhile, the two may have opened different ones.
    after = _status(path)
    return _File(theirs, ours) if after and os.path.samestat(before, after) else theirs


def _is_gpu(device: object) -> bool:
    return isinstance(device, int | str) and bool(re.fullmatch(r"\d+|cuda(:\d+)?", str(device)))


def _status(path: Any) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116
    except (OSError, TypeError, ValueError):
        return None  # The library raises its own error.


class _File:
    """The library's open file, with the drop-in's reads."""

    def __init__(self, theirs: Any, ours: Any) -> None:
        self._theirs, self._ours = theirs, ours

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_theirs"), name)

    def __enter__(self) -> _File:
        self._theirs.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        untraced(self._ours.__exit__, *exception)
        self._theirs.__exit__(*exception)

    def get_tensor(self, name: str) -> Any:
        return untraced(_read, self._ours.get_tensor, self._theirs.get_tensor, name)

    def get_tensors(self) -> Any:
        def ours() -> dict[str, Any]:
            tensors = self._ours.get_tensors()
            return {name: tensors[name] for name in self._theirs.offset_keys()}

        return untraced(_read, ours, self._theirs.get_tensors)

    def get_slice(self, name: str) -> Any:
        theirs = self._theirs.get_slice(name)
        # The two count the elements of a type that is smaller than a byte differently.
        is_packed = theirs.get_dtype().startswith(("F4", "F6"))
        return theirs if is_packed else _Slice(theirs, untraced(self._ours.get_slice, name))


class _Slice:
    def __init__(self, theirs: Any, ours: Any) -> None:
        self._theirs, self._ours = theirs, ours

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_theirs"), name)

    def __getitem__(self, index: Any) -> Any:
        if all(map(_is_basic, index if isinstance(index, tuple) else (index,))):
            return untraced(_read, self._ours.__getitem__, self._theirs.__getitem__, index)
        tally.not_sped_up(_WHAT, "a slice has a step, a list or a mask")
        return self._theirs[index]


def _is_basic(item: object) -> bool:
    return item is ... or type(item) is int or (type(item) is slice and item.step in (None, 1))


def _read(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any) -> Any:
    """After a failure the library reads, and raises its own error. It cannot see a bad checksum."""
    from headrace._arrays.read_ahead import FAILURES
    from headrace._errors import ChecksumError

    started = time.perf_counter()
    try:
        result = ours(*args)
    except ChecksumError:
        raise
    except FAILURES as error:
        why = f"the read failed with {type(error).__name__}"
    else:
        tensors = result.values() if isinstance(result, dict) else [result]
        tally.sped_up(_WHAT, sum(it.nbytes for it in tensors), time.perf_counter() - started)
        return result
    result = theirs(*args)
    tally.not_sped_up(_WHAT, why)
    return result
