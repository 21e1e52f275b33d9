"""Compares `hr.chunks` with its read and its kernel alone, and with a tenth of its input."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

from harness.bench import MIB, Bench, Job
from harness.timing import timed
from harness.worker import Values

ROUNDS = 5
ROW = 512
SMALL_CHUNKS, LARGE_CHUNKS = 6, 60
CALIBRATION_PASSES = 20


@dataclass(frozen=True)
class Input:
    """A cached `.npy` file of random int64, whose chunks any process can make again."""

    path: Path
    count: int
    chunk_rows: int
    device: str

    @property
    def size(self) -> int:
        return self.count * self.chunk_rows * ROW * 8

    def made(self) -> Iterator[torch.Tensor]:
        generator = torch.Generator(self.device).manual_seed(0)
        for _ in range(self.count):
            chunk = torch.empty(self.chunk_rows, ROW, dtype=torch.int64, device=self.device)
            yield chunk.random_(generator=generator)

    def streamed(self, path: Path | None = None, item_size: int = 8) -> Iterator[torch.Tensor]:
        import headrace as hr

        size = self.chunk_rows * ROW * item_size
        return hr.chunks(path or self.path, size=size, device=self.device, framework="torch")

    def check(self, sums: torch.Tensor, passes: int) -> None:
        if not torch.equal(sums, torch.stack([chunk.sum() for chunk in self.made()]) * passes):
            raise ValueError("wrong bytes in a chunk")


def create(data: Input) -> Values:
    """Does not wait for the disk, which would take longer than all the rest."""
    import numpy

    import headrace as hr

    header = {"descr": "<i8", "fortran_order": False, "shape": (data.count * data.chunk_rows, ROW)}
    with data.path.open("wb") as start:
        numpy.lib.format.write_array_header_1_0(start, header)
    with hr.File(data.path, "r+") as file:
        for chunk in data.made():
            file.write(chunk, file.size, cache="keep")
    return {}


def sum_each(data: Input, chunks: Iterable[torch.Tensor], passes: int) -> torch.Tensor:
    """The kernel. It reads the whole chunk in each pass, so a chunk reused too soon would show."""
    sums = torch.zeros(data.count, passes, dtype=torch.int64, device=data.device)
    for places, chunk in zip(sums, chunks, strict=True):
        for place in places:
            torch.sum(chunk, (0, 1), out=place)
    return sums.sum(1)


def stream(data: Input, passes: int) -> Values:
    with timed(data.size, data.device) as values:
        sums = sum_each(data, data.streamed(), passes)
    data.check(sums, passes)
    return values


def kernel_alone(data: Input, passes: int) -> Values:
    resident = next(data.made())
    with timed(data.size, data.device) as values:
        sum_each(data, [resident] * data.count, passes)
    return values


def whole_read(data: Input) -> Values:
    import headrace as hr

    whole = torch.zeros(data.count, data.chunk_rows, ROW, dtype=torch.int64, device=data.device)
    with timed(data.size, data.device) as values, hr.File(data.path) as file:
        file.read(whole, file.size - data.size)
    data.check(whole.sum((1, 2)), 1)
    return values


def gpu_bytes_in_use(device: str) -> int:
    free, total = (0, 0) if device == "cpu" else torch.cuda.mem_get_info(device)
    return int(total - free)


def stream_to_file(data: Input) -> Values:
    """The growth of a new process, once PyTorch has loaded its kernel."""
    import headrace as hr

    output = data.path.with_suffix(".out.npy")
    torch.zeros(2, ROW, dtype=torch.int64, device=data.device).to(torch.int8)
    before = most = gpu_bytes_in_use(data.device)
    with timed(data.size, data.device) as values, hr.Writer(output) as out:
        for chunk in data.streamed():
            out.append(chunk.to(torch.int8))
            most = max(most, gpu_bytes_in_use(data.device))
    for written, chunk in zip(data.streamed(output, 1), data.made(), strict=True):
        if not torch.equal(written, chunk.to(torch.int8)):
            raise ValueError("wrong bytes in the output")
    return values | {"device_bytes": most - before}


@cache
def _input(bench: Bench, count: int) -> Input:
    chunk_rows = math.ceil(bench.scale * 256 * MIB / (ROW * 8))  # The default size of a chunk.
    data = Input(bench.tmpfs / f"{count}.npy", count, chunk_rows, bench.device)
    bench.run(Job("create", partial(create, data), timeout=60))
    return data


def overlap(bench: Bench) -> None:
    data = _input(bench, LARGE_CHUNKS)
    # One pass, which takes a fiftieth of the read's time on a large GPU, checks the bytes.
    read = Job("chunks alone", partial(stream, data, 1))
    probes = {
        Job("calibration, chunks", read.trial): 3,
        Job("calibration, kernel", partial(kernel_alone, data, CALIBRATION_PASSES)): 3,
    }
    bench.in_turns(probes)
    read_speed, kernel_speed = map(bench.value, probes)
    if not (read_speed and kernel_speed):
        return
    passes = math.ceil(CALIBRATION_PASSES * kernel_speed / read_speed)
    jobs = [
        Job("File.read of all", partial(whole_read, data)),
        read,
        Job("kernel alone", partial(kernel_alone, data, passes)),
        Job("chunks with the kernel", partial(stream, data, passes)),
    ]
    bench.in_turns(dict.fromkeys(jobs, ROUNDS))
    whole, chunks, kernel, both = (bench.value(job, key="seconds") for job in jobs)
    bench.ratio("kernel / read", kernel, chunks)
    bench.ratio("both / the longer alone", both, max(chunks, kernel), "<= 1.15")
    bench.ratio("both / the longer of File.read and the kernel", both, max(whole, kernel))


def memory(bench: Bench) -> None:
    jobs = [
        Job(
            f"{count} chunks to a Writer", partial(stream_to_file, _input(bench, count)), str(count)
        )
        for count in (SMALL_CHUNKS, LARGE_CHUNKS)
    ]
    bench.in_turns(dict.fromkeys(jobs, 1))
    for place, key in (("host", "host_bytes"), ("GPU", "device_bytes")):
        small, large = (bench.value(job, key=key) for job in jobs)
        bench.ratio(f"{place} memory, 10x / 1x", large, small, "<= 1.05")
