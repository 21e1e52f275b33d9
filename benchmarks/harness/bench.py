"""Runs a suite's jobs in turns, and prints and keeps their figures as they become known."""

import operator
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from harness.worker import STALL_SECONDS, Trial, TrialError, Values, Worker

Table = dict[str, dict[str, Any]]

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
COMPARISONS = {">=": operator.ge, "<=": operator.le}
FORMATS = {
    "speed": ("{:7.3f} GB/s", 1e-9),
    "limit_speed": ("limit {:.3f} GB/s", 1e-9),
    "seconds": ("{:.4f} s", 1),
    "freed_seconds": ("freed after {:.4f} s", 1),
    "call_seconds": ("{:.2f} us a call", 1e6),
    "cpu_seconds": ("CPU {:.2f} s", 1),
    "cpu_per_byte": ("{:.0f} CPU-ms/GB", 1e12),
    "operations_per_second": ("{:.1f} TFLOP/s", 1e-12),
    "read_seconds": ("reading {:.3f} s", 1),
    "arithmetic_seconds": ("arithmetic {:.3f} s", 1),
    "write_seconds": ("writing {:.3f} s", 1),
    "compression_ratio": ("ratio {:.4f}", 1),
    "requests": ("{:.0f} requests", 1),
    "spread": ("spread {:.0%}", 1),
    "rounds": ("rounds {:.0f}", 1),
    "cached_share": ("cached {:.0%}", 1),
    "pinned_share": ("pinned {:.0%}", 1),
    "held_share": ("host blocked for {:.0%}", 1),
    "host_bytes": ("host {:.0f} MiB", 1 / MIB),
    "device_bytes": ("GPU {:.0f} MiB", 1 / MIB),
}


@dataclass(frozen=True)
class Options:
    build: Path
    folder: Path
    tmpfs: Path
    device: str = "cuda:0"
    scale: float = 1
    quick: bool = False
    against: Path | None = None


@dataclass(frozen=True)
class Job:
    """A row of a table, and the trial that measures it once. A suite is incomplete without it."""

    name: str
    trial: Trial = field(compare=False)
    worker: str = "headrace"
    timeout: float = 30
    required: ClassVar[bool] = True


class Peer(Job):
    """A job that needs another project's software. If it fails, its row gives the reason."""

    required = False


def summarise(runs: list[Values]) -> Values:
    """Medians, but the largest of the sizes, since later rounds reuse the memory of the first."""
    row = {
        key: (max if key.endswith("bytes") else statistics.median)([run[key] for run in runs])
        for key in runs[0]
    }
    if "bytes" in row and "seconds" in row:
        row["speed"] = row["bytes"] / row["seconds"]
    if key := next((key for key in ("seconds", "speed") if row.get(key)), None):
        values = [run[key] for run in runs]
        row |= {"spread": (max(values) - min(values)) / row[key], "rounds": len(runs)}
    return row


