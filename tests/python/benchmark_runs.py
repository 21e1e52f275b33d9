"""Runs the benchmarks for their tests. It is a plugin, so that all of those share one run."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from original_kvikio import environment_with_kvikio

import headrace as hr

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
BUILD = Path(hr.__file__).parents[2]
SUITES = [
    *("transfers", "builds", "models", "tmpfs-models", "cold-models", "model-memory", "replicas"),
    *("safetensors", "kvikio", "transformers", "checkpoints", "matmul", "chunks", "ranks"),
    *("pytorch", "convert", "compressed", "host-codec", "libraries:transformers"),
    *("patched", "copies", "vllm-rank", "sharded", "offload"),
    *("batches", "cold-batches", "chunked-arrays", "first-load:all-cpus"),
]

# Each of these hides the peer of its name.
BROKEN_PEERS = {
    "fastsafetensors": "import os; os._exit(7)",
    "zipnn": "raise ImportError('no such library')",
    "instanttensor": "raise ImportError('no such library')",
    "runai_model_streamer": """
import contextlib, safetensors.torch

class SafetensorsStreamer(contextlib.nullcontext):
    def __enter__(self):
        return self

    def stream_files(self, files, **options):
        self.files = files

    def get_tensors(self):
        for file in self.files:
            yield from ((name, -t) for name, t in safetensors.torch.load_file(file).items())
""",
}


def run(folder, *arguments, environment=os.environ):
    """Gives the finished process, and each suite's tables."""
    command = [sys.executable, BENCHMARKS / "run.py", *arguments, "--quick", "--device=cpu"]
    command += [f"--folder={folder}", f"--tmpfs={folder}", f"--results={folder}/out.json"]
    environment = environment | {"HEADRACE_BUILD": str(BUILD), "OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (folder / "out.json").exists(), process.stderr
    suites = json.loads((folder / "out.json").read_text())
    return process, {name: suite["tables"] for name, suite in suites.items()}


def hub_cache(folder):
    """An offline cache, in which the public models have a matrix of one row, and a mask."""
    models = {"HuggingFaceTB--SmolLM2-135M-Instruct": torch.bfloat16}
    for name, dtype in (models | {"distilbert--distilgpt2": torch.float32}).items():
        snapshot = folder / f"models--{name}/snapshots/{'0' * 40}"
        snapshot.mkdir(parents=True)
        (folder / f"models--{name}/refs").mkdir()
        (folder / f"models--{name}/refs/main").write_text(snapshot.name)
        tensors = {"weight": torch.randn(1, 1 << 18).to(dtype), "mask": torch.ones(1, 1, 64, 64)}
        safetensors.torch.save_file(tensors, snapshot / "model.safetensors")
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """One run has all the suites, so that they share one import of PyTorch."""
    folder = tmp_path_factory.mktemp("benchmarks")
    for name, source in BROKEN_PEERS.items():
        (folder / f"{name}.py").write_text(source)
    environment = environment_with_kvikio(folder) | hub_cache(folder / "hub")
    environment["PYTHONPATH"] = f"{folder}{os.pathsep}{environment['PYTHONPATH']}"
    process, suites = run(folder, *SUITES, f"--against={BUILD}", environment=environment)
    assert process.returncode == 0, process.stdout + process.stderr
    return suites


@pytest.fixture
def benchmark(monkeypatch):
    """Imports a module of the benchmarks into this process."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module
