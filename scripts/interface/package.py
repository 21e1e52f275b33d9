"""The public names of the Python package, as it is imported."""

import ast
import enum
import importlib
import inspect
import re
import typing
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from interface import ROOT

# The special methods that callers use, by syntax or through a protocol.
PROTOCOLS = re.compile(
    r"__(a?enter|a?exit|await|call|contains|getitem|iter|len|next|array.*|cuda_.*|dlpack.*)__"
)

# Only the package makes these, so their constructors are no promise.
MADE_BY_THE_PACKAGE = {
    *("Array", "IOFuture", "IOFutureStream", "RemoteFile", "Transfer"),
    *("Counters", "MatmulReport", "ModelInfo", "Report", "TensorInfo"),
}


def modules() -> Iterator[tuple[str, ModuleType]]:
    """Each with its path, such as `headrace/torch/gds`."""
    for source in sorted((ROOT / "python/headrace").rglob("*.py")):
        path = source.relative_to(ROOT / "python").with_suffix("").as_posix()
        path = path.removesuffix("/__init__")
        if "/_" not in path:
            yield path, importlib.import_module(path.replace("/", "."))


def exports(module: ModuleType) -> dict[str, Any]:
    own = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    return {name: getattr(module, name) for name in getattr(module, "__all__", own)}


def is_private(base: type) -> bool:
    """Whether it is one of the package's classes that `headrace` does not export."""
    public = importlib.import_module("headrace").__all__
    return base.__module__.startswith("headrace") and base.__name__ not in public


def _keywords(function: Any, annotation: Any) -> list[str]:
    """Those that `**options: Unpack[Options]` stands for."""
    match = re.search(r"Unpack\[(?:[\w.]+\.)?(\w+)\]", str(annotation))
    return list(typing.get_type_hints(function.__globals__[match[1]])) if match else []


def _native_keywords(name: str, cls: type) -> Iterator[str]:
    """A native method has no signature, so the type checker's file speaks for it."""
    stubs = ast.parse((ROOT / "python/headrace/_core.pyi").read_text())
    for stub in stubs.body:
        if isinstance(stub, ast.ClassDef) and stub.name == cls.__name__:
            for method in (each for each in stub.body if isinstance(each, ast.FunctionDef)):
                yield from (f"{name}.{method.name}({it.arg}=...)" for it in method.args.kwonlyargs)


def _parameters(name: str, function: Any) -> Iterator[str]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # It is no function, or a native one.
        return
    given = [each for each in parameters.values() if each.name != "self"]
    required = []
    for place, each in enumerate(given):
        text = re.sub(r" at 0x\w+", "", str(each.replace(annotation=each.empty)))
        is_positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        yield f"{name}({text}) is argument {place}" if is_positional else f"{name}({text})"
        if each.kind is each.VAR_KEYWORD:
            yield from (f"{name}({key}=...)" for key in _keywords(function, each.annotation))
        if each.default is each.empty and not text.startswith("*"):
            required.append(each.name)
    yield f"{name}() needs {', '.join(required) or 'nothing'}"


def _members(name: str, cls: type) -> Iterator[str]:
    if issubclass(cls, enum.Enum):  # Its bases and its constructor vary with Python's version.
        yield from (f"{name}.{key} = {it.value!r}" for key, it in cls.__members__.items())
        return
    if cls.__name__ not in MADE_BY_THE_PACKAGE:
        yield from _parameters(name, cls)
    if cls.__module__ == "headrace._core":
        yield from _native_keywords(name, cls)
    for base in cls.__mro__[:-1]:
        if base is not cls and not is_private(base):
            yield f"{name} is a {base.__name__}"
        elif base.__module__.startswith("headrace"):
            for member in {*vars(base), *inspect.get_annotations(base)}:
                if not member.startswith("_") or PROTOCOLS.fullmatch(member):
                    yield f"{name}.{member}"
                    if inspect.isroutine(method := getattr(cls, member, None)):
                        yield from _parameters(f"{name}.{member}", method)


def promises() -> Iterator[str]:
    for _, module in modules():
        for short_name, value in exports(module).items():
            yield (name := f"{module.__name__}.{short_name}")
            yield from (_members if isinstance(value, type) else _parameters)(name, value)
