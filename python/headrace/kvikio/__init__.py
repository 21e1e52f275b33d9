"""A drop-in for kvikIO's files: change `kvikio` to `headrace.kvikio`."""

from headrace.kvikio import defaults
from headrace.kvikio.buffer import bounce_buffer_free, memory_deregister, memory_register
from headrace.kvikio.cufile import CuFile
from headrace.kvikio.defaults import CompatMode, RemoteIOBackend, RemoteReactorDispatch
from headrace.kvikio.remote_file import (
    RemoteEndpointType,
    RemoteFile,
    infer_remote_endpoint_type,
    is_remote_file_available,
)
from headrace.kvikio.stream import stream_deregister, stream_register

__all__ = [
    "CompatMode",
    "CuFile",
    "RemoteEndpointType",
    "RemoteFile",
    "RemoteIOBackend",
    "RemoteReactorDispatch",
    "bounce_buffer_free",
    "defaults",
    "infer_remote_endpoint_type",
    "is_remote_file_available",
    "memory_deregister",
    "memory_register",
    "stream_deregister",
    "stream_register",
]
