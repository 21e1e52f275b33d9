"""Calls a function right after a module has been imported."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would delay every program under `headrace run`.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportHook:
    """A finder for `sys.meta_path`. It finds what the others find, and leaves no trace in it."""

    def __init__(
        self, wanted: Callable[[str], bool], imported: Callable[[str, ModuleType], None]
    ) -> None:
        self._wanted = wanted
        self._imported = imported
        self._searching: set[str] = set()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another hook of this kind asks every finder too, and so comes back here.
        if not self._wanted(name) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self._imported)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, imported: Callable[[str, ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._imported = imported

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        # Some packages put another object in their own place.
        self._imported(self._spec.name, sys.modules.get(self._spec.name, module))
