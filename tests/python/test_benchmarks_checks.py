"""A benchmark fails if its contender gives wrong bytes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from benchmark_runs import run
from benchmark_tables import SCALE, model_bytes, sizes

import headrace as hr

pytest_plugins = ["benchmark_runs"]
pytestmark = pytest.mark.slow


def test_the_other_build_is_the_one_that_runs_and_its_bytes_are_checked(tmp_path):
    (tmp_path / "python/headrace").mkdir(parents=True)
    (tmp_path / "python/headrace/__init__.py").write_text("""
import contextlib
class File(contextlib.nullcontext):
    def __enter__(self): return self
    def read(self, *_): pass
""")
    process, suites = run(tmp_path, "builds:read", f"--against={tmp_path}")
    table = suites["builds"]["read"]
    assert process.returncode == 1
    assert list(sizes(table)) == ["this build"]
    assert "wrong bytes" in table["the other build"]["failed"]


def damage(path):
    """Inverts the last byte, which holds the sign of the file's last number."""
    content = bytearray(Path(path).read_bytes())
    content[-1] ^= 0xFF
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    ("module", "trial"),
    [
        ("model_trials", lambda it, model: it.load(it.HEADRACE, model, "cpu")),
        ("model_trials", lambda it, model: it.load(it.HEADRACE, model, "cpu", iterate=True)),
        ("model_trials", lambda it, model: it.raw_read(model, "cpu")),
        ("drop_ins", lambda it, model: it.time_cufile_read("headrace.kvikio", model, "cpu")),
        ("model_trials", lambda it, model: it.load_replicas(model, "cpu", ["cpu"] * 2, True)),
        ("drop_ins", lambda it, model: it.time_load_file(it.DROP_IN, model, "cpu")),
        ("drop_ins", lambda it, model: it.time_get_tensor(it.DROP_IN, model, "cpu")),
        ("drop_ins", lambda it, model: it.time_read_on_cpu(it.DROP_IN, model, "cpu")),
    ],
)
def test_a_load_with_one_wrong_byte_is_caught(benchmark, folder, module, trial):
    model = benchmark("harness.synthetic").transformer(folder, 1, 0, SCALE)
    benchmark("suites.drop_ins").create_file(model, "cpu")
    assert trial(benchmark(f"suites.{module}"), model)["bytes"] >= model_bytes(1, 0)
    damage(model.files[0])
    with pytest.raises(ValueError, match="wrong bytes"):
        trial(benchmark(f"suites.{module}"), model)


def test_a_checkpoint_that_sees_the_next_step_is_caught(benchmark, folder, monkeypatch):
    model, save = (
        benchmark("harness.synthetic").transformer(folder / "model", 1, 0, SCALE),
        hr.save_async,
    )

    def save_zeros(tensors, path):
        return save({name: torch.zeros_like(it) for name, it in tensors.items()}, path)

    monkeypatch.setattr(hr, "save_async", save_zeros)
    with pytest.raises(ValueError, match="wrong bytes"):
        benchmark("suites.checkpoints").headrace_pause(model, "cpu")


def test_a_chunk_with_one_wrong_byte_is_caught(benchmark, folder):
    chunks = benchmark("suites.chunks")
    data = chunks.Input(folder / "input.npy", 3, 2, "cpu")
    chunks.create(data)
    assert chunks.stream(data, 1)["bytes"] == 3 * 2 * 4096
    damage(data.path)
    for trial in (lambda: chunks.stream(data, 1), lambda: chunks.whole_read(data)):
        with pytest.raises(ValueError, match="wrong bytes"):
            trial()


def test_a_matmul_of_one_wrong_number_is_caught(benchmark, folder):
    trials = benchmark("suites.matmul_trials")
    a, b = (trials.Matrix(folder / f"{seed}.npy", (8, 8), seed) for seed in (1, 2))
    for matrix in (a, b):
        np.save(matrix.path, matrix.values("cpu").numpy())
    assert trials.into_array(trials.Matmul(a, b, "cpu"))["bytes"] == 2 * 4 * 64
    damage(a.path)
    with pytest.raises(ValueError, match="wrong values"):
        trials.into_array(trials.Matmul(a, b, "cpu"))


def test_a_file_with_one_wrong_byte_is_caught(benchmark, folder):
    transfers = benchmark("suites.transfers")
    data = transfers.RandomFile(folder / "random.bin", 8 * 4096, "cpu")
    transfers.create(data)
    damage(data.path)
    for in_flight in (1, 2):
        with pytest.raises(ValueError, match="wrong bytes"):
            transfers.read_in_parts(data, 4096, in_flight)
    with pytest.raises(ValueError, match="wrong bytes"):
        transfers.gather_rows(data)
