"""kvikIO's side of compare.py. It speaks the same protocol as worker.cpp.

Usage: kvikio_worker.py FILE DEVICE
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import cupy
import kvikio
import kvikio.defaults
import numpy as np

Values = dict[str, float]
Settings = dict[str, str]


def timed(size: int, work: Callable[[], object]) -> Values:
    cupy.cuda.Device().synchronize()
    cpu_start, start = time.process_time(), time.perf_counter()
    work()
    cupy.cuda.Device().synchronize()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return {"speed": size / seconds, "cpu_per_byte": cpu_seconds / size}


def require_equal(found: Any, expected: Any) -> None:
    if not cupy.array_equal(found, expected):
        raise RuntimeError("wrong bytes")


def plain_load(path: Path) -> Any:
    loaded = cupy.empty(path.stat().st_size, dtype=cupy.uint8)
    loaded.set(np.memmap(path, dtype=np.uint8, mode="r"))
    return loaded


def tune(settings: Settings) -> None:
    """Change only what differs, since each change of a size or count rebuilds a pool."""
    if "threads" not in settings:
        return
    task_size = int(settings["task"])
    wanted = {
        "compat_mode": kvikio.CompatMode.ON,
        "num_threads": int(settings["threads"]),
        "task_size": task_size,
        "bounce_buffer_size": task_size,
        "auto_direct_io_read": "direct" in settings,
        "auto_direct_io_write": False,
    }
    for key, value in wanted.items():
        if kvikio.defaults.get(key) != value:
            kvikio.defaults.set(key, value)


class Worker:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size
        self.memory = cupy.zeros(self.size, dtype=cupy.uint8)

    @cached_property
    def expected(self) -> Any:
        return plain_load(self.path)

    def read(self, settings: Settings) -> Values:
        def work() -> None:
            with kvikio.CuFile(self.path) as file:
                file.read(self.memory)

        if "cold" in settings:
            with self.path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        elif "warmed" in settings:
            work()
        self.memory.fill(0)
        values = timed(self.size, work)
        require_equal(self.memory, self.expected)
        return values

    def gather(self, settings: Settings) -> Values:
        length, total = int(settings["length"]), self.size // int(settings["length"])
        picks = np.random.default_rng().permutation(total)[: int(settings["rows"])]
        memory = self.memory[: len(picks) * length].reshape(-1, length)
        memory.fill(0)
        rows = list(zip(memory, (picks * length).tolist(), strict=True))

        def work() -> None:
            with kvikio.CuFile(self.path) as file:
                for future in [file.pread(row, length, offset) for row, offset in rows]:
                    future.get()

        values = timed(memory.size, work)
        require_equal(memory, self.expected[: total * length].reshape(-1, length)[picks])
        return values

    def write(self, _settings: Settings) -> Values:
        output, source = self.path.with_suffix(".kvikio"), self.expected
        try:
            with kvikio.CuFile(output, "w") as file:
                values = timed(self.size, lambda: file.write(source))
            require_equal(plain_load(output), source)
        finally:
            output.unlink(missing_ok=True)
        return values


def main() -> None:
    cupy.cuda.Device(int(sys.argv[2].removeprefix("cuda:"))).use()
    worker = Worker(Path(sys.argv[1]))
    actions = {"read": worker.read, "gather": worker.gather, "write": worker.write}
    for line in sys.stdin:
        name, *pairs = line.split()
        settings = dict(pair.split("=") for pair in pairs)
        tune(settings)
        print(json.dumps(actions[name](settings)), flush=True)


if __name__ == "__main__":
    main()
