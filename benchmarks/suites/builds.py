"""This build in turns with another, each in a process of its own, to show what a change costs.

The trials use only calls that every release has.
"""

import shutil
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from harness.bench import KIB, Bench, Job
from harness.synthetic import Model, transformer, uniform
from harness.timing import timed
from harness.worker import Trial, Values
from suites import model_trials, transfers
from suites.loaders import HEADRACE, Contender, read_headrace

HALF = Contender("headrace", "", partial(read_headrace, dtype=torch.float16), dtype=torch.float16)


def _in_build(build: Path, trial: Trial) -> Values:
    if "headrace" not in sys.modules:
        sys.path.insert(0, str(build / "python"))
    import headrace

    if not Path(headrace.__file__).is_relative_to(build):
        raise ImportError(f"Headrace came from {headrace.__file__}, and not from {build}")
    return trial()


def _jobs(bench: Bench, trial: Trial) -> tuple[Job, Job]:
    assert bench.options.against
    this, other = (
        partial(_in_build, build.absolute(), trial)
        for build in (bench.options.build, bench.options.against)
    )
    return Job("this build", this, "headrace", 60), Job("the other build", other, "other", 60)


def _compare(bench: Bench, trial: Trial, rounds: int = 15) -> None:
    this, other = _jobs(bench, trial)
    bench.warm_up(this, other)
    bench.in_turns({this: rounds, other: rounds}, alternate=True)
    times = (bench.value(job, key="seconds") for job in (this, other))
    bench.ratio("time, this / the other", next(times), next(times), "<= 1.04")


@cache
def _stored(bench: Bench, model: Model) -> Model:
    """The other build writes the files, since it may be too old to read this one's."""
    bench.run(_jobs(bench, partial(_save, model, bench.device))[1])
    return model


def _transformer(bench: Bench) -> Model:
    return transformer(bench.tmpfs / "model", 7, 1, bench.scale)


def _save(model: Model, device: str) -> Values:
    import headrace as hr

    tensors = model.tensors(device)
    shutil.rmtree(model.folder, ignore_errors=True)
    with timed(model.size, device) as values:
        hr.save(tensors, model.folder, max_shard_size=model.size // 3, cache="keep")
    model.check(dict(HEADRACE.read(model, device, False)), device, torch.bfloat16)
    return values


def _compare_loads(bench: Bench, loader: Contender, model: Model) -> None:
    _compare(bench, partial(model_trials.load, loader, _stored(bench, model), bench.device), 21)


def read(bench: Bench) -> None:
    data = transfers.random_file(bench)
    _compare(bench, partial(transfers.read_in_parts, data, data.size, 1))


def gather(bench: Bench) -> None:
    _compare(bench, partial(transfers.gather_rows, transfers.random_file(bench)))


def model(bench: Bench) -> None:
    _compare_loads(bench, HEADRACE, _transformer(bench))


def cast(bench: Bench) -> None:
    _compare_loads(bench, HALF, _transformer(bench))


def small(bench: Bench) -> None:
    _compare_loads(bench, HEADRACE, uniform(bench.tmpfs / "small", 20_000, 16 * KIB, bench.scale))


def save(bench: Bench) -> None:
    saved = replace(_transformer(bench), folder=bench.tmpfs / "saved")
    _compare(bench, partial(_save, saved, bench.device))
