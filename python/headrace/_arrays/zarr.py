"""Asks zarr what a Zarr array holds, and describes its chunks to the core."""

import json
import os
import posixpath
import urllib.parse
from typing import Any

from headrace import _core
from headrace._arrays.foreign import Elements, MetadataFile, listed
from headrace._core import Codec, CodecKind
from headrace._errors import (
    ArgumentError,
    Error,
    FormatError,
    NoTensorError,
    NotFoundError,
    PermissionDeniedError,
)
from headrace._io.engine import Engine
from headrace._memory.dtypes import OPAQUE, import_optional

NAME = "Zarr"

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
_LARGEST_DOCUMENT = 100_000_000
_COMPRESSORS = {
    "blosc": CodecKind.blosc,
    "gzip": CodecKind.deflate,
    "zlib": CodecKind.deflate,
    "zstd": CodecKind.zstd,
}
_CHECKSUMS = {
    "adler32": (CodecKind.adler32, "start"),
    "crc32": (CodecKind.crc32, "start"),
    "crc32c": (CodecKind.crc32c, "end"),
    "fletcher32": (CodecKind.fletcher32, "end"),
}
"""With where each lies by default."""

_Step = tuple[str, dict[str, Any]]
"""A codec's name and configuration."""


def recognises(path: bytes, engine: Engine | None) -> bool:
    return not _core.is_hub_url(path) and _Node.find(path, engine) is not None


def describe(path: bytes, name: str | None, count: int, engine: Engine | None) -> _core.RowFile:
    zarr = import_optional("zarr", "Zarr")
    root = _Node.find(path, engine)
    if root is None:
        shown = os.fsdecode(_core.without_secrets(path))
        raise FormatError(f"cannot open {shown!r}: it is no Zarr array, as the first path is")
    try:
        if name is None and root.is_group:
            name = root.metadata.only_name(root.array_names(zarr))
        node = root if name is None else _Node.find(_below(path, name.strip("/")), engine)
        if node is None or node.is_group:
            names = [] if _core.is_url(path) or not root.is_group else root.array_names(zarr)
            hint = f". Its names{listed(names)}." if names else ""
            raise root.metadata.error(f"it has no array {name!r}{hint}", NoTensorError)
        return node.describe(zarr, name or "", count)
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise root.metadata.error(
            f"zarr cannot read its metadata: {error!r}", FormatError
        ) from error


def _below(folder: bytes, name: str) -> bytes:
    """A URL keeps its query, which may give access to the whole folder."""
    if not folder.lower().startswith((b"http:", b"https:")):
        return folder.rstrip(b"/") + b"/" + os.fsencode(name)
    start, mark, query = folder.partition(b"?")
    return start.rstrip(b"/") + b"/" + urllib.parse.quote(name).encode() + mark + query


