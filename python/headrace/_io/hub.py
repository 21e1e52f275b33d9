"""Fetches what `hf://` URLs name into huggingface_hub's cache, and gives its local paths.

Any other path is given back as it is. So is an `hf://` URL where huggingface_hub is not installed,
which the core then streams.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Collection
from typing import Any

from headrace import _core
from headrace._arguments import text
from headrace._errors import Error, NotFoundError, PermissionDeniedError, from_core


def fetch_file(path: bytes) -> bytes:
    return _fetch(path, lambda repository: [repository.file()])[0]


def fetch_model(path: bytes) -> bytes:
    """The path may name a file, an index or a folder. An index comes with its shards."""
    return fetch_tensors(path, None)[0]


def fetch_tensors(path: bytes, names: Collection[object] | None) -> list[bytes]:
    """As `fetch_model`, but gives only the shards that hold `names`, if the index has them all."""
    return _fetch(path, lambda repository: repository.model(names))


def _fetch(path: bytes, fetch: Callable[[_Repository], list[str]]) -> list[bytes]:
    if not _core.is_hub_url(path):
        return [path]
    try:
        import huggingface_hub.errors
    except ImportError:
        return [path]
    failures: list[Error] = []
    for place in _core.parse_hub_url(text(os.fsdecode(path), "the URL")):
        try:
            return [os.fsencode(file) for file in fetch(_Repository(huggingface_hub, place))]
        except Error as error:
            failure = error
        except Exception as error:
            failure = _translated(error, huggingface_hub.errors, path)
        if not failures and not isinstance(failure, NotFoundError | PermissionDeniedError):
            raise failure
        failures.append(failure)
    raise failures[0]


class _Repository:
    """One meaning of a URL."""

    def __init__(self, hub: Any, place: _core.HubPath) -> None:
        self._hub = hub
        self._place = place
        self._options = {"repo_id": place.repository, "repo_type": place.type}

    def file(self) -> str:
        if not self._place.path:
            raise self._hub.errors.EntryNotFoundError("it names no file")
        return self._download(self._place.path)

    def model(self, names: Collection[object] | None) -> list[str]:
        files = self._model_files()
        # Downloading by the revision's name records its commit in the cache, for offline use.
        head = self._download(files[0])
        snapshot = head.removesuffix(files[0])
        if len(files) > 1:  # They are shards with no index.
            self._complete(snapshot, files)
            return [head.rpartition("/")[0]]
        shards = _core.shards_by_tensor(os.fsencode(head))
        if shards is None:
            return [head]
        folder = files[0][: files[0].rfind("/") + 1]
        every = {folder + shard for shard in shards.values()}
        wanted = every
        has_parts = "headrace.parts" in shards  # The index then does not tell where a tensor is.
        if names and not has_parts and all(isinstance(it, str) and it in shards for it in names):
            wanted = {folder + shards[str(name)] for name in names}
        self._complete(snapshot, wanted)
        # A whole model is opened by its index, so that a shard that could not be had is an error.
        if wanted == every or all(os.path.exists(snapshot + it) for it in every):  # noqa: PTH110
            return [head]
        return [snapshot + file for file in sorted(wanted)]

    def _model_files(self) -> list[str]:
        """A file is tried first, since the API that lists a repository has a low rate limit."""
        if "." in self._place.path.rpartition("/")[2]:
            try:
                if os.path.isfile(self.file()):  # noqa: PTH113
                    return [self._place.path]
            except self._hub.errors.EntryNotFoundError:
                pass
        return self._place.model_files(self._list_files())

    def _list_files(self) -> list[str]:
        """Those on the Hub, or those in the cache if the Hub cannot be asked."""
        from pathlib import Path

        try:
            info = self._hub.repo_info(
                **self._options,
                revision=self._place.revision,
                timeout=self._hub.constants.HF_HUB_ETAG_TIMEOUT,
            )
        except Exception as error:
            if _status_of(error) in (401, 403, 404):
                raise
            snapshot = Path(
                self._hub.snapshot_download(
                    **self._options,
                    revision=self._place.revision,
                    local_files_only=True,
                    ignore_patterns="*",
                )
            )
            return [str(it.relative_to(snapshot)) for it in snapshot.rglob("*") if it.is_file()]
        return [file.rfilename for file in info.siblings or ()]

    def _download(self, file: str) -> str:
        revision = self._place.revision
        return str(self._hub.hf_hub_download(**self._options, filename=file, revision=revision))

    def _complete(self, snapshot: str, files: Collection[str]) -> None:
        """Adds the files to the snapshot, from its own commit even if the branch has moved."""
        import glob

        missing = [file for file in files if not os.path.exists(snapshot + file)]  # noqa: PTH110
        if missing:
            commit = snapshot.split("/")[-2]
            patterns = [glob.escape(file) for file in missing]
            self._hub.snapshot_download(**self._options, revision=commit, allow_patterns=patterns)


def _status_of(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _translated(error: Exception, errors: Any, path: bytes) -> Error:
    """The library's own message is left out, since it may quote a signed URL or a header."""
    status = _status_of(error)
    code, number = "not_found", errno.ENOENT
    if isinstance(error, errors.GatedRepoError) or status == 403:
        code, number = "permission_denied", errno.EACCES
        cause = "access was denied. Accept the repository's terms, and set HF_TOKEN"
    elif isinstance(error, errors.RepositoryNotFoundError) or status == 401:
        cause = "the Hub has no such repository. If it is private, set HF_TOKEN"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = "the repository has no such revision"
    elif isinstance(error, errors.LocalEntryNotFoundError):
        cause = "it is not in the cache, and HF_HUB_OFFLINE is set or the Hub cannot be reached"
    elif isinstance(error, errors.EntryNotFoundError):
        cause = "the repository has no such file"
    elif isinstance(error, errors.HFValidationError):
        code, cause = "invalid_argument", "that is no valid name for a repository"
    elif isinstance(error, OSError) and error.errno:
        number = error.errno
        code = "no_space" if number in (errno.ENOSPC, errno.EDQUOT) else "io"
        cause = f"the download failed: {os.strerror(number)}. Check the folder in HF_HOME"
    else:
        code, number = "io", 0
        answer = f", as the Hub answered {status}" if status else ""
        cause = f"huggingface_hub raised {type(error).__name__}{answer}. `hf download` tells more"
    shown = _core.without_secrets(path)
    return from_core(code, f"cannot open {os.fsdecode(shown)!r}: {cause}.", shown, None, number)
