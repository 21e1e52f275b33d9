"""`safe_open` and its slices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace import _core
from headrace._arguments import Path, natural
from headrace.safetensors._errors import SafetensorError
from headrace.safetensors._prefetch import PrefetchLoader
from headrace.safetensors._reader import Reader

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(frozen=True)
class TensorMeta:
    """A tensor's entry in the header."""

    dtype: str
    """Such as "BF16"."""
    shape: list[int]
    data_offsets: tuple[int, int]
    """The start and the end of its bytes, counted from the end of the header."""


class Slice:
    """A tensor that has not been read. Index it to read a part, even after its file is closed."""

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader, self._name = reader, name
        self._spec = reader.contents.spec(name)

    def get_shape(self) -> list[int]:
        return list(self._spec.shape)

    def get_dtype(self) -> str:
        """As in the header, such as "BF16"."""
        return _core.safetensors_dtype(self._spec.dtype)

    def __getitem__(self, index: Any) -> Any:
        return self._reader.part(self._name, index)


class safe_open:  # noqa: N801
    """An open safetensors file. Threads may share one, and its tensors outlive it.

    Args:
        filename: One file, not a folder or an index. An .hrz file stands for the safetensors file
            that it holds, and is never mapped.
        framework: "pt", "numpy", "flax", "cupy", or "headrace" for `hr.Array`s.
        device: "cpu", "cuda:N" or a GPU's number.
        backend: Matters only for PyTorch on the CPU. With "mmap" its tensors lie in a private
            mapping and are read when touched. With "pread" they are read at once. Either
            way, a request for a whole tensor checks the checksum that Headrace stored for it.

    Raises:
        SafetensorError: The file is damaged, or an option cannot be honoured.
        OSError: The file cannot be opened.
    """

    def __init__(
        self, filename: Path, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        if backend not in ("mmap", "pread"):
            raise SafetensorError(f"there is no backend {backend!r}. Use 'mmap' or 'pread'.")
        self._reader: Reader | None = Reader(filename, framework, device, may_map=backend == "mmap")

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._open().contents.specs)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their data."""
        return list(self._open().contents.specs)

    def metadata(self) -> dict[str, str] | None:
        """None if the header has none."""
        metadata = self._open().contents.metadata
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> Any:
        """Calls in the order of `keys` or `offset_keys` find their tensors read ahead."""
        return self._open().tensor(name)

    def get_tensors(self) -> dict[str, Any]:
        """All of them by one transfer, in the order of `offset_keys`."""
        return self._open().tensors()

    def get_slice(self, name: str) -> Slice:
        return Slice(self._open(), name)

    def get_tensor_meta(self, name: str) -> TensorMeta:
        """It reads no data."""
        contents = self._open().contents
        spec = contents.spec(name)
        start = contents.starts[name]
        dtype = _core.safetensors_dtype(spec.dtype)
        return TensorMeta(dtype, list(spec.shape), (start, start + spec.nbytes))

    def prefetch(
        self,
        plan: Mapping[str, slice | None] | None = None,
        *,
        device: Any = None,
        threads: int = 8,
    ) -> PrefetchLoader:
        """Allocates the tensors, and starts to load them in the background.

        Args:
            plan: The tensors to load, by default all. Each name maps to None for the whole tensor,
                or to a slice of its rows with a step of 1.
            device: By default the one that the file was opened with.
            threads: It has no effect, since the engine's threads serve all transfers.
        """
        natural(threads, "threads")
        return self._open().prefetch(plan, device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.stop_reading_ahead()

    def _open(self) -> Reader:
        reader = self._reader
        if reader is None:
            raise SafetensorError("the file is closed")
        return reader
