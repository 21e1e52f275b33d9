"""Loads a 2 GB object from S3 on loopback into the host, beside boto3 and the Run:ai streamer."""

import io
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from harness import seaweed, timing
from harness.bench import MIB, Bench, Job, Peer
from harness.relay import Relay
from harness.synthetic import Tensors
from harness.worker import Values

ROUNDS = 5


def upload(path: Path, count: int, size: int, endpoint: str) -> Values:
    """Makes a model of `count` random tensors and `size` bytes, here and on the server."""
    random = np.random.default_rng(0)
    tensors = (random.integers(-1 << 63, 1 << 63, size=size // count // 8) for _ in range(count))
    save_file({f"layer.{i}.weight": torch.from_numpy(t) for i, t in enumerate(tensors)}, path)
    seaweed.upload(endpoint, path, path.name)
    os.sync()
    return {"bytes": size}


def url_of(path: Path) -> str:
    return f"s3://{seaweed.BUCKET}/{path.name}"


@contextmanager
def timed(path: Path) -> Iterator[Values]:
    start = time.process_time()
    with timing.timed(path.stat().st_size, "cpu") as values:
        yield values
    values["cpu_seconds"] = time.process_time() - start
    del values["host_bytes"]


def check(tensors: Tensors, path: Path) -> None:
    saved = load_file(path)
    if tensors.keys() != saved.keys() or not all(
        torch.equal(tensors[name], tensor) for name, tensor in saved.items()
    ):
        raise ValueError("wrong bytes")


def load_headrace(path: Path, endpoint: str) -> Values:
    import headrace as hr

    with mock.patch.dict(os.environ, seaweed.variables(endpoint)), timed(path) as values:
        tensors = hr.load(url_of(path), device="cpu", framework="torch")
    check(tensors, path)
    return values


def load_runai(path: Path, settings: Mapping[str, int]) -> Values:
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    os.environ.update({f"RUNAI_STREAMER_{name.upper()}": str(n) for name, n in settings.items()})
    from runai_model_streamer import SafetensorsStreamer

    with ExitStack() as stack, timed(path) as values:  # Its closing is not timed.
        streamer = stack.enter_context(SafetensorsStreamer())
        streamer.stream_files([url_of(path)], device="cpu")
        tensors = dict(streamer.get_tensors())
    check(tensors, path)
    return values


class Sink(io.RawIOBase):
    """A file in memory that never grows, and whose writes let go of the GIL."""

    def __init__(self, size: int) -> None:
        self.content = np.empty(size, np.uint8)
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = position
        return position

    def write(self, data: object) -> int:
        part = np.frombuffer(data, np.uint8)
        self.content[self._position : self._position + len(part)] = part
        self._position += len(part)
        return len(part)


def load_boto3(path: Path, endpoint: str, threads: int, part_mib: int, write_kib: int) -> Values:
    from boto3.s3.transfer import TransferConfig

    s3 = seaweed.client(endpoint, max_pool_connections=threads)
    config = TransferConfig(
        max_concurrency=threads,
        multipart_chunksize=part_mib * MIB,
        io_chunksize=write_kib << 10,
        preferred_transfer_client="classic",
    )
    with timed(path) as values:
        sink = Sink(path.stat().st_size)
        s3.download_fileobj(seaweed.BUCKET, path.name, sink, Config=config)
    if not np.array_equal(sink.content, np.memmap(path, mode="r")):
        raise ValueError("wrong bytes")
    return values


@cache
def server(bench: Bench) -> str:
    """Starts SeaweedFS on tmpfs, and gives its endpoint. Workers inherit the variables for it."""
    if not (program := seaweed.find_program()):
        raise FileNotFoundError("there is no SeaweedFS: `scripts/setup test` installs it")
    bench.enter_context(mock.patch.dict(os.environ, seaweed.variables("http://127.0.0.1")))
    endpoint = bench.enter_context(seaweed.serve(str(Path(program).resolve()), bench.tmpfs))
    os.environ.update(seaweed.variables(endpoint))
    return endpoint


@cache
def _object(bench: Bench, tensors: int = 40, size: float = 2e9) -> Path:
    path = bench.disk / f"{tensors}.safetensors"
    trial = partial(upload, path, tensors, int(size * bench.scale), server(bench))
    bench.run(Job("upload", trial, "upload", 180))
    return path


def _ours(name: str, path: Path, endpoint: str) -> Job:
    return Job(name, partial(load_headrace, path, endpoint), timeout=60)


def download(bench: Bench) -> None:
    """The first setting of each peer is its default, and each setting has a process of its own."""
    path, endpoint = _object(bench), server(bench)
    boto3 = {
        f"boto3 threads={threads} part={part}MiB write={write}KiB": partial(
            load_boto3, path, endpoint, threads, part, write
        )
        for threads, part, write in ((10, 8, 256), (8, 32, 1024), (16, 16, 4096))
    }
    runai = {"runai defaults": partial(load_runai, path, {})} | {
        f"runai concurrency={count} chunk={mib}MiB": partial(
            load_runai, path, {"obj_concurrency": count, "chunk_bytesize": mib * MIB}
        )
        for count, mib in ((2, 16), (16, 32))
    }
    ours = _ours("headrace", path, endpoint)
    peers = {name: Peer(name, trial, name, 60) for name, trial in (boto3 | runai).items()}
    bench.warm_up(ours, *peers.values())
    bench.in_turns({ours: ROUNDS} | dict.fromkeys(peers.values(), 3))
    for library, names in (("boto3", boto3), ("Run:ai", runai)):
        bench.speedup(f"headrace / {library}", ours, *(peers[it] for it in names), target=">= 1")


def requests(bench: Bench) -> None:
    """Counts the requests for the same bytes in many tensors and in few."""
    counts = []
    for tensors in (20_000, 20):
        path = _object(bench, tensors, 20_000 * 16384)
        with closing(Relay(server(bench), 0)) as relay:
            bench.run(_ours("load", path, relay.endpoint))
            counts.append(relay.requests)
        bench.add_row(f"{tensors} tensors", {"requests": counts[-1]})
    bench.ratio("many tensors / few", counts[0], counts[1], "<= 2")
