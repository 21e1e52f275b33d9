"""Only lower bounds are asserted of times: a busy machine makes all of them longer."""

import sys
import time
import types

import numpy as np
import pytest
from kernel_sources import TEST_KERNELS
from machine import IS_FAKE
from processes import run_python
from streams import Stream

import headrace as hr
from headrace._memory.frameworks.cupy import CuPy

TICKS = 30_000_000
AT_LEAST = TICKS / 3.5e9  # No GPU's clock is faster.


@pytest.fixture(scope="module")
def module():
    return hr.Module(TEST_KERNELS)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["default", "named", "unnamed", "both", "blocking"])
def test_the_launch_is_never_taken_for_the_work(module, way):
    spin, add, host = module.kernel("spin"), module.kernel("add"), np.int32([0])
    with Stream() as side:

        def work():
            spin(TICKS, threads=1, stream=None if way in ("default", "blocking") else side)
            if way == "both":
                spin(TICKS // 100, threads=1)
            if way == "blocking":
                add(hr.InOut(host), 1, 1, threads=1)

        timings = hr.timeit(work, warmup=1, repeats=3, stream=side if way == "named" else None)
    assert len(timings.samples) == 3
    assert min(timings.first_call_seconds, timings.seconds) > AT_LEAST
    assert timings.seconds == sorted(timings.samples)[1]
    # The fake runs one stream at a time, so a pair of events may enclose the other stream's kernel.
    if not (IS_FAKE and way == "both"):
        assert min(timings.samples) > AT_LEAST
        assert not timings.by_events or way in ("default", "named")


@pytest.mark.real_gpu
def test_events_time_a_kernel_apart_from_its_launch(module):
    spin = module.kernel("spin")
    for ticks in (20_000, TICKS):
        timings = hr.timeit(lambda ticks=ticks: spin(ticks, threads=1), repeats=5)
        assert timings.by_events, timings
        assert timings.seconds > ticks / 3.5e9
    assert timings.launch_seconds < timings.seconds


@pytest.mark.real_gpu("torch")
def test_pytorchs_current_stream_is_the_one_timed():
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        timings = hr.timeit(lambda: torch.cuda._sleep(TICKS), repeats=3)
    assert timings.by_events
    assert timings.seconds > AT_LEAST


@pytest.mark.fake_gpu
def test_work_on_another_gpu_is_waited_for(module):
    spin = hr.Module(TEST_KERNELS, device="cuda:1").kernel("spin")
    assert hr.timeit(lambda: spin(TICKS, threads=1), warmup=1, repeats=1).seconds > AT_LEAST


@pytest.mark.gpu
def test_a_cupy_that_cannot_use_the_driver_is_passed_over(module, monkeypatch):
    def fail():
        raise RuntimeError("cudaErrorInsufficientDriver")

    runtime = types.SimpleNamespace(getDevice=fail, CUDARuntimeError=RuntimeError)
    with monkeypatch.context() as patch:
        cuda = types.SimpleNamespace(runtime=runtime)
        patch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
        broken = CuPy()
    monkeypatch.setattr(hr._compute.timeit, "imported_frameworks", lambda: [broken])
    spin = module.kernel("spin")
    assert hr.timeit(lambda: spin(TICKS, threads=1), warmup=1, repeats=1).seconds > AT_LEAST


def test_work_on_the_host_is_timed_by_its_clock():
    calls = []
    timings = hr.timeit(lambda: (calls.append(1), time.sleep(0.005)), warmup=2, repeats=4)
    assert (timings.by_events, len(timings.samples)) == (False, 4)
    assert len(calls) >= 1 + 2 + 4
    assert min(timings.samples) >= 0.005
    low, high = np.quantile(timings.samples, [0.25, 0.75])
    assert timings.noise == pytest.approx((high - low) / timings.seconds)
    assert "by the host's clock" in str(timings)


@pytest.mark.gpu
def test_short_work_on_the_host_is_never_timed_by_an_idle_gpus_events():
    hr.empty(1)
    assert not any(hr.timeit(lambda: sum(range(500)), repeats=5).by_events for _ in range(30))


@pytest.mark.fake_gpu
def test_timing_the_host_starts_no_gpu():
    code = """
        import ctypes
        hr.timeit(lambda: None, repeats=1)
        print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
    """
    assert run_python(code) == ["3"]  # CUDA_ERROR_NOT_INITIALIZED


@pytest.mark.gpu
@pytest.mark.parametrize("failing_call", [1, 2, 3])
def test_an_error_of_the_work_leaves_no_stream_held(module, failing_call):
    calls = []

    def work():
        calls.append(module.kernel("spin")(TICKS // 10, threads=1))
        if len(calls) == failing_call:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hr.timeit(work, warmup=1)
    assert hr.to_device(np.int32([1])).numpy()[0] == 1


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="must be a function"):
        hr.timeit(np.ones(3))
    with pytest.raises(ValueError, match="repeats is 0"):
        hr.timeit(print, repeats=0)
