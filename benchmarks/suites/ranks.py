"""Counts the bytes that a load on all ranks moves, and times it.

The ranks talk over gloo on loopback, so that they can share one GPU.
"""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness.bench import Bench, Job
from harness.synthetic import Model, Tensors, transformer
from harness.worker import Values


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def bytes_from_storage() -> int:
    """As the kernel counts them for this process, read-ahead included."""
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["read_bytes"])


def evict(model: Model) -> None:
    dist.barrier()
    for path in model.files:
        with Path(path).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dist.barrier()


@cache
def expected(model: Model, device: str) -> Tensors:
    """On the host, making the numbers takes far longer than loading them."""
    return model.tensors(device)


def check(tensors: Tensors, model: Model, device: str) -> None:
    whole = expected(model, device)
    if tensors.keys() != whole.keys() or not all(tensors[it].equal(whole[it]) for it in whole):
        raise ValueError("wrong bytes in the model")


def cold_bytes(load: Callable[..., Tensors], model: Model, device: str) -> int:
    """It bypasses the page cache, through which ranks on one machine would share anyway."""
    evict(model)
    before = bytes_from_storage()
    tensors = load(cache="bypass")
    read = bytes_from_storage() - before
    check(tensors, model, device)
    return int(sum(from_all_ranks(read)))


def seconds_of(load: Callable[..., Tensors], model: Model, device: str, is_cold: bool) -> float:
    evict(model) if is_cold else dist.barrier()
    start = time.perf_counter()
    tensors = load(cache="bypass" if is_cold else "keep")
    seconds = max(from_all_ranks(time.perf_counter() - start))
    check(tensors, model, device)
    return float(seconds)


def worst_slice_ratio(load: Callable[..., Tensors], model: Model, device: str) -> float:
    """Matrices are split by rows and by columns in turn, and the rest is replicated."""
    import headrace as hr

    whole = expected(model, device)
    matrices = [name for name, tensor in whole.items() if tensor.ndim == 2]
    split = {name: number % 2 for number, name in enumerate(matrices)}
    engine = hr.Engine()
    with hr.record() as reports:
        own = load(split=split, engine=engine)
    for name, tensor in whole.items():
        chunks = tensor.chunk(dist.get_world_size(), split[name]) if name in split else None
        if not torch.equal(own[name], tensor if chunks is None else chunks[dist.get_rank()]):
            raise ValueError(f"wrong bytes in {name}")
    sent = sum(it.bytes for it in engine.counters()) + reports[0].routes.get("ranks", 0)
    return float(max(from_all_ranks(sent / sum(tensor.nbytes for tensor in own.values()))))


def measure(model: Model, device: str, rounds: int, ranks: int, rank: int) -> Values:
    import headrace as hr
    import headrace.distributed as hd

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = model.folder.with_suffix(".store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=90), ranks, rank)
    hd.save(expected(model, device), model.folder)
    loads = {
        "together": partial(hd.load, model.folder, device=device, framework="torch"),
        "apart": partial(hr.load, model.folder, device=device, framework="torch"),
    }
    for load in loads.values():  # Or the paging in of code would count as reading.
        check(load(cache="bypass"), model, device)
    values: Values = {way: cold_bytes(load, model, device) for way, load in loads.items()}
    values["slices"] = worst_slice_ratio(loads["together"], model, device)
    for state in ("cold", "warm"):
        if state == "warm":
            loads["apart"](cache="keep")
        times: dict[str, list[float]] = {way: [] for way in loads}
        for _ in range(rounds):
            for way, load in loads.items():
                times[way].append(seconds_of(load, model, device, state == "cold"))
        values |= {f"{state}, {way}": statistics.median(times[way]) for way in loads}
    dist.barrier()
    return values


def on_ranks(model: Model, device: str, rounds: int, ranks: int) -> Values:
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
        first, *_ = pool.map(partial(measure, model, device, rounds, ranks), range(ranks))
    return first


def shared_load(bench: Bench) -> None:
    for ranks in (2, 3):
        model = transformer(bench.disk / str(ranks), 4, 0, bench.scale)
        trial = partial(on_ranks, model, bench.device, bench.rounds(3), ranks)
        values, who = bench.run(Job("ranks", trial, timeout=240)), f"{ranks} ranks"
        bench.ratio(f"{who}, read together / the model", values["together"], model.size, "<= 1.05")
        bench.ratio(f"{who}, read apart / the model", values["apart"], model.size)
        bench.ratio(f"{who}, sent to a rank / its slices", values["slices"], 1, "<= 1.1")
        for row in ("cold, together", "cold, apart", "warm, together", "warm, apart"):
            bench.add_row(f"{who}, {row}", {"speed": model.size / values[row]})
