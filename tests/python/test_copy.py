"""`hr.copy`."""

import mmap

import numpy as np
import pytest
import torch
from machine import GPU, MIB
from places import MUTABLE, to_numpy
from references import assert_same
from streams import Stream

import headrace as hr


def numbers(count, seed=0):
    return np.random.default_rng(seed).integers(1, 2**31, count, dtype="int32")


@pytest.mark.parametrize("place", MUTABLE)
def test_values_go_to_a_framework_and_back(place):
    values = numbers(MIB + 3)
    there, back = place.put(np.zeros_like(values)), np.zeros_like(values)
    report = hr.copy(there, values)
    hr.copy(back, there)
    assert_same(to_numpy(there), values)
    assert_same(back, values)
    assert report.routes == {"host" if place.device == "cpu" else "staged": values.nbytes}
    assert report.target == place.device.replace("cpu", "host")


def test_lists_of_any_sizes_and_a_mapped_file_are_one_transfer(device, tmp_path):
    sources = [numbers(count, count) for count in (*range(200), 300_000, MIB)]
    sources[-1].tofile(tmp_path / "last")
    mapped = np.memmap(tmp_path / "last", "int32", "r")
    there = [hr.empty(each.shape, "int32", device=device) for each in sources]
    back = [np.zeros_like(each) for each in sources]
    with hr.record() as reports:
        hr.copy(there, [*sources[:-1], mapped])
        hr.copy(back, there)
    assert [report.bytes for report in reports] == [sum(each.nbytes for each in sources)] * 2
    for found, expected in zip(back, sources, strict=True):
        assert_same(found, expected)
    assert hr.copy([], []).bytes == 0


@pytest.mark.gpu
def test_pinned_memory_is_not_staged():
    values = numbers(MIB)
    pinned, on_gpu = (hr.empty(MIB, "int32", memory=kind) for kind in ("pinned", "device"))
    pinned.numpy()[:] = values
    engine = hr.Engine(threads=2)
    assert hr.copy(on_gpu, pinned, engine=engine).routes == {"pinned": values.nbytes}
    assert {row.route for row in engine.counters()} == {"pinned"}
    assert_same(on_gpu.numpy(), values)


@pytest.mark.gpu
def test_a_copy_follows_the_stream():
    values = numbers(1000)
    source, later = hr.to_device(np.zeros_like(values)), hr.to_device(values)
    found = np.zeros_like(values)
    with Stream() as stream, stream.held(seconds=0.1):
        stream.copy(source, later)
        hr.copy(found, source, stream=stream)
    assert_same(found, values)


@pytest.mark.gpu
def test_a_large_array_reaches_the_gpu_and_comes_back_through_the_engine():
    def staged():
        return sum(row.bytes for row in hr.default_engine().counters() if row.route == "staged")

    values, before = np.arange(16 * MIB, dtype="int32"), staged()
    assert np.array_equal(hr.to_device(values).numpy(), values)
    assert staged() - before == 2 * values.nbytes


def test_flat_bytes_go_with_anything_of_their_size():
    values, raw = numbers(6).reshape(2, 3), bytearray(24)
    hr.copy(raw, values)
    assert raw == values.tobytes()
    found = torch.zeros(3, 2, dtype=torch.int32)
    hr.copy(found, bytes(raw))
    assert found.flatten().tolist() == values.flatten().tolist()


def test_views_with_the_same_strides_and_no_gaps_are_copied():
    source = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    destination = torch.zeros_like(source)
    version = destination._version
    hr.copy(destination, source)
    assert torch.equal(destination, source)
    assert destination._version > version


SQUARE = np.zeros((4, 4), "float32")


@pytest.mark.parametrize(
    ("destination", "source", "words"),
    [
        (bytearray(3), b"four", "the destination has 3 bytes, but the source has 4"),
        (SQUARE, np.ones((4, 4), "int32"), r"float32 of shape \(4, 4\), but the source is int32"),
        (SQUARE, np.ones((4, 4), ">f4"), "float32 of shape .*, but the source is .*>f4"),
        (SQUARE, np.ones((2, 8), "float32"), r"the source is float32 of shape \(2, 8\)"),
        (b"four", b"five", "cannot fill the destination: it is read-only"),
        (mmap.mmap(-1, 4, prot=mmap.PROT_READ), b"four", "read-only"),
        (SQUARE[:3], SQUARE[1:], "the destination overlaps the source"),
        (SQUARE.T, np.ones((4, 4), "float32"), "the destination: it is non-contiguous"),
        (SQUARE[:2], np.ones((4, 4), "float32")[::2], "the source: it is non-contiguous"),
        (SQUARE[::2], np.ones((4, 4), "float32")[::2], "the destination: it is non-contiguous"),
        ([SQUARE, SQUARE], [SQUARE + 1] * 2, "destination 0 overlaps destination 1"),
        ([SQUARE, b"four"], [SQUARE + 1, b"five"], "cannot fill destination 1"),
        ([SQUARE], [], "1 destinations but 0 sources"),
        ([SQUARE], SQUARE + 1, "between a list and a buffer"),
        (SQUARE, 1.0, "the source must be a tensor, an array or a buffer, not float"),
    ],
)
def test_a_copy_that_cannot_be_right_is_refused_by_name(destination, source, words):
    with pytest.raises(hr.Error, match=words):
        hr.copy(destination, source)
    assert not SQUARE.any()


@pytest.mark.real_gpu
def test_a_copy_follows_pytorchs_current_stream():
    source, found = torch.zeros(MIB, device=GPU), torch.zeros(MIB)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        source.fill_(1)
        hr.copy(found, source)
    assert found.eq(1).all()
