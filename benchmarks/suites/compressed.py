"""Compressed models, beside the same weights stored plainly. Speeds count the plain bytes."""

from dataclasses import replace
from functools import partial

from harness.bench import MIB, Bench, Job
from harness.synthetic import Model, transformer
from harness.timing import pcie
from harness.worker import on_cpus
from suites import model_trials as trials
from suites.loaders import HEADRACE, WARM_PEERS
from suites.models import cached_model, large_model, load_job, medium_model, sweep, tiny_model

GPU_MEMORY_BUDGET = 256 * MIB
# safetensors is left out: it would take most of the time, and `models` shows how far behind it is.
FAST_PEERS = tuple(peer for peer in WARM_PEERS if peer.library != "safetensors")


def _cached_pair(bench: Bench) -> tuple[Model, Model]:
    model = large_model(bench)
    return cached_model(bench, model.compressed()), cached_model(bench, model)


def _loads(bench: Bench, cpus: int | None = None) -> list[Job]:
    """The loads of the compressed and of the plain model. Each has run once."""
    jobs, worker = [], f"on {cpus}" if cpus else "headrace"
    bench.start(worker)
    for kind, model in zip(("compressed", "plain"), _cached_pair(bench), strict=True):
        trial = partial(on_cpus, cpus, partial(trials.load, HEADRACE, model, bench.device))
        jobs.append(Job(f"headrace, {kind}", trial, worker))
    bench.warm_up(*jobs)
    return jobs


def cached(bench: Bench) -> None:
    ours, plain = _loads(bench)
    model = large_model(bench)
    peers = [load_job(bench, model, peer) for peer in sweep(bench, model, FAST_PEERS)]
    limit = [Job("PCIe", partial(pcie, model.size, bench.device))] if bench.has_gpu else []
    bench.in_turns(dict.fromkeys([*limit, ours, plain], 5) | dict.fromkeys(peers, 2))
    bench.speedup("compressed / PCIe", ours, *limit, target=">= 1.35")
    bench.speedup("compressed / best peer", ours, *peers, target=">= 1.45")
    bench.speedup("compressed / plain", ours, plain)
    bench.stop(*(peer.library for peer in FAST_PEERS))


def few_cpus(bench: Bench) -> None:
    ours, plain = _loads(bench, 4)
    bench.in_turns({ours: 3, plain: 3})
    bench.speedup("on 4 CPUs, compressed / plain", ours, plain, target=">= 1.35")


def gpu_memory(bench: Bench) -> None:
    """Measures the first call of a process, so that all of the engine counts."""
    if not bench.has_gpu:
        return
    large = cached_model(bench, large_model(bench).compressed())
    saved = transformer(bench.tmpfs / "saved", 7, 1, bench.scale).compressed()
    jobs = [
        Job("load", partial(trials.gpu_memory, large, bench.device), "new load"),
        Job("save", partial(trials.gpu_memory_to_save, saved, bench.device), "new save"),
    ]
    # The gauge sees the whole GPU, so no worker may still be starting.
    bench.warm_up(*(replace(job, trial=dict) for job in jobs))
    bench.in_turns(dict.fromkeys(jobs, 1))
    for job in jobs:
        beyond = bench.value(job, key="device_bytes")
        bench.ratio(f"{job.name}, beyond the tensors / 256 MiB", beyond, GPU_MEMORY_BUDGET, "<= 1")
    bench.stop(*(job.worker for job in jobs))


def disk(bench: Bench) -> None:
    """Each cold load also checks the bytes of the save before it."""
    cached_model(bench, tiny_model(bench).compressed(), "headrace")  # It warms that worker up.
    models = {"compressed": medium_model(bench).compressed(), "plain": medium_model(bench)}
    saves, loads = (
        [Job(f"{work}, {kind}", partial(trial, it, bench.device)) for kind, it in models.items()]
        for work, trial in (("save", trials.save), ("cold", partial(trials.load_cold, HEADRACE)))
    )
    bench.in_turns(dict.fromkeys([*saves, *loads], 3))
    saved = bench.value(saves[0]) if bench.value(loads[0]) else 0
    bench.ratio("save, compressed / plain", saved, bench.value(saves[1]), ">= 1.35")
    bench.speedup("cold, compressed / plain", *loads, target=">= 1.4")
