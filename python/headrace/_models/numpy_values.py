"""The NumPy arrays and scalars that are plain values, as those of a PyTorch file are."""

import base64
import re
import sys
from collections.abc import Sequence
from typing import Any

NUMPY_TAGS = ("numpy_array", "numpy_scalar")


def numpy_value(tag: str, fields: Sequence[Any]) -> Any:
    """Raises ImportError without NumPy, and ValueError or TypeError for malformed fields."""
    code, text, *layout = fields
    shape, axes = layout if tag == "numpy_array" else ((), ())
    # NumPy would take the bytes of an object array for pointers.
    if not re.fullmatch(r"[<>|][biufcSU]\d+", code):
        raise ValueError(f"{code!r} is no type of numbers or strings")
    import numpy as np

    data = bytearray(base64.b64decode(text, validate=True))
    array: Any = np.ndarray(shape, np.dtype(code), data).transpose(axes)
    if array.nbytes != len(data):
        raise ValueError("an array has more bytes than its shape takes")
    return array if tag == "numpy_array" else array[()]


def without_numpy(key: Any) -> Any:
    """A number or string of NumPy's becomes Python's, which is equal and has the same hash."""
    numpy = sys.modules.get("numpy")
    is_scalar = numpy is not None and isinstance(key, numpy.generic)
    return key.item() if is_scalar and key.dtype.kind in "biufcSU" else key
