#!/usr/bin/env python3
"""Loads and saves models with Headrace and its peers, in one run, with the bytes checked.

Each setting of a peer runs once on the model itself, and the fastest gets further rounds. A peer
that is missing, fails, crashes or hangs is reported with the reason.
"""

import argparse
import importlib.metadata
import math
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import flags
import trials
from contenders import COLD_PEERS, HEADRACE, UNVERIFIED, WARM_PEERS, WIDENED, Contender
from forked import TrialError
from scoreboard import Job, Scoreboard
from synthetic import Model, transformer, uniform

LIBRARIES = ("headrace", *dict.fromkeys(peer.library for peer in WARM_PEERS))
GPU_STAGING_BUDGET = 64 << 20
SLOW_SECONDS = 1.5


class Bench:
    def __init__(self, board: Scoreboard, disk: Path, tmpfs: Path, device: str, scale: float):
        self.board, self.device = board, device
        self.candidates = list(WARM_PEERS)
        self.shard_size = f"{math.ceil(5000 * scale)}MB"
        self.tiny = transformer(disk / "tiny", 1, 0, min(scale, 0.01))
        self.large = transformer(disk / "large", 32, 2, scale)
        self.in_memory = transformer(tmpfs / "in-memory", 32, 2, scale)
        self.medium = transformer(disk / "medium", 7, 1, scale)
        self.small_tensors = uniform(disk / "small", 20_000, 16 << 10, scale)
        self.counted = {n: uniform(disk / str(n), n, 1 << 10, scale) for n in (22_000, 220_000)}

    def load(self, contender: Contender, model: Model, iterate: bool = False) -> Job:
        trial = partial(trials.load, contender, model, self.device, iterate)
        return Job(contender.library, f"{contender}{', iterating' * iterate}", trial)

    def cold(self, contender: Contender) -> Job:
        trial = partial(trials.load_cold, contender, self.medium, self.device)
        return Job(contender.library, str(contender), trial)

    def creation(self, model: Model, worker: str = "headrace") -> Job:
        trial = partial(trials.save_and_cache, model, self.device, self.shard_size)
        return Job(worker, f"create {model.folder.name}", trial, patience_seconds=60)

    def prepare(self, only: list[str]) -> None:
        """The large model keeps the disk busy for long, so all else gets ready meanwhile."""
        board = self.board
        board.attempt(self.creation(self.tiny, "writer"))
        writer, large = board.worker("writer"), self.creation(self.large)
        if needs_large := "warm" in only or "memory" in only:
            writer.begin(large.trial)
        for name in (*LIBRARIES, "memory", *map(str, self.counted)):
            board.worker(name)
        needs = {"tmpfs": [self.in_memory], "small": [self.small_tensors]}
        needs["counts"] = list(self.counted.values())
        for model in (model for name in only for model in needs.get(name, [])):
            if shutil.disk_usage(model.folder.parent).free < 1.05 * model.size:
                board.fail(self.creation(model).name, f"no room for {model.size / 1e9:.1f} GB")
            else:
                board.attempt(self.creation(model))
        for contender in (HEADRACE, WIDENED, *WARM_PEERS):
            board.attempt(self.load(contender, self.tiny))
        for count in self.counted:
            board.attempt(Job(str(count), "headrace", self.load(HEADRACE, self.tiny).trial))
        if needs_large:
            try:
                writer.finish(board.seconds_left)
            except TrialError as error:
                board.fail(large.name, str(error))
        writer.stop()

    def sweep(self, candidates: Sequence[Contender], model: Model) -> list[Contender]:
        """Gives each peer's fastest setting, the fastest peer last."""
        self.board.in_turns({self.load(peer, model): 1 for peer in candidates})
        speeds = {peer: self.board.value(self.load(peer, model)) for peer in candidates}
        ranked = sorted(filter(speeds.__getitem__, speeds), key=speeds.__getitem__)
        best = {peer.library: peer for peer in ranked}
        return sorted(best.values(), key=speeds.__getitem__)

    def quick(self, peers: Sequence[Contender], model: Model) -> list[Contender]:
        return [p for p in peers if self.board.value(self.load(p, model), "seconds") < SLOW_SECONDS]

    def whole_model(self, model: Model, rounds: int, *others: tuple[Contender, int]) -> None:
        board = self.board
        if not model.files:
            board.fail("all", "the model could not be created")
            return
        peers = self.sweep(self.candidates, model)
        # A setting that was slow and lost is not worth its time on the next file system.
        self.candidates = list(dict.fromkeys(self.quick(self.candidates, model) + peers))
        raw = Job("headrace", "headrace raw read", partial(trials.raw_read, model, self.device))
        link = Job("headrace", "link", partial(trials.link, model, self.device))
        ceilings = [raw] if self.device == "cpu" else [link, raw]
        ours = {
            "load": self.load(HEADRACE, model),
            "iter_tensors": self.load(HEADRACE, model, True),
        }
        # safetensors has no way to read ahead or to lend a tensor, so its load stands for both.
        loads = [self.load(peer, model) for peer in peers]
        reference = [job for job in loads if job.worker == "safetensors"]
        iterations = [self.load(p, model, True) for p in peers if p.library != "safetensors"]
        board.in_turns(
            dict.fromkeys([*ceilings, *ours.values()], rounds)
            | {self.load(contender, model): count for contender, count in others}
            | dict.fromkeys(loads, 2)  # With the sweep's, three.
            | dict.fromkeys(iterations, 3)
        )
        for (form, job), rivals in zip(ours.items(), (loads, iterations + reference), strict=True):
            speed = board.value(job)
            board.ratio(f"{form} / raw read", speed, board.value(raw), ">= 0.9")
            board.ratio(f"{form} / safetensors", speed, self.best(reference), ">= 10")
            board.ratio(f"{form} / best peer", speed, self.best(rivals), ">= 1")
        if link in ceilings:
            board.ratio("load / link", board.value(ours["load"]), board.value(link), ">= 0.9")

    def best(self, jobs: list[Job]) -> float:
        return max(map(self.board.value, jobs), default=0)

    def warm(self) -> None:
        self.whole_model(self.large, 5, (UNVERIFIED, 5), (WIDENED, 2))
        checked, unchecked, widened = (
            self.board.value(self.load(contender, self.large), "seconds")
            for contender in (HEADRACE, UNVERIFIED, WIDENED)
        )
        self.board.ratio("time with checksums / without", checked, unchecked, "<= 1.05")
        self.board.ratio("time as float32 / as stored", widened, checked)

    def tmpfs(self) -> None:
        self.whole_model(self.in_memory, 3)

    def small(self) -> None:
        model = self.small_tensors
        ours, peers = self.load(HEADRACE, model), self.sweep(WARM_PEERS, model)
        self.board.in_turns(
            {ours: 5} | {self.load(p, model): 2 for p in self.quick(peers[-2:], model)}
        )
        best = self.best([self.load(peer, model) for peer in peers])
        self.board.ratio("load / best peer", self.board.value(ours), best, ">= 3")

    def memory(self) -> None:
        """The first load of a process, so that all of the engine counts."""
        if self.device == "cpu":
            return
        job = Job("memory", "headrace", partial(trials.gpu_memory, self.large, self.device))
        self.board.in_turns({job: 1})
        beyond = self.board.value(job, "device_bytes")
        self.board.ratio("beyond the tensors / staging budget", beyond, GPU_STAGING_BUDGET, "<= 1")

    def counts(self) -> None:
        """Each count has a process of its own, with a heap that the other has not grown."""
        few, many = (
            Job(str(count), f"headrace, {model.count} tensors", self.load(HEADRACE, model).trial)
            for count, model in self.counted.items()
        )
        value = self.board.value
        self.board.in_turns({few: 3, many: 2})
        for name, key in (("time", "seconds"), ("host memory", "host_bytes")):
            self.board.ratio(
                f"{name} per tensor, many / few", value(many, key), 10 * value(few, key)
            )

    def disk(self) -> None:
        """The cold load also checks the bytes of the save."""
        write = Job("headrace", "disk, writing", partial(trials.disk_write, self.medium))
        save = Job("headrace", "headrace save", partial(trials.save, self.medium, self.device))
        read = Job("headrace", "disk, reading", partial(trials.disk_read, self.medium))
        value, cold = self.board.value, self.cold(HEADRACE)
        self.board.in_turns(dict.fromkeys((write, save, read, cold), 3))
        self.board.ratio("save / disk", value(save) if value(cold) else 0, value(write), ">= 0.9")
        self.board.ratio("cold load / disk", value(cold), value(read), ">= 0.95")

    def cold_peers(self) -> None:
        if not self.medium.files:
            self.board.attempt(self.creation(self.medium))
        self.board.in_turns({self.cold(each): 2 for each in (HEADRACE, *COLD_PEERS)})


