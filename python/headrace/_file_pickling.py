"""Pickles a `File` that is open for reading, as what it takes to open the same file again."""

from __future__ import annotations

import copyreg
import functools
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace import _core
from headrace._engine import Engine, core_engine
from headrace._errors import ArgumentTypeError, FileChangedError

if TYPE_CHECKING:
    from headrace._file import File

_EngineOptions = tuple[int, int, str, str]


class _Opening(NamedTuple):
    name: bytes
    engine: _EngineOptions | None
    fingerprint: tuple[int, int, int]


def prepare(file: File) -> bytes:
    """For a file just opened: gives the folder that its name is relative to, which may be none."""
    if _has_secrets(file):
        from multiprocessing.reduction import ForkingPickler

        ForkingPickler.register(type(file), _reduce_for_worker)
    is_relative = not (file._is_url or file._open().path().startswith(b"/"))
    return os.getcwdb() if is_relative else b""  # noqa: PTH109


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
    file._engine = None if opening.engine is None else _engine_with(opening.engine)
    again = _core.File(opening.name, _core.Mode.read, core_engine(file._engine), file._variables())
    inode, *version = again.fingerprint()
    # A local file may have grown, and on another machine it may have another inode.
    is_same_inode = not file._is_url and inode == opening.fingerprint[0]
    if not is_same_inode and tuple(version) != opening.fingerprint[1:]:
        error = FileChangedError(
            f"cannot unpickle {file!r}: another file has taken its place. Open the path again."
        )
        error.path = file.path
        raise error
    file._file = again
    file._folder_at_opening = prepare(file)


def _has_secrets(file: File) -> bool:
    if not file._is_url:
        return False
    name = file._open().path()
    return bool(file._variables()) or any(
        name.count(mark) > _core.without_secrets(name).count(mark) for mark in (b"@", b"?", b"#")
    )


def _state_of(file: File) -> dict[str, Any]:
    if not file._is_for_reading:
        raise _refusal(file, "it is open for writing. Pass the path, and open it where it is used.")
    opened = file._open()
    name = os.path.join(file._folder_at_opening, opened.path())  # noqa: PTH118
    engine = None if file._engine is None else core_engine(file._engine).options()
    return vars(file) | {"_file": _Opening(name, engine, opened.fingerprint()), "_engine": None}


def _reduce_for_worker(file: File) -> tuple[Any, ...]:
    return copyreg.__newobj__, (type(file),), _state_of(file)  # type: ignore[attr-defined]


@functools.cache
def _engine_with(options: _EngineOptions) -> Engine:
    """Files share it, since each engine has threads and staging memory of its own."""
    threads, staging_limit, route, cache = options
    return Engine(threads=threads, staging_limit=staging_limit, route=route, cache=cache)


def _refusal(file: File, cause: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"cannot pickle {file!r}: {cause}")