class _Node:
    """An array or a group."""

    def __init__(self, folder: bytes, key: str, engine: Engine | None) -> None:
        self.metadata = MetadataFile(_below(folder, key), engine)
        self._folder, self._key = folder, key
        if self.metadata.file.size > _LARGEST_DOCUMENT:
            raise self.metadata.error(f"it has more than {_LARGEST_DOCUMENT} bytes", FormatError)
        self._text = self.metadata.read(0, self.metadata.file.size)
        try:
            self._document = dict(json.loads(self._text))
        except (RecursionError, TypeError, ValueError) as error:
            raise self.metadata.error(f"it is no JSON object: {error}", FormatError) from None
        self.is_group = key == ".zgroup" or self._document.get("node_type") == "group"

    @classmethod
    def find(cls, folder: bytes, engine: Engine | None) -> "_Node | None":
        for key in _DOCUMENTS:
            try:
                return cls(folder, key, engine)
            except (NotFoundError, PermissionDeniedError):  # S3 may deny what it does not have.
                continue
        return None

    def array_names(self, zarr: Any) -> list[str]:
        if _core.is_url(self._folder):
            raise self.metadata.error("it is a group. Give the array's `name`.", ArgumentError)
        members = zarr.open_group(os.fsdecode(self._folder), mode="r").members(max_depth=None)
        return [name for name, member in members if isinstance(member, zarr.Array)]

    def describe(self, zarr: Any, name: str, count: int) -> _core.RowFile:
        # The codecs are checked first, since zarr would import any that the document names.
        steps, shards = self._steps()
        self._require_supported(steps + (_steps_of(shards["index_codecs"]) if shards else []))
        content = zarr.core.buffer.default_buffer_prototype().buffer.from_bytes(self._text)
        store = zarr.storage.MemoryStore({self._key: content}, read_only=True)
        array = zarr.open_array(store, mode="r", zarr_format=self._document["zarr_format"])
        elements = self.metadata.elements(array.shape, array.dtype)

        order = list(range(array.ndim))
        if self._document.get("order") == "F":
            order.reverse()
        for permutation in (options["order"] for codec, options in steps if codec == "transpose"):
            order = [order[axis] for axis in permutation]
        is_swapped = self._key == ".zarray" and array.dtype != elements.dtype
        codecs = [elements.swap()] * is_swapped + self._codecs(steps, elements)
        numpy = import_optional("numpy", "Zarr")
        fill = numpy.zeros((), elements.dtype)
        if array.fill_value is not None:
            fill[()] = array.fill_value

        layout = _core.BlockLayout.of(array.chunks, order, codecs, fill.tobytes())
        layout.set_files(*self._naming(), self._sharding(array, shards) if shards else None)
        name = name or posixpath.basename(posixpath.dirname(self.metadata.file.path))
        return self.metadata.describe(name, elements.spec, count, layout)

    def _steps(self) -> tuple[list[_Step], dict[str, Any] | None]:
        """Those of a chunk, and the configuration of its shard."""
        document = self._document
        if self._key == ".zarray":
            codecs = [*(document.get("filters") or ()), document.get("compressor")]
            return [(codec["id"], codec) for codec in codecs if codec], None
        steps = _steps_of(document["codecs"])
        if [codec for codec, _ in steps] != ["sharding_indexed"]:
            return steps, None
        return _steps_of(steps[0][1]["codecs"]), steps[0][1]

    def _require_supported(self, steps: list[_Step]) -> None:
        for codec, _ in steps:
            if codec not in (*_COMPRESSORS, *_CHECKSUMS, "bytes", "shuffle", "transpose"):
                where = " beside or within other codecs" if codec == "sharding_indexed" else ""
                raise self.metadata.error(
                    f"the codec {codec!r} is not supported{where}. "
                    "Store the array with zstd, Blosc, gzip or zlib."
                )
        grid, _ = _step_of(self._document.get("chunk_grid", "regular"))
        if grid != "regular":
            raise self.metadata.error(f"the chunk grid {grid!r} is not supported")
        if self._document.get("storage_transformers"):
            raise self.metadata.error("storage transformers are not supported")

    def _codecs(self, steps: list[_Step], elements: Elements | None) -> list[Codec]:
        """For the elements, or with None for a shard's index."""
        codecs = []
        for codec, options in steps:
            if codec in _COMPRESSORS:
                codecs.append(Codec(_COMPRESSORS[codec]))
            elif codec in _CHECKSUMS:
                kind, usual = _CHECKSUMS[codec]
                codecs.append(Codec(kind, is_first=(options.get("location") or usual) == "start"))
            elif codec == "shuffle":
                codecs.append(Codec(CodecKind.shuffle, max(options.get("elementsize", 4), 1)))
            elif codec == "bytes" and options.get("endian") == "big":
                if elements and elements.spec.dtype == OPAQUE:
                    raise self.metadata.error(f"big-endian {elements.dtype} is not supported")
                if elements is None or elements.dtype.itemsize > 1:
                    codecs.append(elements.swap() if elements else Codec(CodecKind.swap, 8))
        return codecs

    def _naming(self) -> tuple[str, str]:
        """The prefix of a chunk's key, and the separator of its coordinates."""
        if self._key == ".zarray":
            encoding, separator = "v2", self._document.get("dimension_separator")
        else:
            encoding, options = _step_of(self._document["chunk_key_encoding"])
            separator = options.get("separator")
        separator = separator or ("." if encoding == "v2" else "/")
        if encoding not in ("default", "v2") or separator not in (".", "/"):
            raise self.metadata.error(
                f"the key encoding {encoding!r} with {separator!r} is not supported"
            )
        return "" if encoding == "v2" else f"c{separator}", separator

    def _sharding(self, array: Any, shards: dict[str, Any]) -> tuple[list[int], list[Codec], bool]:
        steps = _steps_of(shards["index_codecs"])
        for codec, _ in steps:
            if codec != "bytes" and codec not in _CHECKSUMS:
                raise self.metadata.error(
                    f"the codec {codec!r} is not supported for a shard's index"
                )
        counts = [outer // inner for outer, inner in zip(array.shards, array.chunks, strict=True)]
        return counts, self._codecs(steps, None), shards.get("index_location") == "start"


def _step_of(named: Any) -> _Step:
    if isinstance(named, str):
        named = {"name": named}
    return named["name"].removeprefix("numcodecs."), named.get("configuration") or {}


def _steps_of(codecs: list[Any]) -> list[_Step]:
    return [_step_of(codec) for codec in codecs]
