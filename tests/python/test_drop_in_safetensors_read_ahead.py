"""What a loop over `get_tensor` reads, and when."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from machine import GPU
from places import NATIVE, NUMPY, TORCH, to_numpy
from references import entry, raw_safetensors

import headrace as hr
from headrace._models.loader import Loader
from headrace.safetensors import SafetensorError, safe_open
from headrace.safetensors._read_ahead import Forecast

SIZE = 4096
# The two types make the order of the file differ from that of the names.
ARRAYS = {
    f"t{i:03}": np.full(SIZE // (2, 4)[i % 2], i, ("int16", "int32")[i % 2]) for i in range(200)
}
NAMES = list(ARRAYS)


@pytest.fixture
def path(folder):
    safetensors.numpy.save_file(ARRAYS, folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.fixture(params=NATIVE + NUMPY + TORCH)
def file(request, path):
    framework, device = request.param
    with safe_open(path, framework or "headrace", device, backend="pread") as file:
        yield file


def check(file, names):
    for name in names:
        assert np.array_equal(to_numpy(file.get_tensor(name)), ARRAYS[name])


@pytest.mark.parametrize("order", ["keys", "offset_keys"])
def test_a_loop_reads_each_byte_once_in_few_transfers(file, order):
    with hr.record() as reports:
        check(file, getattr(file, order)())
    assert sum(report.bytes for report in reports) == SIZE * len(ARRAYS)
    assert len(reports) < len(ARRAYS) / 4


def test_single_tensors_and_slices_read_nothing_more(file):
    with hr.record() as reports:
        check(file, ["t007", "t008", "t100", "t003", "t003"])
        for name in NAMES[:20]:
            assert to_numpy(file.get_slice(name)[:8]).tolist() == ARRAYS[name][:8].tolist()
    assert sum(report.bytes for report in reports) == 5 * SIZE + 10 * 8 * (2 + 4)


def test_threads_share_a_file(file):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: check(file, [name]), NAMES))
        list(pool.map(lambda first: check(file, NAMES[first : first + 30]), range(4)))


def test_each_tensor_is_the_callers_alone(path):
    with safe_open(path, "numpy") as file:
        for name in NAMES[:50]:
            tensor = file.get_tensor(name)
            tensor[:] = -1
            reference = weakref.ref(tensor)
            del tensor
            assert reference() is None
        check(file, NAMES[49::-1])


@given(
    sizes=st.lists(st.integers(512, 5000), min_size=1, max_size=40),
    steps=st.lists(st.sampled_from([1] * 8 + [0, 2, -1, 7]), max_size=80),
    limit=st.integers(0, 20_000),
)
def test_what_is_ahead_stays_within_the_limit_and_what_was_taken(sizes, steps, limit):
    by_name = dict(zip(NAMES, sizes, strict=False))
    forecast, ahead, taken, position = Forecast(by_name, limit), set(), 0, 0
    for step in steps:
        position = (position + step) % len(sizes)
        if not forecast.note(NAMES[position]):
            ahead, taken = set(), 0
        ahead.discard(NAMES[position])
        taken += sizes[position]
        while batch := forecast.next_batch():
            assert ahead.isdisjoint(batch)
            ahead.update(batch)
        assert sum(by_name[name] for name in ahead) <= min(limit, taken)


def test_a_neighbour_that_cannot_load_fails_only_its_own_call(folder):
    header = {name: entry("U8", [3], 3 * i, 3 * i + 3) for i, name in enumerate(NAMES[:40])}
    header["t030"] |= {"dtype": "F6_E2M3", "shape": [4]}
    (folder / "odd").write_bytes(raw_safetensors(header, bytes(range(120))))
    file = safe_open(folder / "odd", "numpy")
    for i, name in enumerate(header):
        if name == "t030":
            with pytest.raises(SafetensorError, match=name):
                file.get_tensor(name)
        else:
            assert file.get_tensor(name)[0] == 3 * i


def test_a_loop_goes_on_with_memory_for_only_two_tensors(path, monkeypatch):
    start, made = Loader.start, []

    def start_if_it_fits(loader, model, wanted):
        if len(wanted) + sum(reference() is not None for reference in made) > 2:
            raise MemoryError
        tensors, transfer = start(loader, model, wanted)
        made.extend(map(weakref.ref, tensors))
        return tensors, transfer

    monkeypatch.setattr(Loader, "start", start_if_it_fits)
    check(safe_open(path, "numpy"), NAMES)


def test_a_tensor_read_ahead_in_inference_mode_is_not_handed_out_after_it(path):
    file = safe_open(path, "pt", backend="pread")
    with torch.inference_mode():
        check(file, NAMES[:10])
    assert not file.get_tensor(NAMES[10]).is_inference()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_continues_the_loop(path):
    file = safe_open(path, "numpy")
    check(file, NAMES[:50])
    if (child := os.fork()) == 0:
        status = 1
        try:
            check(file, NAMES[50:])
            status = 0
        finally:
            os._exit(status)
    check(file, NAMES[50:])
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.real_gpu
def test_closing_frees_what_was_read_ahead(path):
    before = torch.cuda.memory_allocated(GPU)
    with safe_open(path, "pt", GPU) as file:
        check(file, NAMES[:50])
        assert torch.cuda.memory_allocated(GPU) > before
    assert torch.cuda.memory_allocated(GPU) == before


@pytest.mark.real_gpu
def test_a_tensor_comes_from_the_pool_of_the_callers_stream(path):
    file, stream = safe_open(path, "pt", GPU), torch.cuda.Stream(GPU)
    check(file, NAMES[:10])
    with torch.cuda.stream(stream):
        tensor = file.get_tensor(NAMES[10])
    segments = torch.cuda.memory_snapshot()
    (home,) = (s for s in segments if 0 <= tensor.data_ptr() - s["address"] < s["total_size"])
    assert home["stream"] == stream.cuda_stream
