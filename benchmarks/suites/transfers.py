"""Reads of a cached file from Python. Layers and batches have 16 to 64 MiB."""

import os
from collections import deque
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

from harness.bench import GIB, KIB, MIB, Bench, Job
from harness.timing import pcie, timed
from harness.worker import Values

ROW_BYTES = 4 * KIB


@dataclass(frozen=True)
class RandomFile:
    """Random bytes, which any process can make again to check what it read."""

    path: Path
    size: int
    device: str

    def content(self) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(0)
        words = torch.empty(self.size // 8, dtype=torch.int64, device=self.device)
        return words.random_(-(1 << 63), None, generator=generator).view(torch.uint8)

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.size, dtype=torch.uint8, device=self.device)


def require_equal(found: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(found.view(torch.int64), expected.view(torch.int64)):
        raise ValueError("wrong bytes")


def create(data: RandomFile) -> Values:
    with data.path.open("wb") as file:
        for part in data.content().split(64 * MIB):
            file.write(part.cpu().numpy())
        file.flush()
        os.fdatasync(file.fileno())  # Or writing it back would disturb the first rounds.
    return {}


@cache
def random_file(bench: Bench) -> RandomFile:
    """At 4 GiB, the file is far larger than a CPU's cache, so every byte comes from RAM."""
    size = 256 * ROW_BYTES * max(1, round(bench.scale * 4 * GIB / MIB))
    data = RandomFile(bench.disk / "random.bin", size, bench.device)
    bench.run(Job("create", partial(create, data), timeout=90))
    return data


def read_in_parts(data: RandomFile, part_size: int, in_flight: int) -> Values:
    """Reads the whole file, one part after another, each to a place of its own."""
    import headrace as hr

    memory = data.zeros()
    parts = list(zip(memory.split(part_size), range(0, data.size, part_size), strict=True))
    pending: deque[hr.Transfer] = deque()
    with hr.File(data.path) as file, timed(data.size, data.device) as values:
        for part, offset in parts:
            if in_flight == 1:
                file.read(part, offset)
                continue
            if len(pending) == in_flight:
                pending.popleft().wait()
            pending.append(file.read_async(part, offset))
        for transfer in pending:
            transfer.wait()
    require_equal(memory, data.content())
    return values


def gather_rows(data: RandomFile) -> Values:
    """Reads every row of the file once, in random order."""
    import headrace as hr

    order = torch.randperm(data.size // ROW_BYTES, generator=torch.Generator().manual_seed(0))
    memory, offsets = data.zeros().view(-1, ROW_BYTES), (order * ROW_BYTES).numpy()
    with hr.File(data.path) as file, timed(data.size, data.device) as values:
        file.gather(memory, offsets, ROW_BYTES)
    rows = data.content().view(torch.int64).view(len(order), -1)
    require_equal(memory, rows[order.to(data.device)])
    return values


def mid_size(bench: Bench) -> None:
    data = random_file(bench)
    limit = [Job("PCIe", partial(pcie, data.size, bench.device))] if bench.has_gpu else []
    reads = [
        Job(f"{mib} MiB, {count} in flight", partial(read_in_parts, data, size, count))
        for mib in (16, 32, 64)
        for size in [data.size * mib * MIB // (4 * GIB)]  # The parts shrink with the file.
        for count in (1, 2)
    ]
    bench.warm_up(*limit, *reads[:2])
    bench.in_turns(dict.fromkeys(limit + reads, 7))
    for job in reads:
        bench.speedup(f"{job.name} / PCIe", job, *limit, target=">= 0.85")
