"""`headrace convert` on a model of 16 GB, beside the speed at which the disk writes.

The model lies in tmpfs, so that the disk has only to write. The disk's limit is measured on new
files, once before the conversion and once after. Nothing is deleted in between, since a drive may
still be discarding a file's blocks when the next trial starts.
"""

import math
import mmap
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from harness.bench import MIB, Bench, Job
from harness.synthetic import Model, transformer
from harness.worker import Values

THREADS, REQUEST = 16, 4 * MIB  # As for the limit that `headrace bench` measures.


def create(model: Model) -> Values:
    """Each tensor is another window on the same random bits, which is quick to make."""
    import headrace as hr

    shapes = {n: s for index in range(len(model.blocks)) for n, s in model.shapes(index).items()}
    count = max(map(math.prod, shapes.values())) + len(shapes)
    bits = np.random.default_rng(0).bit_generator.random_raw(count // 4 + 1).view(np.uint16)
    tensors = {
        name: bits[start : start + math.prod(shape)].reshape(shape)
        for start, (name, shape) in enumerate(shapes.items())
    }
    hr.save(tensors, model.folder, max_shard_size="5GB")
    return {}


def disk_write(folder: Path, size: int) -> Values:
    """Direct writes of random bytes into a new file, until they are durable."""
    offsets = range(0, size, REQUEST)
    buffers = [mmap.mmap(-1, REQUEST, mmap.MAP_PRIVATE) for _ in range(THREADS)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(REQUEST))
    file = os.open(
        Path(tempfile.mkdtemp(dir=folder), "limit"), os.O_CREAT | os.O_WRONLY | os.O_DIRECT
    )
    unwritten = iter(offsets)

    def write(buffer: mmap.mmap) -> int:
        return sum(os.pwrite(file, buffer, offset) for offset in unwritten)

    os.sync()
    start = time.perf_counter()
    os.posix_fallocate(file, 0, len(offsets) * REQUEST)
    with ThreadPoolExecutor(THREADS) as pool:
        written = sum(pool.map(write, buffers))
    os.fsync(file)
    seconds = time.perf_counter() - start
    os.close(file)
    return {"bytes": written, "seconds": seconds}


def peak_memory_of(process: "subprocess.Popen[bytes]") -> int:
    """Waits for the process. Its `ru_maxrss` would count this one's memory at the fork too."""
    peak = 0
    while process.poll() is None:
        _, _, rest = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")
        peak = int(rest.split()[0]) << 10 if rest else peak
        time.sleep(0.002)
    return peak


def conversion(headrace: Path, model: Model, output: Path) -> Values:
    os.sync()
    start = time.perf_counter()
    command = [headrace, "convert", model.folder, output, "--max-shard-size", "2GB"]
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    peak = peak_memory_of(process)
    seconds = time.perf_counter() - start
    if process.returncode != 0:
        raise RuntimeError(f"exit status {process.returncode}")
    environment = os.environ | {"HEADRACE_CACHE": "bypass"}
    check = [headrace, "diff", model.folder, output]
    subprocess.run(list(map(str, check)), check=True, capture_output=True, env=environment)
    return {"bytes": model.size, "seconds": seconds, "host_bytes": peak}


def convert(bench: Bench) -> None:
    headrace = bench.options.build / "bin/headrace"
    model = transformer(bench.tmpfs / "model", 32, 2, bench.scale)
    bench.run(Job("create", partial(create, model), timeout=120))
    limit = Job("the disk, writing", partial(disk_write, bench.disk, model.size // 4), timeout=120)
    trial = partial(conversion, headrace, model, bench.disk / "converted")
    ours = Job("headrace convert", trial, timeout=180)
    bench.in_turns({limit: 2, ours: 1})
    bench.speedup("convert / the disk", ours, limit, target=">= 0.85")
    bench.ratio("memory / 1 GB", bench.value(ours, key="host_bytes"), 1e9, "<= 1")
