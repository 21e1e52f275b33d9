"""`hr.patch()`: makes other libraries load through the engine.

To patch a library, write a module here with a function `patch(patcher, module)`, and list it in
`PATCHES`. It changes the library only through its `Patcher`, and tells `tally` what happened.

`headrace run` loads this package without the rest of Headrace, so that a program that loads nothing
pays almost nothing. So a module listed in `PATCHES` imports at its top only the standard library,
what its library has imported already, `tally`, and names of this package in the form
`from headrace._patch.MODULE import NAME`. It imports the rest inside the call that needs it.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from types import ModuleType

from headrace._patch.import_hook import ImportHook
from headrace._patch.patcher import Patcher, in_force
from headrace._patch.tally import not_sped_up

# A library's module, and the module here that patches it as soon as it has been imported.
PATCHES: list[tuple[str, str]] = [
    # Files that a program reads itself.
    ("torch.serialization", "torch_load"),
    ("safetensors", "safetensors_open"),
    ("safetensors.torch", "safetensors_open"),
    #
    # Copies between the host and the GPU.
    ("torch", "module_copies"),
    #
    # Libraries that load models.
    ("transformers.modeling_utils", "transformers_loading"),
    ("diffusers.models.modeling_utils", "diffusers_loading"),
    ("diffusers.pipelines.pipeline_utils", "diffusers_download"),
]

_lock = threading.RLock()
_handles: set[Patch] = set()
_applied: dict[tuple[ModuleType, str], Patcher] = {}


class Patch:
    """What `patch` returns. The end of a `with` block undoes it."""

    def undo(self) -> None:
        """Gives the libraries their own functions back, unless another `patch` is in force."""
        with _lock:
            _handles.discard(self)
            if _handles or not in_force.is_set():
                return
            in_force.clear()
            _hook.remove()
            while _applied:
                _applied.popitem()[1].undo()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes PyTorch, safetensors and the libraries built on them load through Headrace.

    Results stay the same, and what cannot be sped up takes the library's own path. It holds for
    every thread, and for libraries that are imported later, until `undo` or the end of a `with`
    block. Calls nest. It imports no library.
    """
    handle = Patch()
    with _lock:
        _handles.add(handle)
        in_force.set()
        _hook.install()
    for name in dict(PATCHES):
        if sys.modules.get(name) is not None:
            # This waits if another thread is still importing the module.
            _apply(name, importlib.import_module(name))
    return handle


def _apply(name: str, module: ModuleType) -> None:
    for ours in (ours for theirs, ours in PATCHES if theirs == name):
        patcher = Patcher()
        try:
            # Importing under the lock could deadlock with a thread that is importing a library.
            function = importlib.import_module(f"{__name__}.{ours}").patch
            with _lock:
                if in_force.is_set() and (module, ours) not in _applied:
                    _applied[module, ours] = patcher
                    function(patcher, module)
        except Exception as error:
            # A library that has changed must still import, and work as it does without Headrace.
            patcher.undo()
            not_sped_up(name, str(error))


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_hook = ImportHook(lambda name: any(name == theirs for theirs, _ in PATCHES), _apply)
os.register_at_fork(after_in_child=_renew_lock)