# The most important come first, since those that the time limit cuts off are left out.
WORKLOADS: dict[str, Callable[[Bench], None]] = {
    work.__name__.replace("_", "-"): work
    for work in (
        *(Bench.warm, Bench.tmpfs, Bench.small, Bench.memory, Bench.counts),
        *(Bench.disk, Bench.cold_peers),
    )
}


def parse_arguments() -> argparse.Namespace:
    parser = flags.shared_flags(__doc__, "25 GB", seconds=150)
    parser.add_argument("--tmpfs", type=flags.folder, default="/dev/shm", help="needs 17 GB")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    return parser.parse_args()


def version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def main() -> None:
    arguments = parse_arguments()
    with ExitStack() as stack:
        disk, tmpfs = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
            for folder in (arguments.folder, arguments.tmpfs)
        )
        board = Scoreboard(arguments.device, arguments.seconds, arguments.json)
        stack.enter_context(closing(board))
        bench = Bench(board, disk, tmpfs, arguments.device, arguments.scale)
        board.open_table("setup")
        for library in ("torch", *LIBRARIES):
            board.publish(f"version of {library}", {"version": version(library)}, version(library))
        bench.prepare(arguments.only)
        for name, work in WORKLOADS.items():
            if name in arguments.only:
                board.open_table(name)
                work(bench)
    entries = (pair for table in board.results.values() for pair in table.items())
    if any("failed" in entry and not name.startswith(LIBRARIES[1:]) for name, entry in entries):
        sys.exit("some of Headrace's own figures are missing")


if __name__ == "__main__":
    main()
