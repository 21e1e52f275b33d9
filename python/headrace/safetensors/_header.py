"""Lays a new file out, with the same bytes as the original's."""

import json
from collections.abc import Mapping

from headrace._memory.view import View
from headrace.safetensors._errors import SafetensorError

LENGTH_SIZE = 8
METADATA_KEY = "__metadata__"
_MAX_SIZE = 100_000_000

CODES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "complex64": "C64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int8": "I8",
    "uint8": "U8",
    "float6_e3m2fn": "F6_E3M2",
    "float6_e2m3fn": "F6_E2M3",
    "float4_e2m1fn": "F4",
    "bool": "BOOL",
}
"""Each type's name in a header, in the order in which the original stores them."""

_RANKS = {dtype: rank for rank, dtype in enumerate(CODES)}


def lay_out(
    views: Mapping[str, View], metadata: dict[str, str] | None
) -> tuple[bytes, dict[str, int]]:
    """All that precedes the data, and each tensor's offset in the file."""
    _require_storable(views)
    entries: dict[str, object] = {} if metadata is None else {METADATA_KEY: metadata}
    begins = {}
    end = 0
    for name in sorted(views, key=lambda name: (_RANKS[views[name].dtype], name)):
        view = views[name]
        begins[name], end = end, end + view.nbytes
        span = (begins[name], end)
        entries[name] = {"dtype": CODES[view.dtype], "shape": view.shape, "data_offsets": span}

    body = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    body += b" " * (-len(body) % LENGTH_SIZE)
    if len(body) > _MAX_SIZE:
        raise SafetensorError(
            f"the header would be too large: {len(body)} bytes, where readers accept {_MAX_SIZE}"
        )
    header = len(body).to_bytes(LENGTH_SIZE, "little") + body
    return header, {name: len(header) + begin for name, begin in begins.items()}


def _require_storable(views: Mapping[str, View]) -> None:
    if METADATA_KEY in views:
        raise SafetensorError(f"safetensors reserves the name {METADATA_KEY}. Rename that tensor.")
    for name, view in views.items():
        if view.dtype not in CODES:
            dtype = view.numpy_type or view.dtype
            raise SafetensorError(f"the tensor {name!r} is of type {dtype}, which the format lacks")
