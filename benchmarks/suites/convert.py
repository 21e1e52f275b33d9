"""`headrace convert` on a model of 16 GB, beside the speed at which the disk writes."""

import json
import os
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

from harness.bench import GIB, MIB, Bench, Job
from harness.synthetic import Model, transformer
from harness.worker import Values


def create(model: Model) -> Values:
    """Leaves the model in the page cache, so that the disk has only to write."""
    import headrace as hr

    hr.save(model.each_tensor("cpu"), model.folder, max_shard_size="5GB", cache="keep")
    return {}


def disk_write(headrace: Path, folder: Path, size: int) -> Values:
    flags = f"--io write --request {4 * MIB} --size {size} --device host --state cold --json"
    output = subprocess.check_output([headrace, "bench", folder, *flags.split()])
    return {"speed": json.loads(output)["ceilings"]["disk-write"]["bytes_per_second"]}


def peak_memory_of(process: "subprocess.Popen[bytes]") -> int:
    """Waits for the process. Its `ru_maxrss` would count this one's memory at the fork too."""
    peak = 0
    while process.poll() is None:
        _, _, rest = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")
        peak = int(rest.split()[0]) << 10 if rest else peak
        time.sleep(0.002)
    return peak


def conversion(headrace: Path, model: Model) -> Values:
    output = model.folder.with_name("converted")
    os.sync()
    start = time.perf_counter()
    command = [headrace, "convert", model.folder, output, "--max-shard-size", "2GB"]
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    peak = peak_memory_of(process)
    seconds = time.perf_counter() - start
    if process.returncode != 0:
        raise RuntimeError(f"exit status {process.returncode}")
    subprocess.run([headrace, "diff", model.folder, output], check=True, capture_output=True)
    shutil.rmtree(output)
    return {"bytes": model.size, "seconds": seconds, "host_bytes": peak}


def convert(bench: Bench) -> None:
    headrace = bench.options.build / "bin/headrace"
    model = transformer(bench.disk / "model", 32, 2, bench.scale)
    bench.run(Job("create", partial(create, model), timeout=240))
    sample = min(max(model.size // (64 * MIB), 1) * 64 * MIB, 4 * GIB)
    limit = Job("the disk, writing", partial(disk_write, headrace, bench.disk, sample), timeout=120)
    ours = Job("headrace convert", partial(conversion, headrace, model), timeout=180)
    bench.in_turns({limit: 2, ours: 2})
    bench.speedup("convert / the disk", ours, limit, target=">= 0.85")
    bench.ratio("memory / 1 GB", bench.value(ours, key="host_bytes"), 1e9, "<= 1")
