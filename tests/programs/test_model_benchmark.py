import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from conftest import BUILD, ROOT

BROKEN_PEERS = {
    "fastsafetensors": "import os; os._exit(7)",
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


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if not (find_spec("torch") and find_spec("safetensors")):
        pytest.skip("the benchmark needs PyTorch and safetensors")
    folder = tmp_path_factory.mktemp("models")
    for name, source in BROKEN_PEERS.items():
        (folder / f"{name}.py").write_text(source)
    paths = [folder, BUILD / "python", *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, ROOT / "benchmarks/models/run.py", "--device=cpu", "--scale=0.0005"]
    command += [f"--folder={folder}", f"--tmpfs={folder}", f"--json={folder / 'results.json'}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    subprocess.run(command, env=environment, check=True, timeout=180)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(
    ("table", "count"), [("warm", 8), ("tmpfs", 6), ("small", 1), ("counts", 2), ("disk", 2)]
)
def test_every_ratio_is_measured(results, table, count):
    ratios = {name: entry["ratio"] for name, entry in results[table].items() if "ratio" in entry}
    assert len(ratios) == count
    # At this size, memory may not grow at all.
    assert all(ratio for name, ratio in ratios.items() if "memory" not in name)


def test_a_ratio_compares_with_the_best_setting(results):
    warm = results["warm"]
    best = max(warm[f"safetensors {backend}"]["speed"] for backend in ("mmap", "pread"))
    ratio = warm["headrace"]["speed"] / best
    assert warm["load / safetensors"] == {"ratio": ratio, "target": ">= 10", "met": ratio >= 10}


@pytest.mark.parametrize(
    ("peer", "reason"),
    [("fastsafetensors", "exit code 7"), ("instanttensor", "no such"), ("runai", "wrong bytes")],
)
def test_a_broken_peer_is_reported_with_the_reason(results, peer, reason):
    entries = [entry for name, entry in results["warm"].items() if name.startswith(peer)]
    assert entries
    assert all(reason in entry["failed"] for entry in entries)
