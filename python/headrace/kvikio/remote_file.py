"""kvikIO's file behind HTTP or S3."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

import headrace as hr
from headrace._arguments import text
from headrace.kvikio._errors import UnusableError, as_runtime_errors, unsigned
from headrace.kvikio.cufile import IOFuture, _window_of
from headrace.kvikio.defaults import _http_variables

if TYPE_CHECKING:
    from typing_extensions import Self

_AWS_HOST = re.compile(r"(.+\.)?s3([.-][a-z0-9-]+)?\.amazonaws\.com")


class RemoteEndpointType(enum.Enum):
    """How a URL is opened."""

    AUTO = 0
    S3 = 1
    S3_PUBLIC = 2
    S3_PRESIGNED_URL = 3
    WEBHDFS = 4
    HTTP = 5


def is_remote_file_available() -> bool:
    """True of every build. A machine that lacks libcurl says so when a URL is opened."""
    return True


def infer_remote_endpoint_type(url: str) -> RemoteEndpointType:
    """The type that `RemoteFile.open` picks by default."""
    return _types_for(url)[0]


class RemoteFile:
    """One version of an object, from one of the `open` methods. It is thread-safe.

    Opening always asks the server for the object's version, so `nbytes` is only checked.
    """

    def __init__(self, file: hr.File, kind: RemoteEndpointType) -> None:
        self._file = file
        self._kind = kind

    @classmethod
    def open(
        cls,
        url: str,
        remote_endpoint_type: RemoteEndpointType = RemoteEndpointType.AUTO,
        allow_list: Sequence[RemoteEndpointType] | None = None,
        nbytes: int | None = None,
    ) -> Self:
        """Opens it as the first type of `allow_list` that fits the URL, unless a type is given."""
        fitting = _types_for(url)
        kinds = [
            kind
            for kind in (fitting if allow_list is None else allow_list)
            if kind in fitting and remote_endpoint_type in (kind, RemoteEndpointType.AUTO)
        ]
        if not kinds:
            raise UnusableError("the URL fits none of the endpoint types that are allowed")
        if kinds[0] == RemoteEndpointType.S3:
            return cls.open_s3_url(url, nbytes)
        if kinds[0] == RemoteEndpointType.WEBHDFS:
            return cls.open_webhdfs(url, nbytes)
        return cls._open(url, kinds[0], nbytes)

    @classmethod
    def open_http(cls, url: str, nbytes: int | None = None) -> Self:
        return cls._open(url, RemoteEndpointType.HTTP, nbytes)

    @classmethod
    def open_s3_public(cls, url: str, nbytes: int | None = None) -> Self:
        return cls._open(url, RemoteEndpointType.S3_PUBLIC, nbytes)

    @classmethod
    def open_s3_presigned_url(cls, presigned_url: str, nbytes: int | None = None) -> Self:
        return cls._open(presigned_url, RemoteEndpointType.S3_PRESIGNED_URL, nbytes)

    @classmethod
    def open_webhdfs(cls, url: str, nbytes: int | None = None) -> Self:
        """Always refuses."""
        raise UnusableError("WebHDFS is not supported. Use HTTP or S3.")

    @classmethod
    def open_s3(
        cls,
        bucket_name: str,
        object_name: str,
        nbytes: int | None = None,
        aws_region_name: str | None = None,
        aws_access_key_id: str | None = None,
        aws_secret_access_key: str | None = None,
        aws_endpoint_url: str | None = None,
        aws_session_token: str | None = None,
    ) -> Self:
        """What is left out comes from AWS's variables and files."""
        keys = (aws_access_key_id, aws_secret_access_key)
        variables = _aws_variables(aws_region_name, *keys, aws_endpoint_url, aws_session_token)
        return cls._open(
            _s3_url(bucket_name, object_name), RemoteEndpointType.S3, nbytes, variables
        )

    @classmethod
    def open_s3_url(
        cls,
        url: str,
        nbytes: int | None = None,
        aws_region_name: str | None = None,
        aws_access_key_id: str | None = None,
        aws_secret_access_key: str | None = None,
        aws_endpoint_url: str | None = None,
        aws_session_token: str | None = None,
    ) -> Self:
        """Opens an s3 URL, or an object's HTTP address, whose requests are then signed."""
        addressing = {}
        if _scheme_of(url) != "s3":
            parts = urlsplit(url)
            if parts.query:  # To drop it might read another version.
                raise UnusableError("a URL with a query cannot be signed. Pre-sign it instead.")
            aws_endpoint_url = f"{parts.scheme}://{parts.netloc}"
            # Where the host names the bucket, the key's first part stands in for it.
            bucket, _, key = unquote(parts.path[1:]).partition("/")
            url = _s3_url(quote(bucket, safe=""), key)
            addressing = {"s3.addressing_style": "path"}
        keys = (aws_access_key_id, aws_secret_access_key)
        variables = _aws_variables(aws_region_name, *keys, aws_endpoint_url, aws_session_token)
        return cls._open(url, RemoteEndpointType.S3, nbytes, variables | addressing)

    @classmethod
    def _open(
        cls,
        url: str,
        kind: RemoteEndpointType,
        nbytes: int | None,
        variables: dict[str, str] | None = None,
    ) -> Self:
        _scheme_of(url)
        if nbytes is not None:
            unsigned(nbytes, "nbytes")
        with as_runtime_errors():
            return cls(_FileWithVariables(url, _http_variables() | (variables or {})), kind)

    def close(self) -> None:
        """Does nothing, as in kvikIO: connections belong to the process."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return f"<RemoteFile {self._file.path}>"

    def remote_endpoint_type(self) -> RemoteEndpointType:
        return self._kind

    def nbytes(self) -> int:
        return self._file.size

    def read(self, buf: Any, size: int | None = None, file_offset: int = 0) -> int:
        """Returns the bytes read. A range that passes the end is a `ValueError`."""
        return self.pread(buf, size, file_offset).get()

    def pread(self, buf: Any, size: int | None = None, file_offset: int = 0) -> IOFuture:
        """Starts a `read`."""
        window = _window_of(buf, size, 0, to_fill=True)
        end = unsigned(file_offset, "file_offset") + window.nbytes
        if end > self.nbytes():
            raise hr.OutOfRangeError(
                f"the range ends at {end}, but {self._file.path!r} has only {self.nbytes()} bytes"
            )
        with as_runtime_errors():
            return IOFuture(self._file.read_async(window, file_offset))


class _FileWithVariables(hr.File):
    def __init__(self, url: str, variables: dict[str, str]) -> None:
        self._own_variables = variables
        super().__init__(url)

    def _variables(self) -> dict[str, str]:
        return self._own_variables


def _s3_url(bucket: str, key: str) -> str:
    return f"s3://{bucket}/{key}" if key else f"s3://{bucket}"


def _aws_variables(
    region: str | None,
    key_id: str | None,
    secret: str | None,
    endpoint: str | None,
    token: str | None,
) -> dict[str, str]:
    """The arguments that were given, as variables that win over the environment and the profile."""
    # Only a temporary key has a token. The environment's would be another key's.
    if token is None and key_id is not None and not key_id.startswith("ASIA"):
        token = ""
    given = {
        "AWS_REGION": region,
        "AWS_ACCESS_KEY_ID": key_id,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false" if endpoint else None,
        "AWS_SECURITY_TOKEN": token,
        "AWS_SESSION_TOKEN": token,
    }
    return {name: value for name, value in given.items() if value is not None}


def _scheme_of(url: str) -> str:
    scheme, separator, _ = text(url, "the URL").lower().partition("://")
    if not separator or scheme not in ("http", "https", "s3"):
        raise UnusableError("the URL must begin with http://, https:// or s3://")
    return scheme


def _types_for(url: str) -> list[RemoteEndpointType]:
    """The endpoint types that can open the URL, the likeliest first."""
    kind = RemoteEndpointType
    if _scheme_of(url) == "s3":
        return [kind.S3, kind.S3_PUBLIC]
    parts = urlsplit(url)
    if "x-amz-signature=" in parts.query.lower():
        return [kind.S3_PRESIGNED_URL, kind.HTTP]
    if _AWS_HOST.fullmatch(parts.hostname or "") and not parts.query:
        return [kind.S3, kind.S3_PUBLIC, kind.HTTP]
    if parts.path.startswith("/webhdfs/v1/"):
        return [kind.WEBHDFS, kind.HTTP]
    return [kind.HTTP, kind.S3_PUBLIC] + ([] if parts.query else [kind.S3])
