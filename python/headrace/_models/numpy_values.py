"""The NumPy arrays and scalars of a PyTorch file, from the nodes that hold their bytes."""

import base64
import re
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
