"""Fixed costs: a kernel launch, the counters, the bindings for C and Rust, and the import."""

import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness.bench import Bench, Job, Peer
from harness.worker import Values

SOURCE = """
template <typename Number>
__global__ void scale(const Number* x, Number* y, Number factor, size_t count) {
  const size_t i = static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] * factor;
}"""
KERNEL, COUNT = "scale<float>", 256
IMPORT = """
from time import perf_counter
start = perf_counter()
import headrace
print(perf_counter() - start)
"""


def time_launches(
    launch: Callable[[], object], result: Callable[[], Any], expected: Any, count: int
) -> Values:
    """`result` waits for the GPU."""
    start = time.perf_counter()
    for _ in range(count):
        launch()
    found = result()
    seconds = time.perf_counter() - start
    if list(found) != list(expected):
        raise ValueError("a kernel gave wrong values")
    return {"seconds": seconds, "call_seconds": seconds / count}


@cache
def _launcher(library: str, raw: bool) -> Callable[[int], Values]:
    import numpy

    import headrace as hr

    module = importlib.import_module(library)
    copies: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
        "headrace": (hr.to_device, hr.Array.numpy),
        "torch": (lambda it: module.from_numpy(it).cuda(), lambda it: it.cpu().numpy()),
        "cupy": (lambda it: module.asarray(it), lambda it: it.get()),
    }
    upload, download = copies[library]
    values = numpy.random.default_rng(0).random(COUNT, numpy.float32)
    x, y = upload(values), upload(numpy.zeros_like(values))
    check = (partial(download, y), 2 * values)
    if raw:  # CuPy is at its best when the typed scalars and the tuple are made once.
        function = module.RawModule(code=SOURCE, name_expressions=[KERNEL]).get_function(KERNEL)
        arguments = (x, y, numpy.float32(2), numpy.uint64(COUNT))
        return partial(time_launches, lambda: function((1,), (COUNT,), arguments), *check)
    kernel = hr.Module(SOURCE).kernel(KERNEL)
    return partial(time_launches, lambda: kernel(x, y, 2.0, COUNT, threads=COUNT), *check)


def _launch(count: int, library: str, raw: bool = False) -> Values:
    return _launcher(library, raw)(count)


def launch(bench: Bench) -> None:
    """Headrace checks a launch's arguments, and CuPy's `RawKernel` does not."""
    if not bench.has_gpu:
        return
    trial = partial(_launch, max(9, round(5000 * bench.scale)))
    *ours, raw = jobs = [
        Job("headrace, hr.Array", partial(trial, "headrace")),
        Peer("headrace, PyTorch tensors", partial(trial, "torch")),
        Peer("headrace, CuPy arrays", partial(trial, "cupy")),
        Peer("cupy RawKernel", partial(trial, "cupy", True)),
    ]
    bench.warm_up(*jobs)
    bench.in_turns(dict.fromkeys(jobs, 15))
    seconds = partial(bench.value, key="seconds")
    for job in ours:
        bench.ratio(f"time, {job.name} / CuPy", seconds(job), seconds(raw), "<= 1")


def _printed_table(command: list[str | Path], columns: int, statuses: tuple[int, ...]) -> Values:
    """Runs a program, and gives the numbers that it prints by their row and column, as '0 1'."""
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in statuses:
        raise RuntimeError(result.stderr.strip() or f"exit status {result.returncode}")
    lines = (line.replace("%", "").split() for line in result.stdout.splitlines())
    rows = [cells[:columns] for cells in lines if cells and cells[0].isdigit()]
    return {f"{i} {j}": float(cell) for i, row in enumerate(rows) for j, cell in enumerate(row)}


def _rows_of(bench: Bench, command: list[str | Path], *statuses: int) -> list[list[float]]:
    cells = bench.run(Job("native", partial(_printed_table, command, 5, statuses), timeout=120))
    return [[cells[f"{i} {j}"] for j in range(5)] for i in range(len(cells) // 5)]


def _device(bench: Bench) -> str:
    return bench.device if bench.has_gpu else "host"


def counters(bench: Bench) -> None:
    program = bench.options.build / "bin/headrace_benchmark_counters"
    sizes = ["1MiB"] if bench.options.quick else []
    # The program exits with 1 if it misses its target, which the ratios show too.
    for size, _, read, counting, _ in _rows_of(
        bench, [program, bench.disk, _device(bench), *sizes], 0, 1
    ):
        bench.ratio(f"counting / a read of {size:.0f} bytes", counting, read, "<= 0.01")


def _build_rust(build: Path) -> Values:
    manifest = Path(__file__).parents[1] / "native/languages/Cargo.toml"
    flags = [
        "--quiet",
        "--release",
        f"--target-dir={build / 'rust'}",
        f"--manifest-path={manifest}",
    ]
    environment = os.environ | {"HEADRACE_LIB_DIR": str(build / "lib")}
    subprocess.run(["cargo", "build", *flags], env=environment, check=True)
    return {}


def languages(bench: Bench) -> None:
    build = bench.options.build
    bench.run(Job("cargo", partial(_build_rust, build), timeout=180))
    mib, seconds_per_row = max(2, round(1024 * bench.scale)), 0 if bench.options.quick else 10
    command: list[str | Path] = [build / "bin/headrace_benchmark_languages"]
    command += [build / "rust/release/libheadrace_benchmark.so", bench.tmpfs / "random.bin"]
    command += [_device(bench), str(mib), str(seconds_per_row)]
    for kib, rounds, speed, *percents in _rows_of(bench, command, 0):
        bench.add_row(f"C++, {kib:.0f} KiB", {"speed": speed * 1e9, "rounds": rounds})
        for language, percent in zip(("C", "Rust"), percents, strict=True):
            bench.ratio(f"{language} / C++, {kib:.0f} KiB", percent, 100)


def _import(build: Path) -> Values:
    script = f"import sys; sys.path.insert(0, {str(build / 'python')!r}){IMPORT}"
    return {"seconds": float(subprocess.check_output([sys.executable, "-I", "-c", script]))}


def import_time(bench: Bench) -> None:
    job = Job("headrace", partial(_import, bench.options.build))
    bench.in_turns({job: 31})
    bench.ratio("import / 50 ms", bench.value(job, key="seconds"), 0.05, "<= 1")
