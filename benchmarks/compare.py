#!/usr/bin/env python3
"""Headrace beside kvikIO, plain code, fio and the ceilings, in one run, with the bytes checked.

A peer that is not installed is left out, and the output says so.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from targets import verdicts
from workers import Measure, Values, Worker, ask_fresh, fio_random_reads, in_rounds

HERE = Path(__file__).resolve().parent
MIB = 1 << 20
Results = dict[str, Values]


def fastest_settings(kvikio: Worker, threads: tuple[int, ...]) -> str:
    """Of a sweep. The timed rounds come later, so that luck here gains nothing."""
    sweep = [f"threads={n} task={size * MIB}" for n in threads for size in (1, 2, 4, 16)]
    return max(sweep, key=lambda tried: kvikio.ask(f"read {tried} warmed=1")["speed"])


@dataclass
class Bench:
    """The file under test, and the workers that stay up between workloads."""

    path: Path
    size: int
    device: str
    worker: Path
    stack: ExitStack

    def command(self, path: Path | None = None) -> list[str | Path]:
        return [self.worker, path or self.path, self.device]

    @property
    def kvikio_command(self) -> list[str | Path]:
        return [sys.executable, HERE / "kvikio_worker.py", self.path, self.device]

    @property
    def has_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def has_kvikio(self) -> bool:
        return self.has_gpu and importlib.util.find_spec("kvikio") is not None

    @cached_property
    def ours(self) -> Worker:
        return self.stack.enter_context(Worker(self.command()))

    @cached_property
    def kvikio(self) -> Worker:
        return self.stack.enter_context(Worker(self.kvikio_command))

    @cached_property
    def kvikio_read_settings(self) -> str:
        return fastest_settings(self.kvikio, (8, 12, 16))

    def kvikio_at(self, request: str, *settings: str) -> dict[str, Measure]:
        if not self.has_kvikio:
            return {}
        return {f"kvikIO {each}": self.kvikio.asking(f"{request} {each}") for each in settings}


def warm_read(bench: Bench) -> Results:
    ours = bench.ours
    contenders = {
        "page cache": ours.asking("page-cache"),
        "Headrace": ours.asking("read"),
        "Headrace, with checksum": ours.asking("read checksum=1"),
        "CRC-32C alone": ours.asking("crc32c"),
        "read plus copy": ours.asking("read-plus-copy"),
    }
    if bench.has_gpu:
        contenders["link"] = ours.asking("link")
        contenders["Headrace, queued on a stream"] = ours.asking("queued-read")
        contenders["Headrace, route pinned"] = ours.asking("read route=pinned")
    with ExitStack() as stack:
        if bench.has_kvikio:
            defaults = stack.enter_context(Worker(bench.kvikio_command))
            contenders["kvikIO defaults"] = defaults.asking("read")
            contenders |= bench.kvikio_at("read", bench.kvikio_read_settings)
        in_rounds(1, contenders)
        return in_rounds(7, contenders)


def first_read(bench: Bench) -> Results:
    contenders: dict[str, Measure] = {
        "Headrace, warm": bench.ours.asking("read"),
        "Headrace": partial(ask_fresh, bench.command(), "read"),
    }
    if bench.has_kvikio:
        for settings in sorted({f"threads=8 task={4 * MIB}", bench.kvikio_read_settings}):
            request = f"read {settings}"
            contenders[f"kvikIO {settings}"] = partial(ask_fresh, bench.kvikio_command, request)
    return in_rounds(3, contenders)


def few_cpus(bench: Bench) -> Results:
    results: Results = {}
    for cpus in (n for n in (2, 4) if n <= len(os.sched_getaffinity(0))):
        with ExitStack() as stack:
            worker = stack.enter_context(Worker(bench.command(), cpus))
            routes = ("auto", "staged", "pinned") if bench.has_gpu else ("auto",)
            contenders = {f"{cpus} CPUs, {r}": worker.asking(f"read route={r}") for r in routes}
            if bench.has_kvikio:
                kvikio = stack.enter_context(Worker(bench.kvikio_command, cpus))
                settings = fastest_settings(kvikio, (cpus, 2 * cpus))
                contenders[f"{cpus} CPUs, kvikIO {settings}"] = kvikio.asking(f"read {settings}")
            results |= in_rounds(5, contenders)
    return results


def small_reads(bench: Bench) -> Results:
    if not bench.has_gpu:
        return {}
    request = f"small-reads length=4096 rows={min(5000, bench.size // 4096)}"
    contenders = {"Headrace": request, "pread plus one copy": f"{request} pread=1"}
    return in_rounds(9, {name: bench.ours.asking(each) for name, each in contenders.items()})


def warm_rows(bench: Bench) -> Results:
    large = f"gather length=4096 rows={bench.size // 4096}"
    small = f"gather length=512 rows={bench.size // 1024}"
    contenders = {
        "Headrace, whole file": bench.ours.asking("read"),
        "Headrace, 4 KiB": bench.ours.asking(large),
        "pread, 4 KiB": bench.ours.asking(f"{large} pread=1"),
        "Headrace, 512 B": bench.ours.asking(small),
        "pread, 512 B": bench.ours.asking(f"{small} pread=1"),
    }
    settings = (f"threads={threads} task={4 * MIB}" for threads in (1, 4, 16))
    return in_rounds(5, contenders) | in_rounds(
        2, bench.kvikio_at("gather length=4096 rows=20000", *settings)
    )


def cached_write(bench: Bench) -> Results:
    settings = (f"threads={threads} task={4 * MIB}" for threads in (2, 8, 16))
    return in_rounds(
        2, {"Headrace": bench.ours.asking("write"), **bench.kvikio_at("write", *settings)}
    )


def durable_write(bench: Bench) -> Results:
    ours = bench.ours
    return in_rounds(
        3, {"disk": ours.asking("disk-write"), "Headrace": ours.asking("write durable=1")}
    )


def planning(bench: Bench) -> Results:
    counts = (n for n in (1_000_000, 10_000_000) if 16 * n <= bench.size)
    return {f"{n} extents": ask_fresh(bench.command(), f"plan extents={n}") for n in counts}


def memory(bench: Bench) -> Results:
    """Sparse files, since the bytes do not matter here. Each is read cold, and then warm."""
    results = {}
    sparse = bench.path.with_suffix(".sparse")
    for size in (bench.size // 2, bench.size * 5):
        with sparse.open("wb") as file:
            file.truncate(size)
        for state in ("cold", "warm"):
            results[f"{size // MIB} MiB, {state}"] = ask_fresh(bench.command(sparse), "memory")
    sparse.unlink()
    return results


def cold_read(bench: Bench) -> Results:
    contenders = {
        "disk": bench.ours.asking("disk-read cold=1"),
        "Headrace": bench.ours.asking("read cold=1"),
        "Headrace, next load": bench.ours.asking("read"),
    }
    direct = f"threads=16 task={4 * MIB} direct=1"
    return in_rounds(3, contenders) | in_rounds(1, bench.kvikio_at("read cold=1", direct))


def cold_rows(bench: Bench) -> Results:
    request = f"gather length=4096 rows={bench.size // 40960} cold=1"
    contenders = {"Headrace": bench.ours.asking(request)}
    if shutil.which("fio"):
        for jobs, depth in ((1, 64), (1, 256), (4, 128)):
            measure = partial(fio_random_reads, bench.path, jobs, depth)
            contenders[f"fio jobs={jobs} depth={depth}"] = measure
    return in_rounds(3, contenders)


# Those that leave the file cold come last.
WORKLOADS: dict[str, Callable[[Bench], Results]] = {
    work.__name__.replace("_", "-"): work
    for work in (
        *(warm_read, first_read, few_cpus, warm_rows, small_reads, cached_write),
        *(durable_write, planning, memory, cold_read, cold_rows),
    )
}

FORMATS: dict[str, Callable[[float], str]] = {
    "speed": lambda value: f"{value / 1e9:8.3f} GB/s",
    "spread": lambda value: f"spread {value:4.0%}",
    "cpu_per_byte": lambda value: f"{value * 1e12:5.0f} CPU-ms/GB",
    "seconds": lambda value: f"{value:.3f} s",
    "call_seconds": lambda value: f"{value * 1e6:.2f} us a call",
    "host_bytes": lambda value: f"host {value / MIB:.0f} MiB",
    "device_bytes": lambda value: f"GPU {value / MIB:.0f} MiB",
    "cached_share": lambda value: f"cached {value:.0%}",
    "pinned_share": lambda value: f"pinned {value:.0%}" if value else "",
    "held_share": lambda value: f"host held for {value:.0%}",
}


def describe(results: Results) -> Iterator[str]:
    for name, values in results.items():
        cells = (show(values[key]) for key, show in FORMATS.items() if key in values)
        yield f"  {name:<42}{'  '.join(cells)}".rstrip()


def judged(workload: str, rows: Results) -> dict[str, object]:
    """Prints the rows, and adds one for each target."""
    print(workload, *describe(rows), sep="\n", flush=True)
    targets = verdicts(workload, rows)
    for name, (ratio, target, met) in targets.items():
        print(f"  {name:<42}{ratio:8.3f}  {target}: {'met' if met else 'MISSED'}", flush=True)
    return {**rows, **{name: verdict._asdict() for name, verdict in targets.items()}}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="where the test file goes")
    parser.add_argument("--mib", type=int, default=4096, help="the size of the test file")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or host")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    build = Path(os.environ.get("HEADRACE_BUILD", HERE.parent / "build"))
    parser.add_argument("--worker", type=Path, default=build / "bin/headrace_benchmark_worker")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    results = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.folder)))
        bench = Bench(
            folder / "random.bin", arguments.mib * MIB, arguments.device, arguments.worker, stack
        )
        distributions = importlib.metadata.packages_distributions().get("kvikio", [])
        versions = ", ".join(map(importlib.metadata.version, distributions))
        print(f"kvikIO: {versions if bench.has_kvikio else 'left out'}")
        print(f"fio: {shutil.which('fio') or 'left out'}")
        bench.ours.ask(f"create size={bench.size}")
        bench.ours.ask("read")
        for name, work in WORKLOADS.items():
            if name in arguments.only:
                results[name] = judged(name, work(bench))
                if arguments.json:
                    arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
