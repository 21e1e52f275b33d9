"""Loads of a 2 GB model from S3 on loopback into the device: with a delay, and compressed."""

import os
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch

from harness import seaweed
from harness.bench import Bench, Job
from harness.relay import Relay
from harness.synthetic import Model, transformer
from harness.timing import timed
from harness.worker import Values
from suites import model_trials
from suites.remote import server

ROUNDS = 5
DELAY_SECONDS = 0.03


def key_of(model: Model) -> str:
    return f"{model.folder.name}/model{model.suffix}"


def upload(model: Model, device: str, endpoint: str) -> Values:
    model_trials.save(model, device)
    (path,) = map(Path, model.files)
    seaweed.upload(endpoint, path, key_of(model))
    path.unlink()
    return {}


def load(model: Model, device: str, endpoint: str) -> Values:
    import headrace as hr

    url = f"s3://{seaweed.BUCKET}/{key_of(model)}"
    with (
        mock.patch.dict(os.environ, seaweed.variables(endpoint)),
        timed(model.size, device) as values,
    ):
        tensors = hr.load(url, device=device, framework="torch")
    model.check(tensors, device, torch.bfloat16)
    return values


@cache
def _uploaded(bench: Bench, is_compressed: bool) -> Model:
    model = transformer(bench.tmpfs / "model", 2, 1, bench.scale)
    model = model.compressed() if is_compressed else model
    trial = partial(upload, model, bench.device, server(bench))
    bench.run(Job("upload", trial, timeout=180))
    return model


def _load(bench: Bench, name: str, endpoint: str, is_compressed: bool = False) -> Job:
    trial = partial(load, _uploaded(bench, is_compressed), bench.device, endpoint)
    return Job(name, trial, timeout=60)


def delay(bench: Bench) -> None:
    """The relay has a cost of its own, so the target is against the faster run without delay."""
    endpoint = server(bench)
    with closing(Relay(endpoint, 0)) as near, closing(Relay(endpoint, DELAY_SECONDS)) as far:
        ways = {"direct": endpoint, "relayed": near.endpoint, "30 ms later": far.endpoint}
        direct, relayed, delayed = jobs = [_load(bench, *way) for way in ways.items()]
        bench.in_turns(dict.fromkeys(jobs, ROUNDS))
    bench.speedup("delayed / not", delayed, direct, relayed, target=">= 0.85")
    bench.speedup("delayed / relayed", delayed, relayed)


def compressed(bench: Bench) -> None:
    """Speeds count the plain bytes."""
    endpoint = server(bench)
    ours, plain = _load(bench, "compressed", endpoint, True), _load(bench, "plain", endpoint)
    bench.in_turns({ours: ROUNDS, plain: ROUNDS})
    bench.speedup("compressed / plain", ours, plain, target=">= 1.4")
