"""Transfers in flight, extents, engines and recordings."""

import asyncio
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from machine import GPU, MIB
from processes import run_python, wait_until
from references import assert_same, random_array

import headrace as hr

CONTENT = random_array((4 * MIB,), "uint8")


@pytest.fixture
def path(tmp_path):
    CONTENT.tofile(tmp_path / "data")
    return tmp_path / "data"


def like_content(device):
    return hr.empty(CONTENT.shape, "uint8", device=device)


def test_a_transfer_ends_unwatched_and_keeps_its_report(path, device):
    tensor = like_content(device)
    transfer = hr.File(path).read_async(tensor)
    wait_until(transfer.done)
    assert_same(tensor.numpy(), CONTENT)
    assert transfer.progress() == (CONTENT.nbytes, CONTENT.nbytes)
    transfer.cancel()
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(hr.Transfer.wait, [transfer] * 3))
    assert [report.bytes for report in reports] == [CONTENT.nbytes] * 3


def test_a_transfer_keeps_its_buffer_and_file_until_it_is_waited_for(tmp_path, device):
    def start():
        tensor = hr.to_device(CONTENT, device)
        with hr.File(tmp_path / "new", "w") as file:
            return file.write_async(tensor), weakref.ref(tensor)

    transfer, tensor = start()
    assert tensor() is not None
    transfer.wait()
    assert tensor() is None
    assert_same(np.fromfile(tmp_path / "new", np.uint8), CONTENT)


def test_a_bytearray_cannot_be_resized_under_a_transfer(path):
    buffer = bytearray(MIB)
    transfer = hr.File(path).read_async(buffer)
    with pytest.raises(BufferError):
        buffer.clear()
    transfer.wait()
    buffer.clear()


def test_dropping_a_transfer_waits_for_it(path, device):
    tensor = like_content(device)
    hr.File(path).read_async(tensor)
    assert_same(tensor.numpy(), CONTENT)


def test_transfers_can_be_awaited_together(path, device):
    whole, rows = like_content(device), hr.empty((2, 5), "uint8", device=device)

    async def read():
        with hr.File(path) as file:
            return await asyncio.gather(file.read_async(whole), file.gather_async(rows, [9, 2], 5))

    assert [report.bytes for report in asyncio.run(read())] == [CONTENT.nbytes, 10]
    assert_same(whole.numpy(), CONTENT)
    assert_same(rows.numpy(), np.stack([CONTENT[9:14], CONTENT[2:7]]))


def test_extents_read_from_many_files_as_one_transfer(tmp_path, path, device):
    (tmp_path / "other").write_bytes(b"abcdef")
    tile, letters = hr.to_device(np.zeros((3, 8), np.uint8), device), hr.to_device(b"....", device)
    extents = [
        hr.Extent(hr.File(path), 10, 4, tile, 2, count=3, file_stride=100, buffer_stride=8),
        hr.Extent(hr.File(tmp_path / "other"), 3, 2, letters, buffer_offset=1),
    ]
    assert hr.read_extents(iter(extents)).wait().bytes == 14
    assert_same(tile.numpy(), np.pad(CONTENT[:300].reshape(3, 100)[:, 10:14], [(0, 0), (2, 2)]))
    assert letters.tobytes() == b".de."


def test_extents_write_rows(tmp_path, device):
    (tmp_path / "data").write_bytes(b"." * 9)
    file, letters = hr.File(tmp_path / "data", "r+"), hr.to_device(b"ab-cd-", device)
    extent = hr.Extent(file, 1, 2, letters, count=2, file_stride=5, buffer_stride=3)
    hr.write_extents([extent]).wait()
    assert (tmp_path / "data").read_bytes() == b".ab...cd."


@pytest.mark.parametrize(
    "fields",
    [{"length": 9}, {"buffer_offset": 5}, {"count": 3}, {"count": 2, "buffer_stride": 5}],
    ids=str,
)
def test_an_extent_may_not_leave_its_buffer(path, fields):
    extent = hr.Extent(hr.File(path), 0, buffer=bytearray(8), **{"length": 4} | fields)
    with pytest.raises(hr.OutOfRangeError, match="too small"):
        hr.read_extents([extent])


def test_what_is_not_an_extent_of_a_file_is_refused(path):
    with pytest.raises(hr.ArgumentTypeError, match="File"):
        hr.read_extents([hr.Extent(path, 0, 1, bytearray(1))])
    with pytest.raises(hr.ArgumentTypeError, match="Extent"):
        hr.read_extents([(hr.File(path), 0, 1, bytearray(1))])


def test_an_engine_counts_what_it_alone_moved(path, device):
    engine = hr.Engine(threads=2, staging_limit="16MiB", cache="keep")
    assert (engine.threads, engine.staging_limit, engine.cache) == (2, 16 * MIB, "keep")
    hr.File(path).read(like_content(device))
    assert engine.counters() == []
    report = hr.File(path, engine=engine).read(like_content(device))
    rows = engine.counters()
    assert {row.route: row.bytes for row in rows} == report.routes
    assert {(row.device, row.direction, row.errors) for row in rows} == {(report.target, "read", 0)}


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["staged", "packed"])
def test_a_route_is_forced_by_the_engine_or_the_call(path, route):
    tensor = like_content(GPU)
    engine = hr.Engine(threads=2, route=route)
    assert hr.File(path, engine=engine).read(tensor).routes == {route: CONTENT.nbytes}
    assert hr.File(path).read(tensor, route=route).routes == {route: CONTENT.nbytes}
    assert_same(tensor.numpy(), CONTENT)


@pytest.mark.parametrize(
    "options",
    [{"threads": -1}, {"threads": 10**6}, {"staging_limit": "16 mice"}, {"route": "scenic"}],
    ids=str,
)
def test_a_bad_setting_is_refused_with_its_value(options):
    (value,) = options.values()
    with pytest.raises(hr.ArgumentError, match=str(value)):
        hr.Engine(**options)


def test_variables_set_the_default_engine():
    code = "print(hr.default_engine().threads, hr.default_engine().cache)"
    assert run_python(code, HEADRACE_THREADS="3", HEADRACE_CACHE="bypass") == ["3 bypass"]


def test_a_recording_has_every_kind_of_transfer_inside_it_once(folder, path):
    file = hr.File(path)
    before = file.read_async(bytearray(9))
    with hr.record() as outer:
        before.wait()
        file.read(bytearray(1))
        with hr.record() as inner, ThreadPoolExecutor(1) as pool:
            pool.submit(file.read, bytearray(MIB)).result()
        hr.save({"w": bytearray(b"abc")}, folder)
        twice = file.read_async(bytearray(4))
        twice.wait()
        twice.wait()
        file.read_async(bytearray(5))  # Nobody waits for it.
    file.read(bytearray(9))
    assert [report.bytes for report in outer] == [1, MIB, 3, 4, 5]
    assert [report.bytes for report in inner] == [MIB]
