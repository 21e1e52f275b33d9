"""The examples that feed CUDA's libraries. Each checks its own answer, and says where it ran."""

import runpy
from pathlib import Path

import pytest
from machine import HAS_REAL_GPU

EXAMPLES = Path(__file__).parents[2] / "examples" / "libraries"
THROUGH_CUPY = ["cufft_filter", "cusparse_product", "cusolver_least_squares"]


@pytest.fixture
def place_of(folder, capsys, monkeypatch):
    if not HAS_REAL_GPU:
        monkeypatch.setattr("headrace.gpu_count", lambda: 0)  # The fake runs no library.

    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](folder)
        place, _, verdict = capsys.readouterr().out.partition(": ")
        assert verdict.endswith("are right\n")
        return place

    return run


@pytest.mark.real_gpu("cupy")
@pytest.mark.parametrize("name", THROUGH_CUPY)
def test_a_cuda_library_gives_the_right_answer(place_of, name):
    assert place_of(name) == "cupy"


@pytest.mark.parametrize("name", THROUGH_CUPY)
def test_its_stand_in_on_the_host_does_too(place_of, name, monkeypatch):
    monkeypatch.setattr("headrace.gpu_count", lambda: 0)
    assert place_of(name) == "numpy"


@pytest.mark.real_gpu
def test_training_on_shuffled_batches_learns_the_weights_on_a_gpu(place_of):
    assert place_of("torch_training") == "cuda:0"


def test_training_learns_them_on_the_host(place_of, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert place_of("torch_training") == "cpu"


def test_chunks_become_data_frames(place_of):
    assert place_of("cudf_groups") in {"cudf", "pandas"}


def test_chunks_are_an_external_source_for_dali(place_of):
    assert place_of("dali_pipeline") in {"gpu", "cpu"}