class Bench(ExitStack):
    """One run of one suite. Leaving it ends the workers, and removes the files."""

    def __init__(self, options: Options, seconds: float, uses_torch: bool = False) -> None:
        super().__init__()
        self.options, self.device, self.scale = options, options.device, options.scale
        self.has_gpu = options.device != "cpu"
        self.disk, self.tmpfs = (
            Path(self.enter_context(TemporaryDirectory(dir=folder.absolute())))
            for folder in (options.folder, options.tmpfs)
        )
        self.tables: dict[str, Table] = {}
        self.is_complete = True
        self._torch_gpu = self.device if uses_torch and self.has_gpu else None
        self._deadline = time.monotonic() + seconds
        self._workers: dict[str, Worker] = {}
        self._crashes: dict[str, str] = {}
        self.callback(lambda: self.stop(*self._workers))

    def fill_table(self, name: str, measure: Callable[["Bench"], None]) -> None:
        self._table = self.tables[name] = {}
        self._runs: dict[str, list[Values]] = defaultdict(list)
        try:
            measure(self)
        except Exception as error:  # The other tables and suites are still worth their time.
            self._fail("the whole table", f"{type(error).__name__}: {error}", required=True)

    def start(self, *workers: str) -> None:
        """Workers also start when a job needs them, but then one after another."""
        for name in workers:
            if name not in self._workers or not self._workers[name].alive:
                self._workers[name] = Worker(self._torch_gpu)

    def run_and_stop(self, job: Job) -> Values:
        """The worker ends with the job, so its next job is the first of a new process."""
        values = self.run(job)
        self.stop(job.worker)
        return values

    def stop(self, *workers: str) -> None:
        for name in self._workers.keys() & workers:
            self._workers.pop(name).stop()
        if self.has_gpu:  # A program that a worker started frees its GPU memory a little later.
            time.sleep(5 * STALL_SECONDS)

    def run(self, job: Job) -> Values:
        """Runs a trial that no row counts. A peer that crashed or hung is not tried again."""
        if job.name in self._crashes:
            raise TrialError(self._crashes[job.name])
        if (seconds_left := self._deadline - time.monotonic()) > 0:
            self.start(job.worker)
            try:
                return self._workers[job.worker].run(job.trial, min(job.timeout, seconds_left))
            except TrialError as error:
                if time.monotonic() < self._deadline:
                    if not job.required and not self._workers[job.worker].alive:
                        self._crashes[job.name] = str(error)
                    raise
        self.is_complete = False
        raise TrialError("the suite ran out of time")

    def try_run(self, job: Job) -> Values:
        """Like `run`, but a failure gives no values. The timed rounds meet and report it."""
        try:
            return self.run(job)
        except TrialError:
            return {}

    def warm_up(self, *jobs: Job) -> None:
        self.start(*(job.worker for job in jobs))
        for job in jobs:
            self.try_run(job)

    def rounds(self, count: int) -> int:
        return 1 if self.options.quick else count

    def in_turns(self, rounds: Mapping[Job, int], alternate: bool = False) -> None:
        """Jobs take turns, so that a busy spell hits all alike.

        With `alternate`, every other round goes backwards, so that no job always follows another.
        """
        turns = [(job, self.rounds(count)) for job, count in rounds.items()]
        for turn in range(max((count for _, count in turns), default=0)):
            for job, count in reversed(turns) if alternate and turn % 2 else turns:
                if turn >= count or "failed" in self._table.get(job.name, {}):
                    continue
                try:
                    self._runs[job.name].append(self.run(job))
                except TrialError as error:
                    self._fail(job.name, str(error), job.required)
                else:
                    if turn == count - 1:
                        self.add_row(job.name, summarise(self._runs[job.name]))

    def value(self, *jobs: Job, key: str = "speed") -> float:
        """The figure of the fastest of these jobs, or zero if all failed."""
        rows = [self._table.get(job.name, {}) for job in jobs]
        return float(max(rows, key=lambda row: row.get("speed", 0), default={}).get(key, 0))

    def add_row(self, name: str, row: Values) -> None:
        cells = (
            form.format(row[key] * unit) for key, (form, unit) in FORMATS.items() if key in row
        )
        self._add(name, row, "  ".join(cells))

    def ratio(self, name: str, above: float, below: float, target: str = "") -> None:
        """`target` is such as '>= 0.9' or '>= 0.9, <= 1.1'. A side of zero was not measured."""
        if not (above and below):
            self._add(name, {"ratio": None}, "unknown")
            return
        ratio = above / below
        row: dict[str, Any] = {"ratio": ratio}
        text = f"{ratio:7.3f}"
        if target:
            bounds = map(str.split, target.split(","))
            met = all(COMPARISONS[sign](ratio, float(bound)) for sign, bound in bounds)
            row |= {"target": target, "met": met}
            text += f"  {target}: {'met' if met else 'MISSED'}"
        self._add(name, row, text)

    def speedup(self, name: str, ours: Job, *others: Job, target: str = "") -> None:
        """The ratio of our throughput to that of the fastest of the others."""
        self.ratio(name, self.value(ours), self.value(*others), target)

    def _fail(self, name: str, reason: str, required: bool) -> None:
        self.is_complete &= not required
        self._add(name, {"failed": reason}, f"FAILED: {reason[:300]}")

    def _add(self, name: str, row: dict[str, Any], text: str) -> None:
        self._table[name] = row
        print(f"  {name:<52} {text}", flush=True)
