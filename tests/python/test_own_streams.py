"""`hr.Stream`, `hr.Event` and `hr.gpus`, which need no framework."""

import contextlib
import ctypes
import threading
import time
import weakref

import numpy as np
import pytest
import streams
from kernel_sources import TEST_KERNELS
from machine import DRIVER, GPU

import headrace as hr

pytestmark = pytest.mark.gpu

VALUES = np.arange(1000, dtype=np.int32)
TICKS = 30_000_000
AT_LEAST = TICKS / 3.5e9  # No GPU's clock is faster.


@pytest.fixture(scope="module")
def module():
    return hr.Module(TEST_KERNELS)


@pytest.fixture(scope="module")
def add(module):
    kernel = module.kernel("add")
    kernel(hr.empty(1, "int32"), 0, 1, threads=1)  # A first launch may wait for every stream.
    return lambda array, amount, stream: kernel(
        array, amount, array.size, threads=array.size, stream=stream
    )


def pinned(values):
    array = hr.empty(values.shape, values.dtype, memory="pinned")
    array.numpy()[...] = values
    return array


@contextlib.contextmanager
def held(stream, seconds=10):
    """Holds the stream's later work until the end of the block, or that time."""
    event = hr.Event()
    with streams.Stream() as gate, gate.held(seconds):
        stream.wait(event.record(gate))
        yield gate


def test_copies_and_a_kernel_are_queued_without_a_wait(add):
    stream, array = hr.Stream(), hr.empty(1000, "int32")
    source, result = pinned(VALUES), pinned(0 * VALUES)
    seen = result.numpy()
    with held(stream) as gate:
        for _ in range(2):
            stream.copy(array, source)
            add(array, 5, stream)
            stream.copy(result, array)
        assert (gate.is_held, stream.done(), seen.any()) == (True, False, False)
    stream.synchronize()
    assert stream.done()
    assert np.array_equal(seen, VALUES + 5)


@pytest.mark.fake_gpu  # A real GPU may put several streams into one hardware queue.
def test_streams_do_not_wait_for_each_other_or_the_default_stream(add):
    slow, fast = hr.Stream(), hr.Stream()
    arrays = [hr.to_device(VALUES) for _ in range(3)]
    with held(slow) as gate:
        for array, stream in zip(arrays, (slow, fast, None), strict=True):
            add(array, 1, stream)
        assert [array.numpy()[0] for array in arrays[1:]] == [1, 1]
        assert gate.is_held


def test_slices_of_pinned_memory_go_through_several_streams(add):
    source, result = (pinned(VALUES.reshape(10, 100)).numpy() for _ in range(2))
    lanes = [(hr.Stream(), hr.empty(100, "int32")) for _ in range(3)]
    for row in range(10):
        stream, buffer = lanes[row % 3]
        stream.copy(buffer, source[row])
        add(buffer, row, stream)
        stream.copy(result[row], buffer)
    for stream, _ in lanes:
        stream.synchronize()
    assert np.array_equal(result, source + np.arange(10)[:, None])


@pytest.mark.parametrize(
    "read",
    [
        hr.Array.numpy,
        np.asarray,
        np.from_dlpack,
        lambda array: np.frombuffer(array, np.int32),
        lambda array: np.frombuffer(array.tobytes(), np.int32),
        lambda array: hr.to_device(array).numpy(),
    ],
)
def test_a_pinned_array_waits_for_the_copy_into_it(read):
    stream, array, result = hr.Stream(), hr.to_device(VALUES), pinned(0 * VALUES)
    with held(stream, seconds=0.03):
        stream.copy(result, array)
        assert np.array_equal(read(result), VALUES)


def test_work_on_an_array_follows_its_last_use_on_another_stream(add):
    first, second = hr.Stream(), hr.Stream()
    source, array, result = pinned(VALUES), hr.to_device(0 * VALUES), pinned(0 * VALUES)
    with held(first, seconds=0.03):
        first.copy(array, source)
        add(array, 1, second)
        first.copy(result, array)
        assert np.array_equal(result.numpy(), VALUES + 1)


def test_a_copy_keeps_its_memory_alive_and_no_longer():
    stream, array, source = hr.Stream(), hr.empty(1000, "int32"), pinned(VALUES).numpy()
    alive = weakref.ref(source)
    with held(stream):
        stream.copy(array, source)
        del source
        assert not stream.done()
        assert alive() is not None
    stream.synchronize()
    assert alive() is None
    assert np.array_equal(array.numpy(), VALUES)


@pytest.mark.parametrize("as_given", [lambda array: array, np.asarray], ids=["array", "view"])
def test_a_dropped_stream_finishes_its_work_with_memory_that_was_dropped_too(add, as_given):
    stream, array, source = hr.Stream(), hr.to_device(0 * VALUES), as_given(pinned(VALUES))
    with held(weakref.proxy(stream), seconds=0.03):
        stream.copy(array, source)
        add(array, 1, stream)
        del source, stream
        assert np.array_equal(array.numpy(), VALUES + 1)


