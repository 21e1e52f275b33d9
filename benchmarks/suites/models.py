"""Loads and saves of models, beside safetensors, fastsafetensors, InstantTensor and Run:ai.

Each setting of a peer runs once on the model itself, and the fastest gets further rounds.
"""

import math
import shutil
from collections.abc import Sequence
from functools import cache, partial

from harness.bench import KIB, MIB, Bench, Job, Peer
from harness.synthetic import Model, transformer, uniform
from harness.timing import pcie
from harness.worker import Trial
from suites import model_trials as trials
from suites.loaders import COLD_PEERS, HEADRACE, UNVERIFIED, WARM_PEERS, WIDENED, Contender

GPU_STAGING_BUDGET = 64 * MIB
SLOW_SECONDS = 1.5


def job_of(loader: Contender, trial: Trial, suffix: str = "") -> Job:
    kind = Job if loader.library == "headrace" else Peer
    return kind(f"{loader}{suffix}", trial, loader.library)


def load_job(bench: Bench, model: Model, loader: Contender, iterate: bool = False) -> Job:
    trial = partial(trials.load, loader, model, bench.device, iterate)
    return job_of(loader, trial, ", iterating" if iterate else "")


@cache
def cached_model(bench: Bench, model: Model, worker: str = "writer") -> Model:
    if shutil.disk_usage(model.folder.parent).free < 1.05 * model.size:
        raise OSError(f"{model.folder.parent} has no room for {model.size / 1e9:.1f} GB")
    shard_size = f"{math.ceil(5000 * bench.scale)}MB"
    trial = partial(trials.save_and_cache, model, bench.device, shard_size)
    bench.run(Job("create", trial, worker, 120))
    return model


def tiny_model(bench: Bench) -> Model:
    return transformer(bench.disk / "tiny", 1, 0, min(bench.scale, 0.01))


def _tiny(bench: Bench) -> Model:
    return cached_model(bench, tiny_model(bench))


def medium_model(bench: Bench) -> Model:
    return transformer(bench.disk / "medium", 7, 1, bench.scale)


def large_model(bench: Bench) -> Model:
    return transformer(bench.disk / "large", 32, 2, bench.scale)


@cache
def _warm_up(bench: Bench, peers: tuple[Contender, ...]) -> None:
    """Each library pays for its import and its first call outside the clock."""
    loaders = (HEADRACE, WIDENED, *peers)
    bench.start(*(loader.library for loader in loaders))
    bench.warm_up(*(load_job(bench, _tiny(bench), loader) for loader in loaders))


def sweep(bench: Bench, model: Model, peers: tuple[Contender, ...] = WARM_PEERS) -> list[Contender]:
    """Gives each peer's fastest setting, with the fastest peer last."""
    _warm_up(bench, peers)
    loads = {peer: load_job(bench, model, peer) for peer in peers}
    bench.in_turns(dict.fromkeys(loads.values(), 1))
    speeds = {peer: speed for peer, job in loads.items() if (speed := bench.value(job))}
    best = {peer.library: peer for peer in sorted(speeds, key=speeds.__getitem__)}
    return sorted(best.values(), key=speeds.__getitem__)


def _whole_model(bench: Bench, model: Model, rounds: int, more: dict[Job, int]) -> None:
    load, peers = partial(load_job, bench, model), sweep(bench, model)
    raw = Job("headrace raw read", partial(trials.raw_read, model, bench.device))
    limit = [Job("PCIe", partial(pcie, model.size, bench.device))] if bench.has_gpu else []
    ours = {"load": load(HEADRACE), "iter_tensors": load(HEADRACE, True)}
    loads = [load(peer) for peer in peers]
    # safetensors has no way to read ahead or to lend a tensor, so its load stands for both forms.
    iterations = [load(peer, True) for peer in peers if peer.library != "safetensors"]
    bench.in_turns(
        dict.fromkeys([*limit, raw, *ours.values()], rounds)
        | more
        | dict.fromkeys(loads, 2)  # With the sweep's, these have three rounds.
        | dict.fromkeys(iterations, 3)
    )

    def of(library: str, jobs: Sequence[Job]) -> list[Job]:
        return [job for job in jobs if job.worker == library]

    safetensors = of("safetensors", loads)
    for (form, job), others in zip(ours.items(), (loads, iterations + safetensors), strict=True):
        bench.speedup(f"{form} / raw read", job, raw, target=">= 0.9")
        bench.speedup(f"{form} / safetensors", job, *safetensors, target=">= 10")
        bench.speedup(f"{form} / InstantTensor", job, *of("instanttensor", others), target=">= 1")
        bench.speedup(f"{form} / best peer", job, *others, target=">= 1")
    bench.speedup("load / PCIe", ours["load"], *limit, target=">= 0.9")


