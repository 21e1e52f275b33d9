"""How an array is described to a launch. The bindings take the fields by their places."""

import enum
from typing import TypeAlias

from headrace import _core
from headrace._memory.dtypes import DLPACK, OPAQUE


class Role(enum.IntEnum):
    AS_IS = 0
    IN = 1
    OUT = 2
    IN_OUT = 3


Order: TypeAlias = int | _core.LastUse | None
"""What keeps the memory's other users and the kernel apart: the handle of its framework's current
stream, its `LastUse`, True if the launch must wait for the kernel's end, or nothing."""

Fields: TypeAlias = tuple[int, int, int, int, Order, bool, int, object]
"""The address, bytes, type's code, device, order, whether it is writable, role, and owner."""

CODES = {name: _core.dtype_code(name) for name in (*DLPACK, OPAQUE)}
