"""The bindings. They trust the addresses and handles that they are given."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

_Region: TypeAlias = tuple[int, int]  # An address and a size.
_Stream: TypeAlias = tuple[int, int]  # A handle and its GPU.
_Shape: TypeAlias = tuple[int, ...]
_Index: TypeAlias = tuple[object, ...]
_Report: TypeAlias = dict[str, Any]
_Extent: TypeAlias = tuple[File, int, int, int, int, int, int]
_Form = TypeVar("_Form")

version: str

def parse_size(text: str, /) -> int: ...
def parse_device(text: str, /) -> int: ...
def bits_of(dtype: str, /) -> int: ...
def gpu_count() -> int: ...
def require_gpu(gpu: int, /) -> None: ...
def synchronize(stream: _Stream, /) -> None: ...
def prefer_huge_pages(memory: _Region, /) -> None: ...
def set_package_folders(folders: Sequence[bytes], /) -> None: ...
def default_engine() -> Engine: ...
def copy(destination: _Region, source: _Region, stream: _Stream | None, /) -> None: ...
def address_of(view: memoryview, /) -> int: ...
def device_of(address: int, /) -> int: ...
def save(
    path: bytes,
    tensors: Sequence[tuple[str, str, _Shape, _Region, str]],
    max_shard_size: int | None,
    metadata: dict[str, str],
    options: Options,
    engine: Engine,
    /,
) -> _Report: ...
def save_async(
    path: bytes,
    tensors: Sequence[tuple[str, str, _Shape, _Region, str]],
    max_shard_size: int | None,
    metadata: dict[str, str],
    options: Options,
    engine: Engine,
    snapshot_limit: int | None,
    /,
) -> Transfer:
    """Another class, with the same methods."""

def free_snapshot_memory() -> None: ...
def describe_product(a: object, b: object, /) -> tuple[str, _Shape, int]: ...
def matmul(
    a: object,
    b: object,
    out: object,
    devices: Sequence[int],
    memory_limit: int | None,
    tf32: bool,
    verify: bool,
    stream: _Stream | None,
    engine: Engine,
    /,
) -> _Report:
    """An operand is a path's bytes, or a region, a type, a shape and whether it is Fortran's."""

class Options:
    def __init__(
        self,
        stream: _Stream | None = None,
        enqueue: bool = False,
        route: str | None = None,
        cache: str | None = None,
        durable: bool = False,
        checksum: bool = False,
        verify: bool = True,
        unsafe_casting: bool = False,
    ) -> None: ...

class Completions:
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

def wait_for_background_saves() -> None: ...
def finish_background_saves() -> bool: ...

class Transfer:
    def notify(self, completions: Completions, token: int, /) -> None: ...
    def has_failed(self) -> bool: ...
    def wait_for(self, seconds: float, /) -> bool: ...
    def finish(self) -> _Report: ...
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def progress(self) -> tuple[int, int]: ...

class Engine:
    def __init__(self, threads: int, staging_limit: int | None, route: str, cache: str) -> None: ...
    def options(self) -> tuple[int, int, str, str]: ...
    def counters(self) -> list[tuple[str, str, str, int, int, int, list[int], list[int]]]: ...
    def read(self, extents: Sequence[_Extent], options: Options, owners: object, /) -> Transfer: ...
    def write(
        self, extents: Sequence[_Extent], options: Options, owners: object, /
    ) -> Transfer: ...

class Mode(enum.Enum):
    read = 0
    update = 1
    write = 2
    replace = 3

def is_url(path: bytes, /) -> bool: ...
def without_secrets(path: bytes, /) -> bytes: ...

class File:
    def __init__(
        self, path: bytes, mode: Mode, engine: Engine, variables: dict[str, str], /
    ) -> None: ...
    def size(self) -> int: ...
    def path(self) -> bytes: ...
    def fingerprint(self) -> tuple[int, int, int]: ...
    def commit(self) -> None: ...
    def commit_without_sync(self) -> None: ...
    def warning(self) -> str | None: ...
    def awaits_commit(self) -> bool: ...
    def prepare_to_close(self) -> None: ...
    def read_now(self, memory: _Region, offset: int, options: Options, /) -> _Report | None: ...
    def write_now(self, memory: _Region, offset: int, options: Options, /) -> _Report | None: ...
    def read(
        self, memory: _Region, offset: int, options: Options, owners: object, /
    ) -> Transfer: ...
    def write(
        self, memory: _Region, offset: int, options: Options, owners: object, /
    ) -> Transfer: ...
    def gather(
        self,
        memory: _Region,
        offsets: _Region,
        lengths: _Region | None,
        common_length: int,
        options: Options,
        owners: object,
        /,
    ) -> Transfer: ...
    scatter = gather

class MemoryKind(enum.Enum):
    pageable = 0
    pinned = 1
    mapped = 2
    device = 3
    managed = 5

class Recycler:
    def close(self) -> None: ...

class Buffer:
    def __init__(
        self, size: int, device: int, kind: MemoryKind, recycler: Recycler | None = None, /
    ) -> None: ...
    def address(self) -> int: ...
    def last_use(self) -> LastUse: ...
    def export(self, shape: _Shape, dlpack_type: tuple[int, int, int], gpu: int, /) -> Any: ...

class LastUse:
    def note(self, stream: _Stream, /) -> None: ...
    def order_before(self, stream: _Stream, /) -> bool: ...

class QuickReader:
    @staticmethod
    def for_cupy(
        codes: dict[Any, int], current_stream: object, read_slowly: object, /
    ) -> QuickReader: ...
    @staticmethod
    def for_torch(
        kind: type,
        types: Sequence[tuple[int, int, int, int]],
        current_stream: object,
        read_slowly: object,
        /,
    ) -> QuickReader | None: ...

class Kernel:
    @property
    def signature(self) -> str: ...
    def __call__(
        self,
        *arguments: Any,
        threads: int | Sequence[int] | None = None,
        grid: int | Sequence[int] | None = None,
        block: int | Sequence[int] | None = None,
        shared_bytes: int = 0,
        stream: Any = None,
    ) -> None: ...

class Module:
    def __init__(
        self,
        code: bytes,
        is_path: bool,
        gpu: int | None,
        architecture: str,
        instances: Sequence[str],
        include_folders: Sequence[bytes],
        flags: Sequence[str],
        readers: object,
        /,
    ) -> None: ...
    def kernel(self, name: str, /) -> Kernel: ...
    def kernels(self) -> list[str]: ...
    def set(self, name: str, value: object, /) -> None: ...
    def variable(self, name: str, /) -> tuple[_Region, str]: ...
    def image(self) -> bytes: ...
    def log(self) -> str: ...
    def device(self) -> int: ...

class Timings:
    seconds: float
    noise: float
    launch_seconds: float
    first_call_seconds: float
    by_events: bool
    samples: list[float]

def dtype_code(name: str, /) -> int: ...
def timeit(
    work: Callable[[], object],
    warmup: int,
    repeats: int | None,
    stream: _Stream | None,
    flush_cache: bool,
    /,
) -> Timings: ...

class Borrowed:
    def __init__(self, capsule: object, /) -> None: ...
    def describe(self) -> tuple[int, list[int], list[int], tuple[int, int, int], bool]: ...

class Exporter: ...

class StoredRows:
    def __init__(
        self,
        paths: Sequence[bytes],
        engine: Engine,
        size: int,
        name: str | None,
        dtype: str | None,
        start: int,
        stop: int | None,
        overlap: int,
        raw: bool | None,
        row_shape: Sequence[int],
        offset: int,
        is_big_endian: bool,
        read_ahead: int | None,
    ) -> None: ...
    def ahead(self) -> int: ...
    def after(self, previous: tuple[int, int] | None) -> tuple[int, int] | None: ...
    def form(self, rows: tuple[int, int], /) -> tuple[str, _Shape, int, str]: ...
    def read(
        self, rows: tuple[int, int], address: int, options: Options, owners: object, /
    ) -> Transfer: ...

class Writer:
    def __init__(
        self, path: bytes, write_behind: int, options: Options, engine: Engine, /
    ) -> None: ...
    def append(
        self, dtype: str, shape: _Shape, memory: _Region, numpy_type: str, stream: _Stream | None, /
    ) -> None: ...
    def progress(self) -> tuple[int, int]: ...
    def commit(self) -> _Report: ...
    def discard(self) -> None: ...

def open_on_ranks(ranks: object, path: bytes, engine: Engine, /) -> Model:
    """`ranks` has a `rank`, a `size`, a `device`, and the methods `gather` and `share`."""

def slice_for(ranks: object, model: Model, name: str, axis: int, /) -> list[slice]: ...
def load_on_ranks(
    ranks: object,
    model: Model,
    forms: dict[str, Any],
    addresses: Sequence[int],
    options: Options,
    /,
) -> _Report: ...
def save_on_ranks(
    ranks: object,
    split: dict[str, int],
    path: bytes,
    writes: Sequence[tuple[str, str, _Shape, _Region, str]],
    max_shard_size: int | None,
    metadata: dict[str, str],
    options: Options,
    engine: Engine,
    /,
) -> _Report: ...

class Model:
    def __init__(self, path: bytes, engine: Engine, /) -> None: ...
    def format(self) -> str: ...
    def files(self) -> list[bytes]: ...
    def metadata(self) -> dict[str, str]: ...
    def warning(self) -> str | None: ...
    def forms(
        self, in_file_order: bool, make: Callable[[str, _Shape, int, str], _Form], /
    ) -> dict[str, _Form]: ...
    def describe(self, name: str, /) -> tuple[tuple[str, _Shape, int, str], int, bool]: ...
    def has(self, name: str, /) -> bool: ...
    def measure(self, name: str, index: _Index, dtype: str | None, /) -> tuple[_Shape, int]: ...
    def load(
        self,
        forms: dict[str, Any],
        addresses: Sequence[int],
        options: Options,
        owners: object,
        /,
    ) -> Transfer: ...
    def load_each(
        self, places: list[tuple[str, Any, int]], options: Options, owners: object, /
    ) -> Transfer: ...
