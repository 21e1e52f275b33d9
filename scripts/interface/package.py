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

from interface import ROOT, Fact

# The special methods that callers use, by syntax or through a protocol.
PROTOCOLS = re.compile(
    r"__(a?enter|a?exit|await|call|contains|getitem|iter|len|next|array.*|cuda_.*|dlpack.*)__"
)

# The docs promise that these stand in for their originals, so they show every name in them.
DROP_IN = re.compile(r"headrace\.(kvikio|safetensors|torch\.gds|transformers)\b")

# Only the package makes these, so their constructors are no promise.
MADE_BY_THE_PACKAGE = {
    *("Batches", "StoredArray"),
    *("Array", "IOFuture", "IOFutureStream", "RemoteFile", "Transfer"),
    *("Counters", "MatmulReport", "ModelInfo", "Offload", "Report", "TensorInfo"),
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


def _fact(name: str, detail: str = "", *, also: str = "", types: object = "") -> Fact:
    """Syntax calls the special methods, so a page that shows the class shows those."""
    if drop_in := DROP_IN.match(name):
        return Fact(name, detail, ("headrace", *drop_in[1].split(".")))
    words = re.findall(r"\w+", f"{PROTOCOLS.sub('', name)} {also}")[1:]
    return Fact(name, detail, tuple(words), str(types))


def _native_facts(name: str, cls: type) -> Iterator[Fact]:
    """A native method has no signature, so the type checker's file speaks for it."""
    stubs = ast.parse((ROOT / "build/python/headrace/_core.pyi").read_text())
    for stub in stubs.body:
        if isinstance(stub, ast.ClassDef) and stub.name == cls.__name__:
            for method in (each for each in stub.body if isinstance(each, ast.FunctionDef)):
                if _is_public(method.name) and hasattr(cls, method.name):
                    member = f"{name}.{method.name}"
                    yield _fact(member, types=ast.unparse(method.returns or ast.Constant(None)))
                    yield from (_fact(f"{member}({it.arg})") for it in method.args.kwonlyargs)


def _is_public(member: str) -> bool:
    return not member.startswith("_") or bool(PROTOCOLS.fullmatch(member))


def _parameters(name: str, function: Any) -> Iterator[Fact]:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # It is no function, or a native one.
        return
    given = [each for each in signature.parameters.values() if each.name != "self"]
    by_place = [it for it in given if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
    by_name = [it for it in given if it.kind is it.KEYWORD_ONLY]
    for each in by_place + by_name:
        yield _fact(parameter := f"{name}({each.name})")
        if each in by_place:
            yield _fact(parameter, f"is argument {by_place.index(each)}")
        if each.default is not each.empty:
            yield _fact(parameter, re.sub(r" at 0x\w+", "", f"defaults to {each.default!r}"))
    for each in given:
        if each.kind is each.VAR_KEYWORD:
            yield from (_fact(f"{name}({key})") for key in _keywords(function, each.annotation))
        elif each.kind is each.VAR_POSITIONAL:
            yield _fact(name, "takes any number of arguments")
    keywords = "".join(f" and {it.name}" for it in by_name if it.default is it.empty)
    least = sum(each.default is each.empty for each in by_place)
    calls = [f"can be called with {n} by position{keywords}" for n in range(len(by_place) + 1)]
    yield _fact(name, calls[least], types=signature.return_annotation)
    # No page shows the longer calls. They keep that line true if a parameter becomes optional.
    yield from (Fact(name, call, words=("",)) for call in calls[least + 1 :])


def _members(name: str, cls: type) -> Iterator[Fact]:
    if issubclass(cls, enum.Enum):  # Its bases and its constructor vary with Python's version.
        yield from (
            _fact(f"{name}.{key}", f"= {it.value!r}") for key, it in cls.__members__.items()
        )
        return
    if cls.__name__ not in MADE_BY_THE_PACKAGE:
        yield from _parameters(name, cls)
    if cls.__module__ == "headrace._core":
        yield from _native_facts(name, cls)
    for base in cls.__mro__[:-1]:
        if base is not cls and not is_private(base):
            yield _fact(name, f"is a {base.__name__}", also=base.__name__, types=base.__name__)
        elif base.__module__.startswith("headrace"):
            annotations = inspect.get_annotations(base)
            for member in filter(_is_public, {*vars(base), *annotations}):
                yield _fact(f"{name}.{member}", types=annotations.get(member, ""))
                if inspect.isroutine(method := getattr(cls, member, None)):
                    yield from _parameters(f"{name}.{member}", method)


def facts() -> Iterator[Fact]:
    first_names: dict[int, str] = {}
    for _, module in sorted(modules(), key=lambda each: each[0]):
        for short_name, value in exports(module).items():
            yield _fact(name := f"{module.__name__}.{short_name}")
            if callable(value) and first_names.setdefault(id(value), name) != name:
                yield _fact(name, f"is {first_names[id(value)]}")
            else:
                yield from (_members if isinstance(value, type) else _parameters)(name, value)
