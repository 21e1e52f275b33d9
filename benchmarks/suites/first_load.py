"""A cached model as the first load of a new process, which is how most programs meet a loader.

CUDA has started and the library is imported, but no thread, pinned buffer or kernel is left over
from an earlier load.
"""

import importlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from harness.bench import Bench, Job
from harness.synthetic import Model, transformer
from harness.timing import pcie
from harness.worker import Values, on_cpus
from suites import model_trials as trials
from suites.loaders import FEW_CPU_PEERS, FIRST_LOAD_PEERS, HEADRACE, Contender
from suites.models import cached_model, job_of

ROUNDS = 5
RIVAL_SHARE = 0.7
"""A peer gets further rounds if its best setting reaches this share of the fastest peer's speed."""


def _import(loader: Contender) -> Values:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    is_safetensors = loader.library == "safetensors"
    importlib.import_module("safetensors.torch" if is_safetensors else loader.library)
    return {}


def _take_turns(bench: Bench, jobs: dict[Job, Contender], cpus: int | None) -> None:
    """One round. The processes start together, and are ready before the first is timed."""
    imports = (
        replace(job, trial=partial(on_cpus, cpus, partial(_import, loader)))
        for job, loader in jobs.items()
    )
    bench.warm_up(*imports)
    bench.in_turns(dict.fromkeys(jobs, 1))
    bench.stop(*(job.worker for job in jobs))


def _compare(bench: Bench, peers: Sequence[Contender], cpus: int | None) -> tuple[Job, Job]:
    def load(loader: Contender, model: Model, suffix: str = "") -> Job:
        job = job_of(loader, partial(trials.load, loader, model, bench.device), suffix)
        return replace(job, worker=job.name)

    model = cached_model(bench, transformer(bench.tmpfs / "large", 32, 2, bench.scale))
    plain = load(HEADRACE, model)
    compressed = load(HEADRACE, cached_model(bench, model.compressed()), ", compressed")
    ours = dict.fromkeys([plain, compressed], HEADRACE)
    swept = {load(peer, model): peer for peer in peers}
    _take_turns(bench, ours | swept, cpus)

    best = {swept[job].library: job for job in sorted(swept, key=bench.value)}
    least = RIVAL_SHARE * bench.value(*swept)
    rivals = {job: swept[job] for job in best.values() if bench.value(job) > least}
    jobs = ours | rivals
    for _ in range(bench.rounds(ROUNDS) - 1):
        jobs = dict(reversed(jobs.items()))  # No job always follows the start of the others.
        _take_turns(bench, jobs, cpus)
    bench.speedup("plain / best peer", plain, *swept, target=">= 1")
    bench.speedup("compressed / best peer", compressed, *swept, target=">= 1.4")
    return plain, compressed


def all_cpus(bench: Bench) -> None:
    plain, compressed = _compare(bench, FIRST_LOAD_PEERS, None)
    if bench.has_gpu:
        limit = Job("PCIe", partial(pcie, 4 << 30, bench.device))
        bench.in_turns({limit: 3})
        bench.speedup("plain / PCIe", plain, limit)
        bench.speedup("compressed / PCIe", compressed, limit)


def four_cpus(bench: Bench) -> None:
    _compare(bench, FEW_CPU_PEERS, 4)
