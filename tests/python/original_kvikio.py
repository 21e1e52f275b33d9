"""Lets another process run kvikIO itself on host memory, on a machine with or without a GPU."""

import os
import subprocess
from pathlib import Path

import pytest

PACKAGES = Path(__file__).parents[2] / "build/kvikio"

# kvikIO loads all of these from the driver, even for host memory, and the fake driver lacks some.
UNUSED_FUNCTIONS = """
    cuCtxCreate_v4 cuCtxDestroy_v2 cuCtxGetCurrent cuCtxGetDevice cuCtxPopCurrent_v2
    cuCtxPushCurrent_v2 cuDeviceGet cuDeviceGetAttribute cuDeviceGetCount
    cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain cuEventCreate cuEventDestroy_v2
    cuEventQuery cuEventRecord cuEventSynchronize cuLaunchHostFunc cuMemFreeHost
    cuMemGetAddressRange_v2 cuMemHostAlloc cuMemHostRegister_v2 cuMemHostUnregister cuMemcpyAsync
    cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync_v2 cuPointerGetAttribute cuPointerGetAttributes
    cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize
"""
# kvikIO takes any pointer for host memory when the driver says that it is not initialised.
DRIVER = """
    #define NOT_INITIALIZED 3
    int cuDriverGetVersion(int* version) { *version = 12000; return 0; }
    int cuGetErrorName(int error, const char** name) { *name = "NOT_INITIALIZED"; return 0; }
    int cuGetErrorString(int error, const char** text) { *text = "there is no GPU"; return 0; }
""" + "".join(f"int {name}() {{ return NOT_INITIALIZED; }}\n" for name in UNUSED_FUNCTIONS.split())


def environment_with_kvikio(folder):
    """It has kvikIO in compatibility mode, and a driver with no GPU, which is built in `folder`."""
    if not (PACKAGES / "kvikio").exists():
        pytest.skip("there is no kvikIO: `scripts/setup test` installs it")
    command = ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGES)]))
    variables = {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": paths, "KVIKIO_COMPAT_MODE": "ON"}
    return os.environ | variables
