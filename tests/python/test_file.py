"""Files as bytes."""

import array
import contextlib
import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from machine import GPU, MIB
from places import EVERY, MUTABLE, TORCH, to_numpy
from references import crc32c, noise

import headrace as hr

CONTENT = noise(MIB + 123)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(CONTENT)
    return tmp_path / "data"


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = array.__dlpack__


class OnlyOldDlpack:
    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


class OnlyCudaInterface:
    def __init__(self, array, **changes):
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def assert_passes_through(buffer, path):
    """Its 4000 bytes are read from an odd offset, and written to another."""
    with hr.File(path, "r+") as file:
        assert file.read(buffer, 7).bytes == 4000
        assert file.write(buffer, 5001).bytes == 4000
    is_right = path.read_bytes() == CONTENT[:5001] + CONTENT[7:4007] + CONTENT[9001:]
    assert is_right


@pytest.mark.parametrize("place", MUTABLE)
@pytest.mark.parametrize("size", [0, 1, 4099, MIB], ids=str)
def test_a_read_fills_each_frameworks_array(path, place, size):
    tensor = place.put(np.zeros(size, np.uint8))
    with hr.File(path) as file:
        report = file.read(tensor, offset=3)
    assert np.array_equal(to_numpy(tensor), np.frombuffer(CONTENT, np.uint8)[3 : 3 + size])
    assert report.bytes == sum(report.routes.values()) == size
    assert size == 0 or report.target == place.device.replace("cpu", "host")


@pytest.mark.parametrize("place", EVERY)
def test_a_write_takes_each_frameworks_array_and_grows_the_file(tmp_path, place):
    values = np.frombuffer(CONTENT, np.uint8)
    with hr.File(tmp_path / "new", "w") as file:
        file.write(place.put(values), offset=5)
        assert file.size == 5 + len(values)
    assert np.array_equal(np.fromfile(tmp_path / "new", np.uint8), np.pad(values, (5, 0)))


BUFFERS = {
    "bytearray": lambda: bytearray(4000),
    "memoryview": lambda: memoryview(bytearray(4003))[3:],
    "array": lambda: array.array("i", bytes(4000)),
    "mmap": lambda: mmap.mmap(-1, 4000),
    "ctypes": lambda: (ctypes.c_double * 500)(),
    "records": lambda: np.zeros(800, "u1,f4"),
    "dates": lambda: np.zeros(500, "datetime64[s]"),
    "bfloat16": lambda: torch.zeros(2000, dtype=torch.bfloat16),
    "parameter": lambda: torch.nn.Parameter(torch.zeros(1000)),
}


@pytest.mark.parametrize("kind", BUFFERS)
def test_any_host_buffer_serves(path, kind):
    assert_passes_through(BUFFERS[kind](), path)


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["device", "pinned", "mapped", "managed"])
def test_any_kind_of_cuda_memory_serves(path, memory):
    assert_passes_through(hr.empty(1000, memory=memory), path)


@pytest.mark.parametrize("place", TORCH)
def test_a_pytorch_storage_serves(path, place):
    tensor = place.put(np.zeros(1000, np.float32))
    assert_passes_through(tensor.untyped_storage(), path)
    assert to_numpy(tensor).tobytes() == CONTENT[7:4007]


@pytest.mark.parametrize("place", MUTABLE)
@pytest.mark.parametrize("protocol", [OnlyDlpack, OnlyOldDlpack])
def test_dlpack_alone_serves(path, place, protocol):
    tensor = place.put(np.zeros((10, 100), np.float32))
    assert_passes_through(protocol(tensor), path)
    assert to_numpy(tensor).tobytes() == CONTENT[7:4007]


@pytest.mark.gpu
def test_the_cuda_array_interface_alone_serves(path):
    tensor = hr.empty((10, 100), device=GPU)
    assert_passes_through(OnlyCudaInterface(tensor, strides=(400, 4)), path)
    assert tensor.tobytes() == CONTENT[7:4007]

    read_only = (tensor.__cuda_array_interface__["data"][0], True)
    for changes, words in ({"strides": (4, 40)}, "contiguous"), ({"data": read_only}, "read-only"):
        with hr.File(path) as file, pytest.raises(hr.ArgumentError, match=words):
            file.read(OnlyCudaInterface(tensor, **changes))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: bytes(8), ValueError, "read-only"),
        (lambda: np.float32(1), ValueError, "read-only"),
        (lambda: OnlyDlpack(np.frombuffer(bytes(8))), ValueError, "read-only"),
        (lambda: memoryview(bytearray(8))[::2], ValueError, "non-contiguous"),
        (lambda: OnlyDlpack(np.zeros(8)[::2]), ValueError, "non-contiguous"),
        (lambda: torch.zeros(2, dtype=torch.complex64).conj(), ValueError, "conjugated"),
        (lambda: np.array([None]), ValueError, "objects"),
        (lambda: memoryview(np.array([None])), ValueError, "objects"),
        (lambda: memoryview(np.zeros(1, "i8,O")), ValueError, "objects"),
        (lambda: "text", TypeError, "str"),
    ],
)
def test_a_bad_destination_is_refused(tmp_path, make, error, words):
    with hr.File(tmp_path / "empty", "w") as file, pytest.raises(error, match=words) as caught:
        file.read(make())
    assert isinstance(caught.value, hr.Error)


