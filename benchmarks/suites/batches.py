"""Compares `hr.batches` with PCIe, a DataLoader over `np.memmap`, fio, and a tenth of its input."""

import json
import math
import os
import resource
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy
import torch

from harness.bench import KIB, Bench, Job, Peer
from harness.timing import gpu_memory_peak, own_host_memory, pcie, timed
from harness.worker import Values

ROUNDS = 3
CHECKED_BATCHES = 8

Epoch = Callable[[int], Iterable[torch.Tensor]]


@dataclass(frozen=True)
class Rows:
    """Raw files of random int16, cut into windows. Each window starts with its own number."""

    folder: Path
    files: int
    rows_per_file: int
    window: int
    step: int
    batch_size: int
    device: str

    def __len__(self) -> int:
        return self.files * self.rows_per_file

    @property
    def paths(self) -> list[Path]:
        return [self.folder / f"{number}.bin" for number in range(self.files)]

    def loader(self, ranks: int = 1) -> Any:
        import headrace as hr

        array = hr.open_array(self.paths, dtype="int16", window=self.window, step=self.step)
        return hr.batches(
            array, self.batch_size, shuffle=True, ranks=ranks, device=self.device, framework="torch"
        )


class Mapped:
    """A dataset at its best: it takes a whole batch in one call, from plain views of mappings."""

    def __init__(self, data: Rows) -> None:
        self._data = data

    @cached_property
    def _files(self) -> list[Any]:
        return [numpy.asarray(numpy.memmap(path, "int16", "r")) for path in self._data.paths]

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, rows: Sequence[int]) -> torch.Tensor:
        data, files = self._data, self._files
        batch = numpy.empty((len(rows), data.window), "int16")
        for place, row in enumerate(rows):
            file, start = divmod(row, data.rows_per_file)
            batch[place] = files[file][start * data.step : start * data.step + data.window]
        return torch.from_numpy(batch)


def create(data: Rows, is_durable: bool) -> Values:
    data.folder.mkdir()
    random = numpy.random.default_rng(0)
    length = (data.rows_per_file - 1) * data.step + data.window
    numbers = random.integers(-(2**15), 2**15, length, "int16")
    for file, path in enumerate(data.paths):
        rows = numpy.arange(data.rows_per_file, dtype="int32") + file * data.rows_per_file
        for half in range(2):
            numbers[half :: data.step][: data.rows_per_file] = rows.view("int16")[half::2]
        with path.open("wb") as output:
            output.write(numbers)
            if is_durable:
                output.flush()
                os.fsync(output.fileno())
    return {}


def _time_epochs(data: Rows, epoch: Epoch, numbers: range, batches: int) -> Values:
    """Some batches are kept, and compared with the files once the clock has stopped."""
    kept: list[torch.Tensor] = []
    rows, every = 0, math.ceil(batches / CHECKED_BATCHES)
    with timed(0, data.device) as values:
        for number in numbers:
            kept.clear()
            for place, batch in enumerate(epoch(number)):
                rows += batch.shape[0]
                if place % every == 0:
                    kept.append(batch)
    found = torch.cat(kept).cpu()
    names = found[:, :2].contiguous().view(torch.int32).flatten().tolist()
    if len(set(names)) < len(names) or not torch.equal(found, Mapped(data)[names]):
        raise ValueError("wrong rows in a batch")
    each = values["seconds"] / (batches * len(numbers))
    return values | {"bytes": rows * data.window * 2, "call_seconds": each}


def _time_after_one_epoch(data: Rows, epoch: Epoch, epochs: int, batches: int) -> Values:
    """The first epoch starts the workers, and fills the allocator's cache."""
    _time_epochs(data, epoch, range(1), batches)
    return _time_epochs(data, epoch, range(1, 1 + epochs), batches)


def _epochs_of(loader: Any) -> Epoch:
    def epoch(number: int) -> Any:
        loader.set_epoch(number)
        return loader

    return epoch


def shuffled(data: Rows, epochs: int = 3, ranks: int = 1) -> Values:
    loader = data.loader(ranks)
    return _time_after_one_epoch(data, _epochs_of(loader), epochs, len(loader))


def data_loader(data: Rows, workers: int) -> Values:
    class Sampler:
        def __iter__(self) -> Iterator[list[int]]:
            return (rows.tolist() for rows in torch.randperm(len(data)).split(data.batch_size))

    loader = torch.utils.data.DataLoader(
        Mapped(data),
        batch_size=None,
        sampler=Sampler(),
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=data.device != "cpu",
    )

    def epoch(_: int) -> Iterator[torch.Tensor]:
        return (batch.to(data.device, non_blocking=True) for batch in loader)

    return _time_after_one_epoch(data, epoch, 1, math.ceil(len(data) / data.batch_size))


def _evict(data: Rows) -> None:
    for path in data.paths:
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def shuffled_cold(data: Rows, ranks: int) -> Values:
    """One rank's part of an epoch, so that few rows find the pages of their neighbours cached."""
    loader = data.loader(ranks)
    _evict(data)
    return _time_epochs(data, _epochs_of(loader), range(1), len(loader))


