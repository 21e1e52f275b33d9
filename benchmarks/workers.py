"""The contenders of compare.py, each in a process of its own."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType

Values = dict[str, float]
Measure = Callable[[], Values]


class Worker:
    """A process that answers each line with one line of JSON."""

    def __init__(self, command: Sequence[str | Path], cpus: int | None = None) -> None:
        allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cpus]))
        self._process = subprocess.Popen(
            ["taskset", "--cpu-list", allowed, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, request: str) -> Values:
        assert self._process.stdin
        assert self._process.stdout
        print(request, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError(f"a worker failed at '{request}'")
        values: Values = json.loads(answer)
        return values

    def asking(self, request: str) -> Measure:
        return lambda: self.ask(request)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._process.__exit__(kind, error, traceback)
        time.sleep(0.1)  # Freed GPU memory stalls all DMA for a while, which the next must not pay.


def ask_fresh(command: Sequence[str | Path], request: str) -> Values:
    with Worker(command) as worker:
        return worker.ask(request)


def in_rounds(rounds: int, contenders: Mapping[str, Measure]) -> dict[str, Values]:
    """Give each contender's medians. They take turns, so that a busy spell hits all alike."""
    samples: dict[str, list[Values]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    medians = {}
    for name, runs in samples.items():
        medians[name] = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        if "speed" in runs[0]:
            speeds = [run["speed"] for run in runs]
            medians[name]["spread"] = (max(speeds) - min(speeds)) / medians[name]["speed"]
    return medians


def fio_random_reads(path: Path, jobs: int, depth: int) -> Values:
    options = {"name": "rows", "filename": str(path).replace(":", r"\:"), "rw": "randread"}
    options |= {"bs": "4k", "direct": "1", "ioengine": "io_uring", "invalidate": "0"}
    options |= {"numjobs": str(jobs), "iodepth": str(depth), "runtime": "1", "randrepeat": "0"}
    command = ["fio", "--readonly", "--output-format=json"]
    command += [f"--{key}={value}" for key, value in options.items()] + ["--group_reporting"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {"speed": float(json.loads(output)["jobs"][0]["read"]["bw_bytes"])}