def test_the_handle_of_a_dropped_stream_stays_valid_and_is_reused_once_idle(add):
    stream, array = hr.Stream(), hr.to_device(VALUES)
    handle = stream.handle
    with held(weakref.proxy(stream)):
        del stream
        add(array, 1, handle)
        assert handle not in {hr.Stream().handle for _ in range(50)}
    assert np.array_equal(array.numpy(), VALUES + 1)
    handles = {hr.Stream().handle for _ in range(200)}
    assert handle in handles
    assert len(handles) < 50


def test_threads_share_a_stream():
    stream, array = hr.Stream(), hr.to_device(VALUES)
    results = pinned(np.zeros((4, 20, 1000), np.int32)).numpy()

    def fill(rows):
        for row in rows:
            stream.copy(row, array)
            stream.done()

    threads = [threading.Thread(target=fill, args=(rows,)) for rows in results]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stream.synchronize()
    assert (results == VALUES).all()


def by_copy(array, _, stream):
    result = np.zeros_like(VALUES)
    hr.copy(result, array, stream=stream)
    return result


def by_write(array, folder, stream):
    with hr.File(folder / "out.bin", "w") as file:
        file.write(array, stream=stream)
    return np.fromfile(folder / "out.bin", np.int32)


def by_save(array, folder, stream):
    hr.save({"x": array}, folder / "out.safetensors", stream=stream)
    return hr.load(folder / "out.safetensors", device=GPU, stream=stream)["x"].numpy()


def by_writer(array, folder, stream):
    with hr.Writer(folder / "out.npy") as writer:
        writer.append(array, stream=stream)
    return np.load(folder / "out.npy")


class Foreign:
    """An array's memory, about whose uses Headrace knows nothing."""

    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__
        self.array = array


@pytest.mark.parametrize("move", [by_copy, by_write, by_save, by_writer])
def test_a_transfer_follows_the_work_on_the_stream(move, folder):
    stream, source, array = hr.Stream(), pinned(VALUES), Foreign(hr.to_device(0 * VALUES))
    with held(stream, seconds=0.05):
        stream.copy(array, source)
        assert np.array_equal(move(array, folder, stream), VALUES)


def test_a_kernel_follows_a_read_that_is_queued_on_a_stream_that_is_gone(add, folder):
    VALUES.tofile(folder / "in.bin")
    stream, array = hr.Stream(), hr.to_device(0 * VALUES)
    with hr.File(folder / "in.bin") as file:
        transfer = file.read_async(array, stream=stream, enqueue=True)
        add(array, 2, stream)
        del stream
        transfer.wait()
    assert np.array_equal(array.numpy(), VALUES + 2)


def test_timeit_times_the_stream(module):
    stream, spin = hr.Stream(), module.kernel("spin")
    timings = hr.timeit(
        lambda: spin(TICKS, threads=1, stream=stream), warmup=1, repeats=1, stream=stream
    )
    assert timings.seconds > AT_LEAST


@pytest.mark.parametrize(
    ("pair", "words"),
    [
        (lambda gpu: (gpu, VALUES), "source is ordinary host memory.*pinned"),
        (lambda gpu: (hr.empty(1000, "int32", device="cpu"), gpu), "destination is ordinary"),
        (lambda gpu: (gpu, pinned(np.float32(VALUES))), "int32.*float32"),
        (lambda gpu: (gpu, hr.empty(3, "uint8")), "4000 bytes.* 3"),
        (lambda gpu: (hr.empty(4001, "uint8"), gpu), "4001 bytes.* 4000"),
        (lambda gpu: (gpu, pinned(VALUES).numpy()[::-1]), "contiguous"),
        (lambda gpu: (gpu, gpu), "overlaps"),
        (lambda gpu: (gpu, [1, 2]), "source must be"),
    ],
)
def test_a_copy_that_cannot_be_queued_is_refused(pair, words):
    with pytest.raises(hr.Error, match=words):
        hr.Stream().copy(*pair(hr.to_device(VALUES)))


def test_empty_arrays_are_no_work():
    stream = hr.Stream()
    stream.copy(hr.empty(0), hr.empty(0, memory="pinned"))
    stream.prefetch(hr.empty(0, memory="managed"))
    stream.synchronize()
    assert stream.done()


def test_numpy_shares_managed_memory_after_its_kernels(add):
    stream, array = hr.Stream(), hr.empty(1000, "int32", memory="managed")
    np.asarray(array)[:] = VALUES
    copy = array.numpy()
    stream.prefetch(array)
    with held(stream, seconds=0.03):
        add(array, 3, stream)
        assert np.array_equal(np.asarray(array), VALUES + 3)
    stream.prefetch(array, to_host=True)
    assert np.array_equal(np.asarray(array), VALUES + 3)
    assert np.array_equal(copy, VALUES)


@pytest.mark.fake_gpu
def test_a_prefetch_goes_where_it_is_told():
    control = (ctypes.c_void_p * 7).in_dll(DRIVER, "headrace_fake_control")
    calls = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p)(control[5])

    def counts():
        return np.array([calls(b"prefetch to a GPU"), calls(b"prefetch to the host")])

    stream, array, before = hr.Stream(), hr.empty(4, memory="managed"), counts()
    stream.prefetch(array)
    assert list(counts() - before) == [1, 0]
    stream.prefetch(array, to_host=True)
    assert list(counts() - before) == [1, 1]


