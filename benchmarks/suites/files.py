"""A file of random bytes. native/worker.cpp runs Headrace, plain code and the hardware limits."""

import json
import multiprocessing
import os
import signal
import subprocess
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness.bench import GIB, KIB, MIB, Bench, Job, Peer
from harness.native import ask, command_for
from harness.worker import Values, on_cpus


def _call_kvikio(action: str, path: Path, device: str, **settings: Any) -> Values:
    from suites import kvikio_trials

    return kvikio_trials.run(action, path, device, **settings)


def _size(bench: Bench) -> int:
    return max(16, round(4 * GIB / MIB * bench.scale)) * MIB


@cache
def _file(bench: Bench) -> Path:
    path = bench.disk / "random.bin"
    for request in (f"create size={_size(bench)}", "read"):
        bench.run(
            Job(request, partial(ask, command_for(bench, path, bench.device), request), timeout=90)
        )
    return path


def _native(
    bench: Bench, name: str, request: str, cpus: int | None = None, fresh: bool = False
) -> Job:
    trial = partial(ask, command_for(bench, _file(bench), bench.device), request, fresh)
    return Job(name, partial(on_cpus, cpus, trial), f"on {cpus}" if cpus else "headrace", 60)


def _kvikio(
    bench: Bench, action: str, worker: str = "kvikio", cpus: int | None = None, **settings: Any
) -> list[Job]:
    """One job, or none without a GPU."""
    label = " ".join(f"{key}={value}" for key, value in settings.items()) or "defaults"
    name = f"{cpus} CPUs, kvikio {label}" if cpus else f"kvikio {label}"
    trial = partial(_call_kvikio, action, _file(bench), bench.device, **settings)
    return [Peer(name, partial(on_cpus, cpus, trial), worker, 40)] if bench.has_gpu else []


@cache
def _kvikios_best(bench: Bench, cpus: int | None = None) -> dict[str, Any]:
    """The fastest settings of a sweep. Its runs do not count, so luck in it gains nothing."""
    worker = f"kvikio on {cpus}" if cpus else "kvikio"

    def speed(settings: dict[str, Any]) -> float:
        # All settings have one name here, so that a kvikIO that hangs costs only one timeout.
        jobs = _kvikio(bench, "read", worker, cpus, warmed=True, **settings)
        runs = (bench.try_run(Peer("kvikio's sweep", job.trial, worker, 40)) for job in jobs)
        return sum(run.get("speed", 0) for run in runs)

    threads = (cpus, 2 * cpus) if cpus else (8, 12, 16)
    return max(({"threads": n, "task_mib": m} for n in threads for m in (1, 2, 4, 16)), key=speed)


def read(bench: Bench) -> None:
    native = partial(_native, bench)
    ours, limits = native("headrace", "read"), [native("page cache", "page-cache")]
    pinned = native("headrace, route pinned", "read route=pinned")
    others = [
        native("headrace, with a checksum", "read checksum=1"),
        native("CRC-32C alone", "crc32c"),
        native("read plus copy", "read-plus-copy"),
    ]
    if bench.has_gpu:
        limits.append(native("PCIe", "link"))
        others += [native("headrace, queued on a stream", "queued-read"), pinned]
    kvikio = _kvikio(bench, "read", "kvikio defaults")
    kvikio += _kvikio(bench, "read", **_kvikios_best(bench))
    jobs = [*limits, ours, *others, *kvikio]
    bench.warm_up(*jobs)
    bench.in_turns(dict.fromkeys(jobs, 7))
    bench.stop("kvikio defaults")
    cpu_time = partial(bench.value, key="cpu_per_byte")
    bench.ratio("read / limit", bench.value(ours), min(map(bench.value, limits)), ">= 0.98")
    bench.speedup("read / kvikIO", ours, *kvikio, target=">= 1.1")
    bench.ratio("CPU time / kvikIO's", cpu_time(ours), cpu_time(*kvikio), "<= 0.5")
    bench.ratio("CPU time, pinned / staged", cpu_time(pinned), cpu_time(ours), "<= 0.333")


