"""Element types. Headrace names them by strings such as "bfloat16"."""

import functools
import importlib
import re
import sys
from typing import Any

from headrace import _core
from headrace._arguments import text, wrong_type
from headrace._errors import ArgumentError, FormatError, UnsupportedError

OPAQUE = "opaque"
"""A string, a date, a record or another type that only NumPy has."""

DLPACK: dict[str, tuple[int, int, int]] = {
    "bool": (6, 8, 1),
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    "complex64": (5, 64, 1),
    "complex128": (5, 128, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e4m3fnuz": (11, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e5m2fnuz": (13, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
}
"""The code, bits and lanes of each type whose elements are whole bytes."""

FLOAT4 = "float4_e2m1fn"
FLOAT4_PAIRS = (17, 4, 2)
"""Frameworks count float4 in pairs along the last axis."""

TYPESTR: dict[str, str] = {
    name: f"{'|' if bits == 8 else '<'}{letter}{bits // 8}"
    for name, (code, bits, _) in DLPACK.items()
    if (letter := {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}.get(code))
}
"""The array interface's `typestr` of each type that NumPy has without ml_dtypes."""

BY_TYPESTR = {typestr: name for name, typestr in TYPESTR.items()}

CODES = {name: _core.dtype_code(name) for name in (*DLPACK, OPAQUE)}
"""The values of the C++ `DType`."""

_FLOATS = frozenset(name for name in DLPACK if "float" in name)
_INTEGERS = frozenset(name for name in DLPACK if "int" in name)
_COMPLEX = frozenset(name for name in DLPACK if "complex" in name)


def family_of(name: str) -> frozenset[str]:
    """The types of its kind: the floats, the integers or the complex ones."""
    return next((kind for kind in (_FLOATS, _INTEGERS, _COMPLEX) if name in kind), frozenset())


def void_bits(numpy_type: str) -> int | None:
    """The width of a void type such as NumPy saves for float8 or bfloat16. None for any other."""
    found = re.fullmatch(r"""['"][<|=]?V([12])['"]""", numpy_type)
    return 8 * int(found[1]) if found else None


def dtype_name(dtype: Any) -> str:
    """From a name, or from a type of PyTorch, NumPy, CuPy or JAX."""
    if isinstance(dtype, str):
        name = text(dtype, "dtype")
        name = BY_TYPESTR.get(name.replace(">", "<"), name)
    elif type(dtype).__module__ == "torch":
        name = str(dtype)
    else:
        try:
            name = sys.modules["numpy"].dtype(dtype).name
        except (KeyError, TypeError):
            raise wrong_type("dtype", "a type or its name", dtype) from None
    name = name.removeprefix("torch.").removesuffix("_x2")
    if not _core.bits_of(name):
        raise ArgumentError(f"cannot use the type {name!r}: it has no size")
    return name


def is_big_endian(dtype: Any) -> bool:
    """Whether the type is big-endian, which its `dtype_name` does not show."""
    order = dtype[:1] if isinstance(dtype, str) else getattr(dtype, "byteorder", None)
    return order == ">"


def import_optional(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(
            f"{purpose} needs {name}, which failed to import: {error}"
        ) from error


@functools.lru_cache(maxsize=256)
def numpy_dtype(dtype: str, numpy_type: str = "") -> Any:
    numpy = import_optional("numpy", "a NumPy array")
    if dtype in TYPESTR:
        return numpy.dtype(dtype)
    if dtype in DLPACK:
        return numpy.dtype(getattr(import_optional("ml_dtypes", f"{dtype} in NumPy"), dtype))
    if dtype != OPAQUE:
        raise UnsupportedError(f"NumPy's types have no packed {dtype}")
    import ast

    try:
        described = numpy.lib.format.descr_to_dtype(ast.literal_eval(numpy_type))
    except (SyntaxError, TypeError, ValueError) as error:
        raise FormatError(f"NumPy does not know the type {numpy_type!r}: {error}") from error
    if described.hasobject:
        raise FormatError(f"the type {numpy_type!r} holds Python objects, stored as a pickle")
    return described


def name_of(dtype: Any) -> tuple[str, str]:
    """Headrace's name for a NumPy type, and its description if that is opaque."""
    if not hasattr(dtype, "str"):
        raise UnsupportedError(f"its type, {dtype}, is not one of NumPy's")
    name = BY_TYPESTR.get(dtype.str)
    if name is not None and dtype.names is None:
        return name, ""
    if dtype.hasobject:
        raise UnsupportedError(
            "an array of Python objects has no bytes of its own: it needs a pickle"
        )
    if dtype.type.__module__ == "ml_dtypes":
        if dtype.name not in DLPACK:
            raise UnsupportedError(f"Headrace has no unpacked {dtype.name}")
        return dtype.name, ""
    numpy = importlib.import_module("numpy")
    return OPAQUE, repr(numpy.lib.format.dtype_to_descr(dtype))
