"""The cached pages that an offloaded model keeps pinned. Without PyTorch, the mock serves."""

import ctypes
import gc
from pathlib import Path

import numpy as np
import pytest
from machine import DRIVER, GPU, MIB

import headrace as hr

pytestmark = pytest.mark.gpu

SIZES = {"a": 3 * MIB + 4, "b": 12, "c": 68 * MIB, "d": 5 * MIB, "e": 0}
OUT_OF_MEMORY = 2


@pytest.fixture(scope="module")
def arrays():
    values = np.random.default_rng(0).standard_normal(MIB // 4 + 1, np.float32)
    return {name: np.resize(values, size // 4) + ord(name) for name, size in SIZES.items()}


@pytest.fixture
def model(arrays, folder, request):
    hr.save(arrays, folder, compress=getattr(request, "param", False), max_shard_size="72MiB")
    return hr.Model(folder, engine=hr.Engine())


def pin(model, names):
    return model._open().pin(list(names), 0)


def routes_of(model, arrays, names, **options):
    pending = model.load_async(names=list(names), device=GPU, **options)
    for name, tensor in pending.wait().items():
        assert np.array_equal(tensor.numpy(), arrays[name].astype(tensor.dtype))
    return set(pending.transfer.wait().routes)


def mock(index, *signature):
    control = (ctypes.c_void_p * 7).in_dll(DRIVER, "headrace_fake_control")
    return ctypes.CFUNCTYPE(*signature)(control[index])


@pytest.mark.parametrize("model", [False, True], indirect=True)
def test_loads_take_pinned_pages_if_all_that_they_read_is_pinned(model, arrays):
    stored = {name: it.compressed_bytes or it.nbytes for name, it in model.tensors.items()}
    assert pin(model, "ad") == pytest.approx(stored["a"] + stored["d"], rel=0.01)
    assert routes_of(model, arrays, "da") == {"pinned"}
    assert "pinned" not in routes_of(model, arrays, "ab")
    assert pin(model, "abcde") == pytest.approx(stored["c"], rel=0.01)
    assert pin(model, "abcde") == 0
    pending = [model.load_async(names=list(names), device=GPU) for names in ("abcde", "b", "da")]
    for load in pending:
        assert all(np.array_equal(it.numpy(), arrays[name]) for name, it in load.wait().items())
        report = load.transfer.wait()
        assert report.routes == {"pinned": report.cached_bytes}
        assert report.verified_bytes == report.bytes


def test_a_cast_or_a_bypass_takes_another_route(model, arrays):
    pin(model, "a")
    assert routes_of(model, arrays, "a", dtype="float16") == {"staged"}
    assert routes_of(model, arrays, "a", cache="bypass") == {"staged"}


def test_a_change_of_a_pinned_file_is_noticed(model):
    pin(model, "a")
    with Path(model.tensors["a"].file).open("r+b") as file:
        file.truncate(MIB)
    with pytest.raises(hr.FileChangedError):
        model.load(names=["a"], device=GPU)


@pytest.mark.fake_gpu
def test_pages_are_pinned_once_and_let_go_with_the_model(model, arrays):
    calls = mock(5, ctypes.c_long, ctypes.c_char_p)
    pin(model, "ab")
    routes_of(model, arrays, "ab")
    gc.collect()
    pins, unpins = calls(b"cuMemHostRegister"), calls(b"cuMemHostUnregister")
    routes_of(model, arrays, "ab")
    assert (calls(b"cuMemHostRegister"), calls(b"cuMemHostUnregister")) == (pins, unpins)
    model.close()
    assert calls(b"cuMemHostUnregister") > unpins


@pytest.mark.fake_gpu
def test_a_refused_pin_or_a_failed_copy_leaves_the_model_usable(model, arrays):
    fail_once = mock(2, None, ctypes.c_char_p, ctypes.c_long, ctypes.c_int)
    fail_once(b"cuMemHostRegister", 0, OUT_OF_MEMORY)
    with pytest.raises(hr.OutOfMemoryError, match="pin the file's pages"):
        pin(model, "a")
    assert routes_of(model, arrays, "a") == {"staged"}
    pin(model, "ad")
    fail_once(b"cuMemcpyAsync", 1, OUT_OF_MEMORY)
    with pytest.raises(hr.OutOfMemoryError, match="copy to the GPU"):
        routes_of(model, arrays, "ad")
    assert routes_of(model, arrays, "ad") == {"pinned"}