@pytest.mark.parametrize(("back", "count"), [(3, 3), (0, 0), (-50, 0)])
def test_a_read_stops_short_at_the_end(path, device, back, count):
    tensor = hr.to_device(bytes(8), device)
    with hr.File(path) as file:
        assert file.read(tensor, len(CONTENT) - back).bytes == count
    assert tensor.tobytes() == CONTENT[len(CONTENT) - count :] + bytes(8 - count)


def test_an_offset_may_pass_4_gib(tmp_path, device):
    tensor = hr.empty(4, "uint8", device=device)
    with hr.File(tmp_path / "sparse", "w") as file:
        file.write(b"far", 5 << 30)
        file.read(tensor, (5 << 30) - 1)
    assert (tensor.tobytes(), (tmp_path / "sparse").stat().st_size) == (b"\0far", (5 << 30) + 3)


def test_a_checksum_is_the_crc32c_of_the_memory(path, device):
    tensor = hr.empty(9001, "uint8", device=device)
    with hr.File(path, "r+") as file:
        assert file.read(tensor).crc32c is None
        assert file.read(tensor, checksum=True).crc32c == crc32c(CONTENT[:9001])
        assert file.write(tensor, checksum=True).crc32c == crc32c(CONTENT[:9001])


@given(ranges=st.lists(st.tuples(st.integers(0, MIB - 9000), st.integers(0, 9000)), max_size=20))
def test_gather_packs_ranges_in_order(path, device, ranges):
    expected = b"".join(CONTENT[offset : offset + length] for offset, length in ranges)
    tensor = hr.to_device(bytes(len(expected) + 1), device)
    with hr.File(path) as file:
        report = file.gather(tensor, [it[0] for it in ranges], [it[1] for it in ranges])
    assert (report.bytes, tensor.tobytes()) == (len(expected), expected + b"\0")


@pytest.mark.parametrize("place", EVERY)
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_offsets_and_lengths_may_be_any_frameworks_integers(path, place, dtype):
    offsets, lengths = (place.put(np.array(it, dtype)) for it in ([200, 3], [2, 4]))
    buffer = bytearray(6)
    with hr.File(path) as file:
        file.gather(buffer, offsets, lengths)
    assert buffer == CONTENT[200:202] + CONTENT[3:7]


def test_scatter_writes_its_ranges_and_nothing_else(tmp_path, device):
    (tmp_path / "data").write_bytes(b"." * 12)
    tensor = hr.to_device(b"aabbcc", device)
    with hr.File(tmp_path / "data", "r+") as file:
        file.scatter(tensor, range(9, 0, -4), np.int64(2))
        with pytest.raises(hr.ArgumentError, match="overlap"):
            file.scatter(tensor, [0, 1], 2)
    assert (tmp_path / "data").read_bytes() == b".cc..bb..aa."


@pytest.mark.parametrize(
    ("offsets", "lengths", "error"),
    [
        ([0, len(CONTENT) - 1], 2, hr.OutOfRangeError),
        ([0, -1], 2, hr.OutOfRangeError),
        ([0, 0], 5, hr.OutOfRangeError),
        ([0, 0], [1], hr.ArgumentError),
        ([0], -1, hr.ArgumentError),
        ([2**70], 1, hr.ArgumentError),
        ([0.5], 1, hr.ArgumentTypeError),
        (np.zeros(1), 1, hr.ArgumentTypeError),
    ],
    ids=str,
)
def test_bad_ranges_are_refused_before_any_byte_moves(path, offsets, lengths, error):
    buffer = bytearray(8)
    with hr.File(path) as file, pytest.raises(error):
        file.gather(buffer, offsets, lengths)
    assert not any(buffer)


def test_a_replacement_is_unseen_until_its_block_ends(folder, device):
    path = folder / "data"
    path.write_bytes(b"older")
    with hr.File(path, "replace") as file:
        file.write(hr.to_device(b"new", device), durable=True)
        assert path.read_bytes() == b"older"
    assert (path.read_bytes(), file.closed) == (b"new", True)


@pytest.mark.parametrize("end", [hr.File.discard, lambda file: 1 / 0], ids=["discarded", "raised"])
def test_a_replacement_that_is_not_committed_is_dropped(folder, end):
    (folder / "data").write_bytes(b"older")
    with contextlib.suppress(ZeroDivisionError), hr.File(folder / "data", "replace") as file:
        file.write(b"new")
        end(file)
    assert [path.read_bytes() for path in folder.iterdir()] == [b"older"]


def test_threads_may_share_a_file(path, device):
    def read(offset):
        tensor = hr.empty(300_000, "uint8", device=device)
        file.read(tensor, offset)
        return tensor.tobytes() == CONTENT[offset : offset + 300_000]

    with hr.File(path) as file, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(read, range(0, 640_000, 40_001)))


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda file: hr.File(file.path, "a"), ValueError, "mode"),
        (lambda file: hr.File(3), TypeError, "path"),
        (lambda file: hr.File(file.path + "\0x"), ValueError, "null"),
        (lambda file: file.write(b"x"), PermissionError, "reading"),
        (lambda file: file.commit(), ValueError, "replace"),
        (lambda file: file.discard(), ValueError, "replace"),
        (lambda file: file.read(bytearray(1), -1), ValueError, "offset is negative"),
        (lambda file: file.read(bytearray(1), 1.0), TypeError, "offset"),
        (lambda file: file.read(bytearray(1), speed=11), TypeError, "speed"),
        (lambda file: file.close() or file.read(bytearray(1)), ValueError, "closed"),
    ],
)
def test_misuse_is_named(path, misuse, error, words):
    with hr.File(path) as file, pytest.raises(error, match=words) as caught:
        misuse(file)
    assert isinstance(caught.value, hr.Error)
