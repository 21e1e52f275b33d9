"""Programs that know nothing of Headrace, under `headrace run` and under plain Python.

Each trial is a new process, so the first load pays for importing Headrace and starting its engine.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

from harness.bench import Bench, Job
from harness.synthetic import Model, transformer
from harness.timing import timed
from harness.worker import Values

IDLE = "print('{}')"
LOAD = "import sys; from suites.patched import first_load; first_load(*sys.argv[1:])"
# The patches can slow only imports, which pass their hook, and the calls that they wrap.
WORK = """
import json, sys, time
start = time.perf_counter()
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
for _ in range(int(sys.argv[1])):
    model(torch.ones(8, 64)).sum().backward()
print(json.dumps({"seconds": time.perf_counter() - start}))
"""


def _checkpoint(path: Path, scale: float) -> Model:
    return transformer(path.parent, 16, 1, scale)


def create(path: Path, device: str, scale: float) -> Values:
    """The first read of new pages is slower than all later ones, so it is made here."""
    import headrace as hr

    torch.save(_checkpoint(path, scale).tensors(device), path)
    hr.load(path, device=device, framework="torch")
    return {}


def first_load(path: str, device: str, scale: str) -> None:
    """The time leaves out the start of CUDA."""
    model = _checkpoint(Path(path), float(scale))
    with timed(model.size, device) as values:
        tensors = torch.load(path, map_location=device)
    model.check(tensors, device, torch.bfloat16)
    print(json.dumps(values))


def run_program(build: Path, is_patched: bool, *arguments: object) -> Values:
    """The values that the program prints. Its time is by default that of the whole process."""
    prefix = [build / "bin/headrace", "run"] if is_patched else []
    command = [str(word) for word in (*prefix, sys.executable, "-c", *arguments)]
    folders = (build / "python", Path(__file__).parents[1], os.environ.get("PYTHONPATH"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
    start = time.perf_counter()
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if process.returncode != 0:
        raise RuntimeError(process.stderr[-250:])
    return {"seconds": seconds, **json.loads(process.stdout)}


def _both_ways(bench: Bench, name: str, *arguments: object) -> tuple[Job, Job]:
    def job(label: str, is_patched: bool) -> Job:
        return Job(
            label, partial(run_program, bench.options.build, is_patched, *arguments), timeout=90
        )

    return job(f"{name}, headrace run", True), job(name, False)


def torch_load(bench: Bench) -> None:
    path = bench.tmpfs / "model.pt"
    bench.run(Job("create", partial(create, path, bench.device, bench.scale), timeout=120))
    ours, theirs = _both_ways(bench, "torch.load", LOAD, path, bench.device, bench.scale)
    bench.warm_up(_both_ways(bench, "start", IDLE)[0])  # Python compiles the patches.
    bench.in_turns({ours: 3, theirs: 1})
    bench.speedup("headrace run / python", ours, theirs, target=">= 25")
    path.unlink()


def no_load(bench: Bench) -> None:
    ours, theirs = _both_ways(bench, "start", IDLE)
    bench.warm_up(ours, theirs)
    bench.in_turns({ours: 21, theirs: 21}, alternate=True)
    delay = bench.value(ours, key="seconds") - bench.value(theirs, key="seconds")
    bench.ratio("later start / 50 ms", delay, 0.05, "<= 1")

    ours, theirs = _both_ways(bench, "import PyTorch and train", WORK, round(2000 * bench.scale))
    bench.in_turns({ours: 3, theirs: 3}, alternate=True)
    seconds = partial(bench.value, key="seconds")
    bench.ratio("time under headrace run / python", seconds(ours), seconds(theirs), "<= 1.03")
