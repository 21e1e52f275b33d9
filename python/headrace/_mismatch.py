"""Judges the differences between a file and the tensors that it is to fill."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from headrace._errors import ArgumentError, NoTensorError, warn

_TRUNCATED = "floats are stored for the integers"
_ASK_FOR_CAST = "Ask for such a cast by dtype={name: type}"


@dataclass
class Mismatch:
    """Names, by what is wrong with them."""

    missing: list[str] = field(default_factory=list)
    """Destinations that the file lacks."""
    truncated: list[str] = field(default_factory=list)
    """Stored floats whose destinations are integers."""
    unscaled: list[str] = field(default_factory=list)
    """Stored float8 tensors whose destinations are of another type."""
    unexpected: list[str] = field(default_factory=list)
    """Stored tensors of submodules that the module lacks."""
    stray: list[str] = field(default_factory=list)
    """Stored tensors that their submodule lacks, such as buffers that it no longer saves."""

    def add_unused(self, module: Any, destinations: Collection[str], stored: Iterable[str]) -> None:
        # Wrappers may hide themselves from the state's names, so both sources are needed.
        submodules = {_owner(name) for name in destinations}
        if hasattr(module, "named_modules"):
            submodules.update(name for name, _ in module.named_modules(remove_duplicate=False))
        for name in stored:
            if name not in destinations:
                # A numbered tensor is a layer of a `ParameterList`.
                is_stray = _owner(name) in submodules and not name.rpartition(".")[2].isdigit()
                (self.stray if is_stray else self.unexpected).append(name)

    def report(self, *, strict: bool, needs_all: bool, fills_any: bool) -> None:
        """Raises or warns. With `needs_all`, a missing name is an error even if not `strict`."""
        # A load that fills nothing has the wrong file or the wrong prefix, however lenient it is.
        strict = strict or not fills_any
        missing = self.missing if strict or needs_all else []
        quantized = {_owner(name) for name in self.unscaled}
        scales = [name for name in self.stray if _owner(name) in quantized]
        faults = {
            "the file has no tensor for": missing,
            "the module has no place for": self.unexpected,
            "float8 weights would be cast without": scales,
            _TRUNCATED: self.truncated if strict else [],
        }
        if causes := [f"{fault} {_listed(names)}" for fault, names in faults.items() if names]:
            remedy = "Check that the file is of this model, or choose what to load by names="
            if fills_any and not (missing and needs_all):
                remedy += " or strict=False"
            if scales:
                remedy = "Build the module with the quantized layers that the file was saved from"
            if self.truncated:
                remedy += f". {_ASK_FOR_CAST}"
            kind = NoTensorError if missing else ArgumentError
            raise kind(f"cannot fill into=: {'; '.join(causes)}. {remedy}.")
        if self.truncated:
            warn(f"{_TRUNCATED} {_listed(self.truncated)}, which stay unfilled. {_ASK_FOR_CAST}.")
        if self.stray:
            warn(f"the module has no place for {_listed(self.stray)}, which will not be loaded")


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
