"""Moves bytes and tensors between storage and GPU memory, and says which route they took."""

import os
import sys

from headrace import _core
from headrace._arrays.batches import Batches, batches
from headrace._arrays.chunks import chunks
from headrace._arrays.stored_array import StoredArray, open_array
from headrace._arrays.writer import Writer
from headrace._compute.gpus import GpuInfo, gpus
from headrace._compute.launch_arguments import In, InOut, Out
from headrace._compute.matmul import MatmulReport, matmul
from headrace._compute.module import Module
from headrace._compute.streams import Event, Stream
from headrace._compute.timeit import timeit
from headrace._core import Kernel, Timings, gpu_count
from headrace._core import version as __version__
from headrace._errors import (
    ArgumentError,
    ArgumentTypeError,
    CancelledError,
    ChecksumError,
    CompileError,
    DeviceError,
    Error,
    FileChangedError,
    FormatError,
    NoDeviceError,
    NoSpaceError,
    NoTensorError,
    NotFoundError,
    OutOfMemoryError,
    OutOfRangeError,
    PermissionDeniedError,
    SignatureError,
    StorageError,
    UnsupportedError,
)
from headrace._io.copy import copy
from headrace._io.engine import Counters, Engine, default_engine
from headrace._io.extents import Extent, read_extents, write_extents
from headrace._io.file import File
from headrace._io.transfer import Report, Transfer, record
from headrace._memory.array import Array, empty
from headrace._memory.buffers import to_device
from headrace._models.model import (
    Model,
    ModelInfo,
    PendingLoad,
    Read,
    TensorInfo,
    inspect,
    iter_tensors,
    load,
)
from headrace._models.save import free_snapshot_memory, save, save_async
from headrace._patch import patch

# The core looks for the packages of NVRTC, cuBLAS and OpenBLAS beside this one, and inside it.
_core.set_package_folders(
    [os.fsencode(each) for each in sys.path + __path__ if isinstance(each, str) and each[:1] == "/"]
)

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Array",
    "Batches",
    "CancelledError",
    "ChecksumError",
    "CompileError",
    "Counters",
    "DeviceError",
    "Engine",
    "Error",
    "Event",
    "Extent",
    "File",
    "FileChangedError",
    "FormatError",
    "GpuInfo",
    "In",
    "InOut",
    "Kernel",
    "MatmulReport",
    "Model",
    "ModelInfo",
    "Module",
    "NoDeviceError",
    "NoSpaceError",
    "NoTensorError",
    "NotFoundError",
    "Out",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PendingLoad",
    "PermissionDeniedError",
    "Read",
    "Report",
    "SignatureError",
    "StorageError",
    "StoredArray",
    "Stream",
    "TensorInfo",
    "Timings",
    "Transfer",
    "UnsupportedError",
    "Writer",
    "__version__",
    "batches",
    "chunks",
    "copy",
    "default_engine",
    "empty",
    "free_snapshot_memory",
    "gpu_count",
    "gpus",
    "inspect",
    "iter_tensors",
    "load",
    "matmul",
    "open_array",
    "patch",
    "read_extents",
    "record",
    "save",
    "save_async",
    "timeit",
    "to_device",
    "write_extents",
]