def _copy_memory(size: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    source, destination, parent = bytearray(b"x") * size, bytearray(size), os.getppid()
    while os.getppid() == parent:
        destination[:] = source


def busy_host(bench: Bench) -> None:
    """A quarter of the CPUs copy memory, which takes the RAM's bandwidth and the shared cache."""
    ours = _native(bench, "headrace", "read")
    kvikio = _kvikio(bench, "read", **_kvikios_best(bench))
    count = max(1, len(os.sched_getaffinity(0)) // 4)
    with multiprocessing.get_context("fork").Pool(count) as pool:
        pool.map_async(_copy_memory, [_size(bench) // 8] * count, chunksize=1)
        bench.warm_up(ours, *kvikio)
        bench.in_turns(dict.fromkeys([ours, *kvikio], 5))
    bench.speedup("read / kvikIO", ours, *kvikio)


def few_cpus(bench: Bench) -> None:
    routes = ("auto", "staged", "pinned") if bench.has_gpu else ("auto",)
    for cpus in (n for n in (2, 4) if n <= len(os.sched_getaffinity(0))):
        ours = [_native(bench, f"{cpus} CPUs, {r}", f"read route={r}", cpus) for r in routes]
        kvikio = _kvikio(bench, "read", f"kvikio on {cpus}", cpus, **_kvikios_best(bench, cpus))
        bench.in_turns(dict.fromkeys(ours + kvikio, 5))
        bench.stop(*(job.worker for job in ours + kvikio))
        if cpus == 4:
            bench.speedup("4 CPUs / kvikIO, the minimum", ours[0], *kvikio, target=">= 1.4")
            bench.speedup("4 CPUs / kvikIO, the aim", ours[0], *kvikio, target=">= 1.5")


def gather(bench: Bench) -> None:
    large = f"gather length=4096 rows={_size(bench) // (4 * KIB)}"
    small = f"gather length=512 rows={_size(bench) // KIB}"
    whole, ours_large, _, ours_small, pread_small = jobs = [
        _native(bench, "headrace, whole file", "read"),
        _native(bench, "headrace, 4 KiB", large),
        _native(bench, "pread, 4 KiB", f"{large} pread=1"),
        _native(bench, "headrace, 512 B", small),
        _native(bench, "pread, 512 B", f"{small} pread=1"),
    ]
    kvikio = [job for n in (1, 4, 16) for job in _kvikio(bench, "gather", threads=n, task_mib=4)]
    bench.in_turns(dict.fromkeys(jobs, 5))
    bench.in_turns(dict.fromkeys(kvikio, 2))
    bench.speedup("4 KiB / whole file", ours_large, whole, target=">= 0.9")
    bench.speedup("4 KiB / kvikIO", ours_large, *kvikio, target=">= 100")
    bench.speedup("512 B / pread", ours_small, pread_small, target=">= 4")


def small_reads(bench: Bench) -> None:
    if bench.has_gpu:
        request = f"small-reads length=4096 rows={min(5000, _size(bench) // 4096)}"
        ours = _native(bench, "headrace", request)
        plain = _native(bench, "pread plus one copy", f"{request} pread=1")
        bench.in_turns({ours: 9, plain: 9})
        bench.speedup("read / pread plus one copy", ours, plain, target=">= 1")


def first_read(bench: Bench) -> None:
    """Each round has new processes, in which CUDA has started but the library has not."""
    jobs = [
        _native(bench, "headrace, warm", "read"),
        _native(bench, "headrace", "read", fresh=True),
    ]
    for number, settings in enumerate(({"threads": 8, "task_mib": 4}, _kvikios_best(bench))):
        jobs += _kvikio(bench, "read", f"new kvikio {number}", **settings)
    jobs = list({job.name: job for job in jobs}.values())
    for _ in range(bench.rounds(3)):
        bench.in_turns(dict.fromkeys(jobs, 1))
        bench.stop("new kvikio 0", "new kvikio 1")


def write(bench: Bench) -> None:
    ours = _native(bench, "headrace", "write")
    kvikio = [job for n in (2, 8, 16) for job in _kvikio(bench, "write", threads=n, task_mib=4)]
    bench.in_turns(dict.fromkeys([ours, *kvikio], 2))
    bench.speedup("write / kvikIO", ours, *kvikio, target=">= 2.5")


def durable_write(bench: Bench) -> None:
    disk, ours = _native(bench, "disk", "disk-write"), _native(bench, "headrace", "write durable=1")
    bench.in_turns({disk: 3, ours: 3})
    bench.speedup("write / disk", ours, disk, target=">= 0.9")


def cold_read(bench: Bench) -> None:
    rows = {"disk": "disk-read cold=1", "headrace": "read cold=1", "headrace, next load": "read"}
    bench.in_turns({_native(bench, *row): 3 for row in rows.items()})
    bench.in_turns(dict.fromkeys(_kvikio(bench, "read", threads=16, task_mib=4, cold=True), 1))


def _fio(path: Path, jobs: int, depth: int) -> Values:
    options = f"""name=rows filename={path.name} rw=randread bs=4k direct=1 ioengine=io_uring
        invalidate=0 numjobs={jobs} iodepth={depth} runtime=1 randrepeat=0
        readonly group_reporting output-format=json""".split()
    output = subprocess.check_output(["fio", *(f"--{it}" for it in options)], cwd=path.parent)
    return {"speed": float(json.loads(output)["jobs"][0]["read"]["bw_bytes"])}


def cold_gather(bench: Bench) -> None:
    ours = _native(bench, "headrace", f"gather length=4096 rows={_size(bench) // 40960} cold=1")
    fio = [
        Peer(f"fio jobs={jobs} depth={depth}", partial(_fio, _file(bench), jobs, depth), "fio")
        for jobs, depth in ((1, 64), (1, 256), (4, 128))
    ]
    bench.in_turns(dict.fromkeys([ours, *fio], 3))
    bench.speedup("gather / fio", ours, *fio, target=">= 0.9")


def planning(bench: Bench) -> None:
    for count in (n for n in (1_000_000, 10_000_000) if 16 * n <= _size(bench)):
        bench.in_turns({_native(bench, f"{count} extents", f"plan extents={count}", fresh=True): 1})


def memory(bench: Bench) -> None:
    """The files are sparse, since their bytes do not matter. Each is read cold, and then warm."""
    sparse = bench.disk / "sparse.bin"
    for size in (_size(bench) // 2, _size(bench) * 5):
        with sparse.open("wb") as file:
            file.truncate(size)
        trial = partial(ask, command_for(bench, sparse, bench.device), "memory", True)
        for state in ("cold", "warm"):
            bench.in_turns({Job(f"{size // MIB} MiB, {state}", trial, timeout=60): 1})
