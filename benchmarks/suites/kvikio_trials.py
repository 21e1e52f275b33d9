"""kvikIO's side of files.py. Only a worker imports this, since it starts CUDA."""

import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import cupy
import kvikio
import kvikio.defaults
import numpy as np

from harness.worker import Values

ROW_BYTES, ROWS = 4096, 20_000


def timed(size: int, work: Callable[[], object]) -> Values:
    cupy.cuda.Device().synchronize()
    cpu_start, start = time.process_time(), time.perf_counter()
    work()
    cupy.cuda.Device().synchronize()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return {"speed": size / seconds, "cpu_per_byte": cpu_seconds / size}


def require_equal(found: Any, expected: Any) -> None:
    if not cupy.array_equal(found, expected):
        raise ValueError("wrong bytes")


def plain_load(path: Path) -> Any:
    loaded = cupy.empty(path.stat().st_size, dtype=cupy.uint8)
    loaded.set(np.memmap(path, dtype=np.uint8, mode="r"))
    return loaded


content_of = cache(plain_load)


@cache
def destination_for(path: Path) -> Any:
    return cupy.zeros(path.stat().st_size, dtype=cupy.uint8)


def tune(threads: int, task_size: int, direct: bool) -> None:
    """Changes only what differs, since each change of a size or count rebuilds a pool."""
    wanted = {
        "compat_mode": kvikio.CompatMode.ON,
        "num_threads": threads,
        "task_size": task_size,
        "bounce_buffer_size": task_size,
        "auto_direct_io_read": direct,
        "auto_direct_io_write": False,
    }
    for key, value in wanted.items():
        if kvikio.defaults.get(key) != value:
            kvikio.defaults.set(key, value)


def read(path: Path, cold: bool, warmed: bool) -> Values:
    memory = destination_for(path)

    def work() -> None:
        with kvikio.CuFile(path) as file:
            file.read(memory)

    if cold:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if warmed:
        work()
    memory.fill(0)
    values = timed(memory.size, work)
    require_equal(memory, content_of(path))
    return values


def gather(path: Path) -> Values:
    all_rows = content_of(path).reshape(-1, ROW_BYTES)
    picks = np.random.default_rng().permutation(len(all_rows))[:ROWS]
    memory = destination_for(path).reshape(-1, ROW_BYTES)[: len(picks)]
    memory.fill(0)
    rows = list(zip(memory, (picks * ROW_BYTES).tolist(), strict=True))

    def work() -> None:
        with kvikio.CuFile(path) as file:
            for future in [file.pread(row, ROW_BYTES, offset) for row, offset in rows]:
                future.get()

    values = timed(memory.size, work)
    require_equal(memory, all_rows[picks])
    return values


def write(path: Path) -> Values:
    output, source = path.with_suffix(".kvikio"), content_of(path)
    try:
        with kvikio.CuFile(output, "w") as file:
            values = timed(source.size, lambda: file.write(source))
        require_equal(plain_load(output), source)
    finally:
        output.unlink(missing_ok=True)
    return values


def run(
    action: str,
    path: Path,
    device: str,
    threads: int = 0,
    task_mib: int = 0,
    cold: bool = False,
    warmed: bool = False,
) -> Values:
    """Without `threads`, kvikIO keeps its defaults. A cold read uses O_DIRECT."""
    cupy.cuda.Device(int(device.removeprefix("cuda:"))).use()
    if threads:
        tune(threads, task_mib << 20, direct=cold)
    if action == "read":
        return read(path, cold, warmed)
    return {"gather": gather, "write": write}[action](path)
