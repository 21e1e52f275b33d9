"""Transfers follow the earlier work on their stream."""

import contextlib

import numpy as np
import pytest
import torch
from machine import GPU, MIB
from places import Place, to_numpy
from references import reference_load, reference_save
from streams import Stream

import headrace as hr

SHAPE = (512, 1024)
STORED, LATE = 1, 7
SLOW_CYCLES = 200_000_000  # About a tenth of a second.


@contextlib.contextmanager
def driver_stream():
    """An `hr.Array` has no current stream, so this one is named."""
    late = hr.to_device(np.full(SHAPE, LATE, np.int32), GPU)
    with Stream() as stream, contextlib.ExitStack() as holds:

        def fill_late(tensor):
            holds.enter_context(stream.held(seconds=0.1))
            stream.copy(tensor, late)

        yield Place(None, GPU), fill_late, stream.synchronize, {"stream": stream}


@contextlib.contextmanager
def torch_stream(is_current=True):
    stream = torch.cuda.Stream()

    def fill_late(tensor):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLOW_CYCLES)
            tensor.fill_(LATE)

    with torch.cuda.stream(stream) if is_current else contextlib.nullcontext():
        options = {} if is_current else {"stream": stream}
        yield Place("torch", GPU), fill_late, torch.cuda.synchronize, options


@contextlib.contextmanager
def cupy_stream(is_current=True):
    place = Place("cupy", GPU)
    stream = place.module.cuda.Stream(non_blocking=True)

    def fill_late(tensor):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(SLOW_CYCLES)
        with stream:
            tensor.fill(LATE)

    with stream if is_current else contextlib.nullcontext():
        yield place, fill_late, torch.cuda.synchronize, {} if is_current else {"stream": stream}


def _case(name, make, mark):
    return pytest.param(make, id=name, marks=mark)


CURRENT = [
    _case("torch", torch_stream, pytest.mark.real_gpu),
    _case("cupy", cupy_stream, pytest.mark.real_gpu("cupy")),
]
NAMED = [
    _case("named torch", lambda: torch_stream(is_current=False), pytest.mark.real_gpu),
    _case("named cupy", lambda: cupy_stream(is_current=False), pytest.mark.real_gpu("cupy")),
]
ALL = [_case("driver", driver_stream, pytest.mark.gpu), *CURRENT, *NAMED]

# A kernel's first launch can wait for the whole GPU, which would hide a missing wait.
ROUNDS = 2


@pytest.fixture
def path(folder):
    return reference_save({"w": np.full(SHAPE, STORED, np.int32)}, folder / "in.safetensors")


def read(path, tensor, options):
    with hr.File(path) as file:
        file.read(tensor, file.size - 2 * MIB, **options)


def load_into(path, tensor, options):
    hr.load(path, into={"w": tensor}, **options)


def write(path, tensor, options):
    with hr.File(path, "r+") as file:
        file.write(tensor, file.size - 2 * MIB, **options)


def save(path, tensor, options):
    hr.save({"w": tensor}, path, **options)


def save_transposed(path, tensor, options):
    hr.save({"w": tensor.T}, path, **options)


def move_behind_a_late_fill(stream, move, path):
    """The tensor's values afterwards."""
    with stream() as (place, fill_late, synchronize, options):
        tensor = place.put(np.zeros(SHAPE, np.int32))
        synchronize()
        fill_late(tensor)
        move(path, tensor, options)
        synchronize()
        return to_numpy(tensor)


@pytest.mark.parametrize("stream", ALL)
@pytest.mark.parametrize("move", [read, load_into])
def test_a_read_lands_after_earlier_work(path, stream, move):
    for _ in range(ROUNDS):
        assert (move_behind_a_late_fill(stream, move, path) == STORED).all()


@pytest.mark.parametrize("stream", ALL)
@pytest.mark.parametrize("move", [write, save])
def test_a_write_takes_the_result_of_earlier_work(path, stream, move):
    for _ in range(ROUNDS):
        move_behind_a_late_fill(stream, move, path)
        assert (reference_load(path)["w"] == LATE).all()


@pytest.mark.parametrize("stream", CURRENT + NAMED)
def test_a_view_is_copied_for_a_save_only_after_earlier_work(path, stream):
    for _ in range(ROUNDS):
        move_behind_a_late_fill(stream, save_transposed, path)
        assert (reference_load(path)["w"] == LATE).all()


@pytest.mark.parametrize("stream", CURRENT)
@pytest.mark.parametrize("load", [hr.load, hr.iter_tensors])
def test_a_load_waits_for_kernels_that_still_use_recycled_memory(path, stream, load):
    def address_of(tensor):
        return tensor.data_ptr() if isinstance(tensor, torch.Tensor) else tensor.data.ptr

    for _ in range(ROUNDS):
        with stream() as (place, fill_late, synchronize, _):
            dropped = place.put(np.zeros(SHAPE, np.int32))
            address = address_of(dropped)
            fill_late(dropped)
            del dropped
            tensor = dict(load(path, **place.options))["w"]
            synchronize()
            assert (to_numpy(tensor) == STORED).all()
    if address_of(tensor) != address:
        pytest.skip("the allocator did not recycle the memory")


@pytest.mark.gpu
def test_later_work_waits_for_an_enqueued_read(path):
    tensor, copy = (hr.to_device(np.zeros(SHAPE, np.int32), GPU) for _ in range(2))
    with hr.File(path) as file, Stream() as stream:
        file.read(copy, stream=stream)
        with stream.held(seconds=0.1):
            transfer = file.read_async(tensor, file.size - 2 * MIB, stream=stream, enqueue=True)
            stream.copy(copy, tensor)
        transfer.wait()
    assert (copy.numpy() == STORED).all()
