"""Clocks, memory gauges and the PCIe limit, for the trials that use PyTorch."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from harness.worker import Values


def host_memory(key: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) << 10


def own_host_memory() -> int:
    """With its page tables, but without the pages of the page cache that the process has mapped."""
    return host_memory("RssAnon") + host_memory("VmPTE")


@contextmanager
def timed(size: int, device: str) -> Iterator[Values]:
    """The time includes the wait for the device."""
    values: Values = {"bytes": size}
    wait = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize
    wait()
    with suppress(OSError):  # Not every kernel can reset the peak.
        Path("/proc/self/clear_refs").write_text("5")
    resident, start = host_memory("VmRSS"), time.perf_counter()
    yield values
    wait()
    values["seconds"] = time.perf_counter() - start
    values["host_bytes"] = host_memory("VmHWM") - resident


@contextmanager
def gpu_memory_peak(device: str) -> Iterator[Values]:
    """How far the free memory of the whole GPU falls, as `device_bytes`."""
    values: Values = {}
    done = threading.Event()
    free = [torch.cuda.mem_get_info(device)[0]]

    def watch() -> None:
        while not done.wait(0.002):
            free.append(torch.cuda.mem_get_info(device)[0])

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield values
        finally:
            done.set()
        watching.result()
    values["device_bytes"] = free[0] - min(*free, torch.cuda.mem_get_info(device)[0])


def pcie(size: int, device: str, is_to_host: bool = False) -> Values:
    """Copies about `size` bytes from pinned memory to the GPU, or the other way."""
    piece = 64 << 20
    source = torch.empty(piece, dtype=torch.uint8, pin_memory=True).random_()
    destination = source.to(device)
    if is_to_host:
        source, destination = destination, source
    copies = max(size // piece, 1)
    with timed(copies * piece, device) as values:
        for _ in range(copies):
            destination.copy_(source, non_blocking=True)
    return values