def fio(data: Rows, request: int, jobs: int, depth: int) -> Values:
    """Each request counts as one row."""
    files = ":".join(path.name for path in data.paths)
    options = f"""name=rows filename={files} rw=randread bs={request} direct=1 ioengine=io_uring
        file_service_type=random numjobs={jobs} iodepth={depth} time_based runtime=1 randrepeat=0
        norandommap invalidate=0 readonly group_reporting output-format=json""".split()
    output = subprocess.check_output(["fio", *(f"--{it}" for it in options)], cwd=data.folder)
    return {"speed": json.loads(output)["jobs"][0]["read"]["iops"] * data.window * 2}


def shuffled_in_new_process(data: Rows, ranks: int) -> Values:
    """Its memory is all that the loader and the engine take."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gauge: Any = nullcontext({}) if data.device == "cpu" else gpu_memory_peak(data.device)
    with gauge as on_device:
        before = own_host_memory()
        peak = max(own_host_memory() for _ in data.loader(ranks))
    memory = {"host_bytes": peak - before, "device_bytes": on_device.get("device_bytes", 0)}
    return shuffled(data, 10, ranks) | memory


@cache
def _created(bench: Bench, data: Rows) -> Rows:
    bench.run(Job("create", partial(create, data, data.folder.parent == bench.disk), timeout=60))
    return data


def _images(bench: Bench, place: Path, rows: int) -> Rows:
    """Of 224 by 224 by 3 bytes, in one file."""
    numbers = 147 * KIB // 2
    count, batch_size = (max(math.ceil(each * bench.scale), 4) for each in (rows, 256))
    return Rows(place / "images", 1, count, numbers, numbers, batch_size, bench.device)


def _tokens(bench: Bench, place: Path, files: int, rows_per_file: int) -> Rows:
    folder, count = (
        place / f"tokens-{files}-{rows_per_file}",
        math.ceil(rows_per_file * bench.scale),
    )
    return Rows(folder, files, count, 1025, 1024, 512, bench.device)


def _data_loaders(bench: Bench, data: Rows, counts: Sequence[int]) -> list[Job]:
    return [
        Peer(f"DataLoader, workers={count}", partial(data_loader, data, count), "DataLoader")
        for count in ([1] if bench.options.quick else counts)
    ]


def images(bench: Bench) -> None:
    data = _created(bench, _images(bench, bench.tmpfs, 100 * 256))
    ours = Job("headrace", partial(shuffled, data))
    bus = Job("PCIe", partial(pcie, len(data) * data.window * 2, data.device))
    peers = _data_loaders(bench, data, (6, 12))
    bench.in_turns(
        dict.fromkeys([ours, bus] if bench.has_gpu else [ours], ROUNDS) | dict.fromkeys(peers, 1)
    )
    bench.speedup("batches / PCIe", ours, bus, target=">= 0.8")
    bench.speedup("batches / DataLoader", ours, *peers)


def tokens(bench: Bench) -> None:
    data = _created(bench, _tokens(bench, bench.tmpfs, 64, 10_000))
    ours = Job("headrace", partial(shuffled, data))
    peers = _data_loaders(bench, data, (0, 4, 8, 12))
    bench.in_turns({ours: ROUNDS} | dict.fromkeys(peers, 2))
    bench.speedup("batches / DataLoader", ours, *peers, target=">= 5")


def growth(bench: Bench) -> None:
    """The larger inputs are divided among ten ranks, so that all have equally many batches."""
    small = _tokens(bench, bench.tmpfs, 64, 1000)
    cases = {
        "1x": (small, 1),
        "10x the rows": (_tokens(bench, bench.tmpfs, 64, 10_000), 10),
        "10x the files": (replace(small, folder=bench.tmpfs / "many-files", files=640), 10),
    }
    jobs = [
        Job(name, partial(shuffled_in_new_process, _created(bench, data), ranks), name)
        for name, (data, ranks) in cases.items()
    ]
    bench.in_turns(dict.fromkeys(jobs, ROUNDS))
    for job in jobs[1:]:
        for title, key in (
            ("time", "call_seconds"),
            ("host memory", "host_bytes"),
            ("GPU memory", "device_bytes"),
        ):
            large, base = (bench.value(each, key=key) for each in (job, jobs[0]))
            bench.ratio(f"{title}, {job.name} / 1x", large, base, "<= 1.1")


def _cold(bench: Bench, data: Rows, ranks: int, request: int) -> None:
    ours = Job("headrace", partial(shuffled_cold, _created(bench, data), ranks))
    peers = [
        Peer(f"fio jobs={jobs} depth={depth}", partial(fio, data, request, jobs, depth), "fio")
        for jobs, depth in (
            [(1, 4)] if bench.options.quick else [(1, 64), (4, 64), (16, 16), (16, 64)]
        )
    ]
    bench.in_turns({ours: ROUNDS} | dict.fromkeys(peers, 1))
    bench.speedup("batches / fio", ours, *peers, target=">= 0.85")


def cold_images(bench: Bench) -> None:
    _cold(bench, _images(bench, bench.disk, 32 * 256), 2, 148 * KIB)


def cold_tokens(bench: Bench) -> None:
    """fio's requests are of a whole page, since not every disk takes smaller ones."""
    _cold(bench, _tokens(bench, bench.disk, 64, 10_000), 10, 4 * KIB)
