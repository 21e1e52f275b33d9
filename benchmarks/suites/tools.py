"""`headrace bench` beside fio, and `headrace gdsio` beside NVIDIA's gdsio, on a cold file.

The peers are taken from the PATH. conda-forge has them, as fio and gds-tools.
"""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from harness.bench import GIB, KIB, MIB, Bench, Job, Peer
from harness.worker import Values

THREADS = 16  # `headrace bench` measures the disk with as many.

# This puts malloc's memory on huge pages, as Headrace's is. Some disks fill those far faster.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def _output_of(command: Sequence[str], folder: Path, **variables: str) -> str:
    environment = os.environ | variables
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"exit status {result.returncode}: {result.stderr or result.stdout}")
    return result.stdout


def _bench(headrace: str, folder: Path, size: int, flags: str) -> Values:
    flags += f" --size {size} --device host --state cold --json"
    survey = json.loads(_output_of([headrace, "bench", *flags.split()], folder))
    (workload,), (limit,) = survey["workloads"], survey["ceilings"].values()
    return {"speed": workload["bytes_per_second"], "limit_speed": limit["bytes_per_second"]}


def _fio(folder: Path, size: int, operation: str, request: int) -> Values:
    """Makes the same requests as `bench`, with each thread in its own part of the file.

    Like `bench`, it warms up, which keeps starting threads and touching buffers off the clock.
    """
    options = f"""name=peer filename=data rw={operation} bs={request} direct=1 ioengine=psync thread
        numjobs={THREADS} size={size // THREADS} offset_increment={size // THREADS} invalidate=0
        randrepeat=0 time_based ramp_time=250ms runtime=1 iomem_align=2m
        end_fsync={operation == "write":d} group_reporting output-format=json""".split()
    output = _output_of(["fio", *(f"--{option}" for option in options)], folder, **HUGE_PAGES)
    return {"speed": json.loads(output)["jobs"][0][operation.removeprefix("rand")]["bw_bytes"]}


def _gdsio(program: Sequence[str], folder: Path, flags: str, **variables: str) -> Values:
    """The program's own figure. Where GDS cannot be proved, both measure cuFile's fallback."""
    command = [*program, "-f", "data", *flags.split()]
    text = _output_of(command, folder, HEADRACE_ROUTE="cufile-compat", **variables)
    if not (found := re.search(r"Throughput: (\S+) GiB/sec", text)):
        raise RuntimeError(text.strip() or "it printed nothing")
    return {"speed": float(found[1]) * GIB}


@cache
def _prepare(bench: Bench) -> tuple[str, int]:
    """Writes the file, and gives the command's path and the file's size in MiB."""
    headrace, mib = str(bench.options.build / "bin/headrace"), 64 * max(1, round(8 * bench.scale))
    flags = f"-s {mib}M -x 1 -I 1 -w 8 -F"
    bench.run(Job("create", partial(_gdsio, [headrace, "gdsio"], bench.disk, flags)))
    return headrace, mib


def fio(bench: Bench) -> None:
    headrace, mib = _prepare(bench)
    for operation, request, flags in (
        ("read", 4 * MIB, f"data --io read --request {4 * MIB}"),
        ("write", 4 * MIB, f". --io write --request {4 * MIB}"),
        ("randread", 4 * KIB, "data --io randread"),
    ):
        place = (bench.disk, mib * MIB)
        ours = Job(f"headrace, {operation}", partial(_bench, headrace, *place, flags))
        peer = Peer(f"fio, {operation}", partial(_fio, *place, operation, request), "fio")
        bench.in_turns({ours: 3, peer: 3}, alternate=True)
        for part, key in (("engine", "speed"), ("limit", "limit_speed")):
            speeds = bench.value(ours, key=key), bench.value(peer)
            bench.ratio(f"{operation}, {part} / fio", *speeds, ">= 0.9, <= 1.1")


def gdsio(bench: Bench) -> None:
    headrace, mib = _prepare(bench)
    ours, theirs = (partial(_gdsio, it, bench.disk) for it in ([headrace, "gdsio"], ["gdsio"]))
    cases = {
        "-x 1 read, 1 thread": "-x 1 -I 0 -w 1",
        "-x 1 write": "-x 1 -I 1 -w 8 -R",
        "-x 1 random 4K": f"-x 1 -I 2 -w 8 -i 4K -s {mib // 16}M",
        "-x 1 read": "-x 1 -I 0 -w 8",
        "-x 1 read, huge pages": "-x 1 -I 0 -w 8 -i 4M",
    }
    if bench.has_gpu:
        gpu = bench.device.removeprefix("cuda:")
        cases |= {f"-x {mode} read": f"-x {mode} -I 0 -w 8 -d {gpu}" for mode in (2, 3, 4)}
    for title, case in cases.items():
        flags, variables = f"-s {mib}M {case}", HUGE_PAGES if "huge" in title else {}
        own = Job(f"headrace, {title}", partial(ours, flags))
        peer = Peer(f"gdsio, {title}", partial(theirs, flags, **variables), "gdsio")
        if case.startswith("-x 4"):  # It reads through the page cache, which the first would fill.
            bench.warm_up(own)
        is_host_only = case.startswith("-x 1")
        bench.in_turns(dict.fromkeys((own, peer), 3 if is_host_only else 2), alternate=True)
        bench.speedup(f"{title} / gdsio", own, peer, target=">= 1" if is_host_only else "")
    if shutil.which("gdsio"):  # Each verifies a file that the other wrote.
        for writer, reader in ((ours, theirs), (theirs, ours)):
            (bench.disk / "data").unlink()
            bench.run(Job("write", partial(writer, "-x 1 -I 1 -V -s 16M")))
            bench.run(Job("verify", partial(reader, "-x 1 -I 0 -V -s 16M")))