def cached(bench: Bench) -> None:
    model = cached_model(bench, large_model(bench))
    ours, unverified, widened = (
        load_job(bench, model, it) for it in (HEADRACE, UNVERIFIED, WIDENED)
    )
    _whole_model(bench, model, 5, {unverified: 5, widened: 2})
    bench.speedup("time with checksums / without", unverified, ours, target="<= 1.05")
    bench.speedup("time as float32 / as stored", ours, widened)


def tmpfs(bench: Bench) -> None:
    _whole_model(
        bench, cached_model(bench, transformer(bench.tmpfs / "large", 32, 2, bench.scale)), 3, {}
    )


def small(bench: Bench) -> None:
    model = cached_model(bench, uniform(bench.disk / "small", 20_000, 16 * KIB, bench.scale))
    ours = load_job(bench, model, HEADRACE)
    peers = [load_job(bench, model, peer) for peer in sweep(bench, model)]
    closest = [job for job in peers[-2:] if bench.value(job, key="seconds") < SLOW_SECONDS]
    bench.in_turns({ours: 5} | dict.fromkeys(closest, 2))
    bench.speedup("load / best peer", ours, *peers, target=">= 3")


def disk(bench: Bench) -> None:
    """The cold load also checks the bytes of the save."""
    model, device = medium_model(bench), bench.device
    bench.warm_up(load_job(bench, _tiny(bench), HEADRACE))
    write, save, read, load = jobs = [
        Job("disk, writing", partial(trials.disk_write, model)),
        Job("headrace save", partial(trials.save, model, device)),
        Job("disk, reading", partial(trials.disk_read, model)),
        Job("headrace", partial(trials.load_cold, HEADRACE, model, device)),
    ]
    bench.in_turns(dict.fromkeys(jobs, 3))
    saved = bench.value(save) if bench.value(load) else 0
    bench.ratio("save / disk", saved, bench.value(write), ">= 0.9")
    bench.speedup("cold load / disk", load, read, target=">= 0.95")


def cold(bench: Bench) -> None:
    model = medium_model(bench)
    if not model.files:
        cached_model(bench, model)
    _warm_up(bench, WARM_PEERS)
    loaders = (HEADRACE, *COLD_PEERS)
    bench.in_turns(
        {job_of(it, partial(trials.load_cold, it, model, bench.device)): 2 for it in loaders}
    )


def gpu_memory(bench: Bench) -> None:
    """Measures the first load of a process, so that all of the engine counts."""
    if bench.has_gpu:
        model = cached_model(bench, large_model(bench))
        job = Job("headrace", partial(trials.gpu_memory, model, bench.device), "new")
        bench.in_turns({job: 1})
        beyond = bench.value(job, key="device_bytes")
        bench.ratio("beyond the tensors / staging budget", beyond, GPU_STAGING_BUDGET, "<= 1")


def counts(bench: Bench) -> None:
    """Each count has a process of its own, with a heap that the other has not grown."""
    jobs = []
    for count in (22_000, 220_000):
        model = cached_model(bench, uniform(bench.disk / str(count), count, KIB, bench.scale))
        first, trial = (load_job(bench, it, HEADRACE).trial for it in (_tiny(bench), model))
        bench.run(Job("warm up", first, str(count)))
        jobs.append(Job(f"headrace, {model.count} tensors", trial, str(count)))
    bench.in_turns({jobs[0]: 3, jobs[1]: 2})
    for name, key in (("time", "seconds"), ("host memory", "host_bytes")):
        few, many = (bench.value(job, key=key) for job in jobs)
        bench.ratio(f"{name} per tensor, many / few", many, 10 * few)


def replicas(bench: Bench) -> None:
    model = cached_model(bench, transformer(bench.tmpfs / "m", 7, 1, bench.scale))
    device = bench.device
    bench.warm_up(load_job(bench, model, HEADRACE))
    places = {"every GPU": None, "the device twice": [device] * 2, "with the host": [device, "cpu"]}
    for place, devices in places.items():
        trial = partial(trials.load_replicas, model, device, devices)
        once = Job(f"{place}, one read", partial(trial, True))
        each = Job(f"{place}, a load for each", partial(trial, False))
        bench.in_turns({once: 5, each: 5})
        bench.speedup(f"{place}, one read / a load for each", once, each)
