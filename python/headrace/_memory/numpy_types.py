"""Between Headrace's element types and NumPy's, which CuPy and JAX use too."""

import functools
import importlib
from typing import Any

from headrace._errors import FormatError, UnsupportedError
from headrace._memory.dtypes import BY_TYPESTR, DLPACK, OPAQUE, TYPESTR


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
