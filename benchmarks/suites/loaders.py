"""How each library is called, and the settings that are tried. Only a worker imports a library."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from harness.synthetic import Model

Pairs = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Contender:
    """`read(model, device, borrow)`. With `borrow`, a tensor need only last until the next."""

    library: str
    settings: str
    read: Callable[[Model, str, bool], Pairs]
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"{self.library} {self.settings}".strip()


def read_headrace(model: Model, device: str, borrow: bool, **options: Any) -> Pairs:
    import headrace as hr

    if borrow:
        yield from hr.iter_tensors(model.folder, device=device, framework="torch")
    else:
        yield from hr.load(model.folder, device=device, framework="torch", **options).items()


def read_safetensors(model: Model, device: str, borrow: bool, backend: str) -> Pairs:
    from safetensors.torch import load_file

    for file in model.files:
        yield from load_file(file, device=device, backend=backend).items()


def prefetch_safetensors(
    model: Model, device: str, borrow: bool, threads: int, files_at_once: int
) -> Pairs:
    """`threads` counts for each file. Its tensors share their allocations."""
    from safetensors import safe_open

    for first in range(0, len(model.files), files_at_once):
        with ExitStack() as stack:
            loaders = []
            for file in model.files[first : first + files_at_once]:
                handle: Any = stack.enter_context(safe_open(file, "pt", device, backend="pread"))
                loaders.append(stack.enter_context(handle.prefetch(threads=threads)))
            for loader in loaders:
                yield from loader


def read_fastsafetensors(model: Model, device: str, borrow: bool, **options: int) -> Pairs:
    """Its tensors outlive the loader, but those of one file share one allocation."""
    from fastsafetensors import ParallelLoader, SafeTensorsFileLoader

    if borrow:
        options |= {"borrowed_tensors": True, "accumulate_resident": False}
        options |= {"nogds": True, "use_tqdm_on_load": False}
        with closing(ParallelLoader(None, model.files, device=device, **options)) as loader:
            for pair in loader.iterate_weights():
                yield pair
                if device != "cpu":  # It demands that the copy has ended before the next step.
                    torch.cuda.current_stream().synchronize()
    else:
        with closing(SafeTensorsFileLoader(None, device, nogds=True, **options)) as loader:
            loader.add_filenames({0: model.files})
            with closing(loader.copy_files_to_device(allow_inflight=True)) as buffers:
                yield from buffers.iter_local_tensors(loader.get_keys())


def read_instanttensor(model: Model, device: str, borrow: bool) -> Pairs:
    from instanttensor import safe_open

    with safe_open(model.files, framework="pt", device=device, copy=not borrow) as files:
        yield from files.tensors()


def read_runai(model: Model, device: str, borrow: bool) -> Pairs:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(model.files, device=device, owned=not borrow)
        yield from streamer.get_tensors()


def safetensors(backend: str) -> Contender:
    return Contender("safetensors", backend, partial(read_safetensors, backend=backend))


def prefetch(threads: int, files: int) -> Contender:
    read = partial(prefetch_safetensors, threads=threads, files_at_once=files)
    return Contender("safetensors", f"prefetch threads={threads} files={files}", read)


def fastsafetensors(threads: int, mib: int, direct: bool = False) -> Contender:
    read = partial(read_fastsafetensors, max_threads=threads, bbuf_size_kb=mib << 10)
    settings = f"{'direct' if direct else 'buffered'} threads={threads} buffer={mib}MiB"
    return Contender("fastsafetensors", settings, read, {"FASTSAFETENSORS_ODIRECT": f"{direct:d}"})


def environment(prefix: str, **settings: object) -> dict[str, str]:
    return {f"{prefix}_{key.upper()}": str(value) for key, value in settings.items()}


def instanttensor(backend: str, mib: int, depth: int) -> Contender:
    """It keeps its pinned memory between loads, as Headrace does."""
    variables = environment(
        "INSTANTTENSOR", backend=backend, chunk_size=mib << 20, io_depth=depth, cache_buffer=1
    )
    settings = f"{backend} chunk={mib}MiB depth={depth}"
    return Contender("instanttensor", settings, read_instanttensor, variables)


def runai(strategy: str, depth: int, readers: int = 1) -> Contender:
    variables = environment(
        "RUNAI_STREAMER_FS", strategy=strategy, queue_depth=depth, workers_per_mount=readers
    )
    settings = f"{strategy} depth={depth} readers={readers}"
    return Contender("runai_model_streamer", settings, read_runai, variables)


HEADRACE = Contender("headrace", "", read_headrace)
UNVERIFIED = Contender("headrace", "verify=False", partial(read_headrace, verify=False))
WIDENED = Contender(
    "headrace", "dtype=float32", partial(read_headrace, dtype=torch.float32), dtype=torch.float32
)

# By default three of the peers bypass the page cache. The first setting of each is its default for
# buffered reads on 16 CPUs.
WARM_PEERS = (
    *(fastsafetensors(16, 16), fastsafetensors(12, 96)),
    *(instanttensor("MMAP", 2, 36), instanttensor("URING_BUFFERED", 8, 12)),
    *(runai("sync_buffered", 16), runai("io_uring_buffered", 32, readers=8)),
    *(safetensors("mmap"), safetensors("pread"), prefetch(16, 1), prefetch(4, 4)),
)
# A first load also pays for pinning its buffers, which favours smaller ones.
FIRST_LOAD_PEERS = (*WARM_PEERS, fastsafetensors(16, 48), instanttensor("MMAP", 2, 20))
# Without `prefetch`, safetensors is slower on all CPUs than these are on four.
FEW_CPU_PEERS = (
    *(fastsafetensors(4, 8), fastsafetensors(4, 16), fastsafetensors(8, 16)),
    *(instanttensor("MMAP", 2, 8), instanttensor("URING_BUFFERED", 8, 4)),
    *(runai("sync_buffered", 4), prefetch(4, 1), prefetch(2, 4)),
)
# InstantTensor's default depth pins 4 GiB, which a model of this size does not repay.
COLD_PEERS = (
    fastsafetensors(16, 64, direct=True),
    instanttensor("URING,AIO", 8, 16),
    runai("io_uring_direct,libaio_direct,sync_buffered", 64),
    *(safetensors("pread"), safetensors("mmap"), prefetch(16, 1)),
)