def test_an_event_tells_when_the_work_before_it_is_done():
    stream, other, event = hr.Stream(), hr.Stream(), hr.Event()
    assert event.done()
    with held(stream) as gate:
        other.wait(event.record(stream))
        assert (event.done(), other.done()) == (False, False)
        gate.release()
        event.synchronize()
        assert event.done()


@pytest.mark.parametrize("make_stream", [hr.Stream, lambda: None])
def test_events_time_a_kernel_in_seconds(module, make_stream):
    stream, spin, began = make_stream(), module.kernel("spin"), time.perf_counter()
    start = hr.Event().record(stream)
    spin(TICKS, threads=1, stream=stream)
    seconds = start.elapsed(hr.Event().record(stream))
    assert AT_LEAST < seconds < 1.01 * (time.perf_counter() - began)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: hr.Stream("cpu"), hr.ArgumentError, "stream needs a GPU"),
        (lambda: hr.Event("cpu"), hr.ArgumentError, "event needs a GPU"),
        (lambda: hr.Stream("cuda:63"), hr.NoDeviceError, "cuda:63"),
        (lambda: hr.Event().elapsed(hr.Event().record()), hr.ArgumentError, "start has not been"),
        (lambda: hr.Event().record().elapsed(hr.Event()), hr.ArgumentError, "end has not been"),
        (lambda: hr.Event().elapsed(1.0), hr.ArgumentTypeError, "hr.Event, not float"),
        (lambda: hr.Event().record("fast"), hr.ArgumentTypeError, "stream"),
        (lambda: hr.Stream().wait(hr.Stream()), hr.ArgumentTypeError, "hr.Event, not Stream"),
        (lambda: hr.Stream().prefetch(hr.empty(1)), hr.ArgumentError, "device memory.*managed"),
        (lambda: hr.Stream().prefetch(VALUES), hr.ArgumentTypeError, "hr.Array, not ndarray"),
    ],
)
def test_a_mistake_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.fake_gpu
def test_streams_and_events_keep_to_their_gpu(add):
    stream, event = hr.Stream("cuda:1"), hr.Event(1)
    assert stream.device == event.device == "cuda:1"
    with pytest.raises(hr.ArgumentError, match="stream is on cuda:1"):
        add(hr.to_device(VALUES), 1, stream)
    with pytest.raises(hr.ArgumentError, match="source is on cuda:0"):
        stream.copy(pinned(VALUES), hr.to_device(VALUES))
    with pytest.raises(hr.ArgumentError, match="event of cuda:0 on a stream of cuda:1"):
        hr.Event().record(stream)
    with pytest.raises(hr.ArgumentError, match="own clock"):
        hr.Event().record().elapsed(event.record())


@pytest.mark.fake_gpu
def test_a_pinned_array_passes_from_one_gpu_to_another():
    first, second = hr.Stream(), hr.Stream("cuda:1")
    source, relay, result = hr.to_device(VALUES), pinned(0 * VALUES), hr.to_device(0 * VALUES, 1)
    with held(first, seconds=0.03):
        first.copy(relay, source)
        second.copy(result, relay)
        assert np.array_equal(result.numpy(), VALUES)


@pytest.mark.real_gpu("cupy", "torch")
def test_frameworks_take_the_stream_and_events_follow_theirs():
    import cupy
    import torch

    stream, event = hr.Stream(), hr.Event()
    theirs = cupy.cuda.Stream.from_external(stream), torch.cuda.ExternalStream(stream.handle)
    assert theirs[0].ptr == stream.handle
    for current in (theirs[0], torch.cuda.stream(theirs[1])):
        with current:
            event.record()  # A framework may start up here, and wait for every stream.
            with held(stream):
                assert not event.record().done()
    source, tensor = torch.from_numpy(VALUES).pin_memory(), torch.from_numpy(0 * VALUES).to(GPU)
    torch.cuda.synchronize()
    stream.copy(tensor, source)
    with torch.cuda.stream(theirs[1]):
        assert np.array_equal(tensor.cpu().numpy(), VALUES)


@pytest.mark.fake_gpu
def test_gpus_describes_each_gpu():
    # NVIDIA's data sheet gives 1,555 GB/s for the A100, whose clock and bus the mock has.
    described = ("Fake GPU", 1 << 30, 108, pytest.approx(1555e9, rel=1e-3))
    assert hr.gpus() == [hr.GpuInfo(f"cuda:{gpu}", *described) for gpu in range(4)]


@pytest.mark.real_gpu("torch")
def test_gpus_agrees_with_pytorch():
    import torch

    ours, theirs = hr.gpus()[0], torch.cuda.get_device_properties(0)
    assert (ours.name, ours.memory) == (theirs.name, theirs.total_memory)
    assert ours.multiprocessors == theirs.multi_processor_count
    assert 1e10 < ours.bandwidth < 1e14
