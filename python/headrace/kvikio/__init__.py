"""A drop-in for kvikIO's files: change `kvikio` to `headrace.kvikio`.

It follows kvikIO 26.10, and differs in these ways:
- `Mmap`, `zarr`, `cufile_driver`, the statistics, the page-cache functions and `__version__` are
  absent.
- `RemoteFile` always asks the server for the size, and fails if the object changes. It has no
  WebHDFS. It also reads AWS's files, and signs only if it finds a key. The `http_*` settings apply
  to files opened afterwards, and `http_timeout` bounds a stall, not a whole request.
- Host memory works without a CUDA driver, in `raw_read` and `raw_write` too.
- For GPU memory, `compat_mode` OFF demands the route `gds`, and ON takes the route `staged`. Under
  AUTO, `is_compat_mode_preferred` says whether nvidia-fs is missing, and the engine chooses each
  route regardless.
- Other settings are checked and stored, but have no effect. Only `KVIKIO_COMPAT_MODE` is read from
  the environment. `defaults.set` with one bad entry changes nothing.
- Registering memory or a stream only checks the argument. `bounce_buffer_free` gives 0.
- Buffers may also be DLPack objects and PyTorch storages. Fortran order is accepted only for NumPy
  and CuPy arrays. Reading into read-only memory is refused.
- A read past the end of the file into host memory gives the number of bytes read.
- `dev_offset` counts in the size check. Without `size`, the rest of the buffer moves.
- A transfer waits for the framework's current stream, not the default stream. Stream calls are
  queued wherever that is safe, and a read measures the file when it is called.
- A future keeps its buffer and file alive. Dropping it waits, and `get` may be repeated.
- A call that the file's mode rules out fails at once, not in the future.
- The modes are "r", "r+", "w" and "w+". One "b" may stand anywhere, and other letters are refused.
- Files must be regular, and readable even in the mode "w". A file that another program changes
  during a read is an error.
- Errors have the same built-in types, are also `hr.Error`s, and have other messages.
- `numpy.tofile` accepts a list.
"""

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
