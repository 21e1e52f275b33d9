"""`prefetch` and `get_tensor_meta`. The original's `get_slice` and the header give the values."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from machine import GPU
from places import to_numpy
from references import assert_same

import headrace as hr
from headrace.safetensors import PrefetchLoader, SafetensorError, TensorMeta, _prefetch, safe_open

TENSORS = {
    "grid": torch.arange(12.0).view(4, 3),
    "bytes": torch.arange(5, dtype=torch.uint8),
    "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
    "empty": torch.zeros(0, 2),
}
PLACES = pytest.mark.parametrize(
    ("framework", "place"),
    [
        ("pt", "cpu"),
        pytest.param("headrace", GPU, marks=pytest.mark.gpu),
        pytest.param("pt", GPU, marks=pytest.mark.real_gpu),
    ],
)


@pytest.fixture
def path(folder):
    safetensors.torch.save_file(TENSORS, folder / "m.safetensors")
    return folder / "m.safetensors"


def test_a_tensors_meta_is_its_entry_in_the_header(path):
    data = path.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    with safe_open(path, "pt") as file:
        for name, it in header.items():
            expected = TensorMeta(it["dtype"], it["shape"], tuple(it["data_offsets"]))
            assert file.get_tensor_meta(name) == expected
        with pytest.raises(SafetensorError, match="absent"):
            file.get_tensor_meta("absent")


@PLACES
def test_each_tensor_is_handed_out_once_even_after_the_file_is_closed(
    path, framework, place, monkeypatch
):
    monkeypatch.setattr(_prefetch, "_BATCH_BYTES", 1024)
    with safe_open(path, framework) as file:
        loader = file.prefetch(device=place, threads=2)
    assert isinstance(loader, PrefetchLoader)
    tensors = {"grid": loader.take("grid")}
    rest = dict(loader)
    assert rest.keys() == TENSORS.keys() - {"grid"}
    for name, tensor in (tensors | rest).items():
        assert str(tensor.device) == place
        assert_same(to_numpy(tensor), to_numpy(TENSORS[name]))
    assert loader.names() == safetensors.safe_open(path, "pt").offset_keys()
    assert (len(loader), list(loader)) == (4, [])
    with pytest.raises(SafetensorError, match="already delivered"):
        loader.take("grid")


@PLACES
@pytest.mark.parametrize("rows", [np.s_[1:3], np.s_[-4:4:1], np.s_[4:], np.s_[3:1]])
def test_a_plan_chooses_tensors_and_rows(path, framework, place, rows):
    plan = {"bytes": None, "grid": rows}
    with safe_open(path, framework, place) as file, file.prefetch(plan) as loader:
        assert loader.names() == ["grid", "bytes"]
        assert_same(to_numpy(loader.take("grid")), TENSORS["grid"][rows].numpy())
        with pytest.raises(SafetensorError, match="not in the prefetch plan"):
            loader.take("scalar")
    with pytest.raises(SafetensorError, match="closed"):
        loader.take("bytes")


@pytest.mark.parametrize(
    ("plan", "error", "words"),
    [
        ({}, SafetensorError, "no tensors"),
        ({"absent": None}, SafetensorError, "absent"),
        ({1: None}, SafetensorError, "names"),
        ({"grid": 1}, SafetensorError, "None, or a slice"),
        ({"grid": np.s_[::2]}, SafetensorError, "step of 1"),
        ({"grid": np.s_[:5]}, SafetensorError, "out of range for 4 rows"),
        ({"grid": np.s_[-5:]}, SafetensorError, "out of range for 4 rows"),
        ({"grid": slice("a", 2)}, SafetensorError, "integers"),
        ({"scalar": np.s_[:1]}, SafetensorError, "0-d"),
        (["grid"], TypeError, "a dict"),
    ],
)
def test_the_plans_that_the_original_refuses_are_refused(path, plan, error, words):
    with safe_open(path, "pt") as file, pytest.raises(error, match=words):
        file.prefetch(plan)


def test_threads_share_the_tensors_out(path):
    with safe_open(path, "pt").prefetch() as loader, ThreadPoolExecutor(3) as pool:
        taken = [name for share in pool.map(dict, [loader] * 3) for name in share]
    assert sorted(taken) == sorted(TENSORS)


def test_closing_frees_what_was_not_taken(path):
    loader = safe_open(path, "numpy").prefetch({"grid": None, "bytes": None})
    grid = loader.take("grid")
    untaken = weakref.ref(loader._untaken["bytes"][0])
    loader.close()
    gc.collect()
    assert untaken() is None
    assert_same(grid, TENSORS["grid"].numpy())


def test_damage_is_raised_when_the_tensor_is_taken(folder):
    path = folder / "m.safetensors"
    hr.save({"w": np.zeros(8, "uint8")}, path)
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with safe_open(path, "pt").prefetch() as loader, pytest.raises(SafetensorError) as caught:
        loader.take("w")
    assert isinstance(caught.value, hr.ChecksumError)
