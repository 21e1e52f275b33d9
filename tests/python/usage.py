"""What this process holds and spends."""

import ctypes
import gc
import os
import re
import resource
import sys
from pathlib import Path
from typing import NamedTuple

from machine import HAS_REAL_GPU, IS_FAKE, fake_control

LIBC = ctypes.CDLL(None)


def _numbers(count):
    return type("Numbers", (ctypes.Structure,), {"_fields_": [("all", ctypes.c_long * count)]})


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def _held_on_gpu():
    if IS_FAKE:
        counts = fake_control(6, _numbers(4))().all
        return dict(zip(["gpu bytes", "pinned bytes", "streams", "events"], counts, strict=True))
    if not HAS_REAL_GPU or "PYTEST_XDIST_WORKER" in os.environ:  # It counts all processes.
        return {}
    import torch

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return {"gpu bytes": -torch.cuda.mem_get_info()[0]}


def held():
    """Amounts of which only the changes mean anything."""
    gc.collect()
    LIBC.malloc_trim(0)
    heap = ctypes.CFUNCTYPE(_numbers(10))(("mallinfo2", LIBC))().all
    return _held_on_gpu() | {
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "objects": sys.getallocatedblocks(),
        "heap bytes": heap[4] + heap[7],  # They are hblkhd and uordblks.
        "resident bytes": status_bytes("RssAnon"),
    }


def _cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


class Cost(NamedTuple):
    seconds: float
    """Of CPU."""
    bytes: int
    """How far the resident size rose."""


def cost_of(work):
    LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    seconds, size = _cpu_seconds(), status_bytes("VmRSS")
    work()
    return Cost(_cpu_seconds() - seconds, status_bytes("VmHWM") - size)
