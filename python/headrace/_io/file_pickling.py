"""Pickles a `File` that is open for reading, as what it takes to open the same file again."""

from __future__ import annotations

import copyreg
import functools
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace import _core
from headrace._errors import ArgumentTypeError, FileChangedError
from headrace._io.engine import Engine, core_engine

if TYPE_CHECKING:
    from headrace._io.file import File

_EngineOptions = tuple[int, int, str, str]


class _Fingerprint(NamedTuple):
    inode: int
    birth: tuple[int, int]
    """The inode's generation and its birth time. Each is 0 where it is unknown, as for a URL."""
    version: tuple[int, int]
    """The size, and a stamp that changes with the content."""

    def is_same_file(self, other: _Fingerprint) -> bool:
        """A file may grow, its inode may be reused, and its copy elsewhere has another inode."""
        known = [pair for pair in zip(self.birth, other.birth, strict=True) if all(pair)]
        if known and self.inode == other.inode:
            return all(own == others for own, others in known)
        return self.version == other.version


class _Opening(NamedTuple):
    name: bytes
    engine: _EngineOptions | None
    fingerprint: _Fingerprint


def prepare(file: File) -> bytes | None:
    """For a file just opened: gives the folder that its name is relative to.

    That is empty for an absolute name or a URL, and None if the working folder has no path.
    """
    if _has_secrets(file):
        from multiprocessing.reduction import ForkingPickler

        ForkingPickler.register(type(file), _reduce_for_worker)
    is_relative = not (file._is_url or file._open().path().startswith(b"/"))
    try:
        return os.getcwdb() if is_relative else b""  # noqa: PTH109
    except OSError:
        return None


def state_to_store(file: File) -> dict[str, Any]:
    """For a pickle that may end up anywhere, such as in a checkpoint."""
    if _has_secrets(file):
        raise _refusal(
            file,
            "it was opened with a password, a query or keys, which the pickle would hold. "
            "Only multiprocessing may pickle it. Elsewhere, pass the URL and open it again.",
        )
    return _state_of(file)


def reopen(file: File, state: dict[str, Any]) -> None:
    opening: _Opening = state["_file"]
    vars(file).update(state, _file=None)
    file._engine = None if opening.engine is None else engine_with(opening.engine)
    again = _core.File(opening.name, _core.Mode.read, core_engine(file._engine), file._variables())
    if not opening.fingerprint.is_same_file(_Fingerprint(*again.fingerprint())):
        error = FileChangedError(
            f"cannot unpickle {file!r}: another file has taken its place. Open the path again."
        )
        error.path = file.path
        raise error
    file._file = again
    file._folder_at_opening = prepare(file)


def is_secret_url(name: bytes) -> bool:
    """Whether it is a URL with a password or a query."""
    return _core.is_url(name) and any(
        name.count(mark) > _core.without_secrets(name).count(mark) for mark in (b"@", b"?", b"#")
    )


def _has_secrets(file: File) -> bool:
    return file._is_url and (bool(file._variables()) or is_secret_url(file._open().path()))


def _state_of(file: File) -> dict[str, Any]:
    if not file._is_for_reading:
        raise _refusal(file, "it is open for writing. Pass the path, and open it where it is used.")
    opened = file._open()
    if file._folder_at_opening is None:
        raise _refusal(file, "its working folder had been removed. Open it by an absolute path.")
    name = os.path.join(file._folder_at_opening, opened.path())  # noqa: PTH118
    engine = None if file._engine is None else core_engine(file._engine).options()
    opening = _Opening(name, engine, _Fingerprint(*opened.fingerprint()))
    return vars(file) | {"_file": opening, "_engine": None}


def _reduce_for_worker(file: File) -> tuple[Any, ...]:
    return copyreg.__newobj__, (type(file),), _state_of(file)  # type: ignore[attr-defined]


@functools.cache
def engine_with(options: _EngineOptions) -> Engine:
    """Files share it, since each engine has threads and staging memory of its own."""
    threads, staging_limit, route, cache = options
    return Engine(threads=threads, staging_limit=staging_limit, route=route, cache=cache)


def _refusal(file: File, cause: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"cannot pickle {file!r}: {cause}")
