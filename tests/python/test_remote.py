"""URLs on a server that behaves: the right bytes, in few requests."""

import io
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from machine import GPU, MIB
from places import assert_same_model, to_numpy
from processes import run_python
from references import (
    assert_same,
    noise,
    random_array,
    random_model,
    reference_save,
    reference_save_shards,
)
from streams import Stream
from web import Reply

import headrace as hr

DATA = noise(5 * MIB + 3)


def read(file, size, device="cpu", **options):
    memory = hr.empty(size, "uint8", device=device)
    report = file.read(memory, **options)
    return memory.numpy().tobytes()[: report.bytes]


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


@pytest.mark.parametrize(
    ("offset", "size"),
    [(0, len(DATA)), (1, 100), (65535, 2), (70001, 3 * MIB), (len(DATA) - 5, 99), (len(DATA), 1)],
)
def test_a_read_gives_any_range(web, device, offset, size):
    with hr.File(web.put("data", DATA)) as file:
        assert file.size == len(DATA)
        assert read(file, size, device, offset=offset) == DATA[offset : offset + size]


@pytest.mark.parametrize("size", [0, 1, 65536, 65537])
@pytest.mark.parametrize("is_strict", [False, True])
def test_small_objects_even_from_a_server_that_refuses_ranges_past_the_end(web, size, is_strict):
    if is_strict:
        web.meddle = lambda request, _: request.range.stop > size and Reply(416, {})
    assert read(hr.File(web.put("data", DATA[:size])), MIB) == DATA[:size]


def test_the_report_is_true(web, device, folder):
    (folder / "data").write_bytes(DATA)
    memory = hr.empty(len(DATA), "uint8", device=device)
    report = hr.File(web.put("data", DATA)).read(memory, checksum=True)
    assert report.routes == {"host" if device == "cpu" else "staged": len(DATA)}
    assert report.cached_bytes == 0
    assert report.crc32c == hr.File(folder / "data").read(memory, checksum=True).crc32c


@pytest.mark.gpu
def test_a_read_is_queued_on_a_stream(web):
    memory = hr.empty(len(DATA), "uint8", device=GPU)
    with Stream() as stream:
        transfer = hr.File(web.put("data", DATA)).read_async(memory, stream=stream, enqueue=True)
        assert not any("instead of queuing" in note for note in transfer.wait().notes)
    assert memory.numpy().tobytes() == DATA


def test_a_gather_joins_rows_that_lie_close_in_any_order(web, device):
    offsets = np.random.default_rng(0).integers(len(DATA) - 100, size=3000)
    memory = hr.empty(100 * len(offsets), "uint8", device=device)
    hr.File(web.put("data", DATA)).gather(memory, offsets, 100)
    assert memory.numpy().tobytes() == b"".join(DATA[at : at + 100] for at in offsets)
    assert len(web.requests) == 2


@pytest.mark.parametrize("work", ["gather", "read"])
def test_requests_run_side_by_side_on_connections_that_are_kept(web, work):
    content = DATA * 4
    file = hr.File(web.put("data", content[: 16 * MIB]), engine=hr.Engine(threads=1))
    all_arrived = threading.Barrier(8, timeout=20)
    web.meddle = lambda *_: all_arrived.wait() and None
    for _ in range(3):
        if work == "read":
            assert read(file, 16 * MIB) == content[: 16 * MIB]
        else:
            file.gather(rows := bytearray(8), [n * MIB for n in range(1, 9)], 1)
            assert rows == content[MIB : 9 * MIB : MIB]
    assert len(web.requests) == 1 + 3 * 8
    assert len({request.connection for request in web.requests}) <= 1 + 8


@pytest.mark.parametrize("end", ["/", "", "/model.safetensors.index.json", "/?key=1"])
def test_a_sharded_model_loads_by_its_folder_or_its_index(web, folder, device, end):
    shards = [random_model(3, (200, 200)), {"other": random_array((70, 9), "int16")}]
    url = web.put_folder("llama", reference_save_shards(shards, folder))[:-1] + end
    assert_same_model(hr.load(url, device=device), shards[0] | shards[1])
    assert dict(hr.iter_tensors(url)).keys() == hr.inspect(url).tensors.keys()
    assert all(request.target.endswith("?key=1") == ("?" in end) for request in web.requests)


@pytest.mark.fake_gpu
def test_replicas_on_several_gpus_are_fetched_once(web, folder):
    arrays = random_model(4, (500, 500))
    content = reference_save(arrays, folder / "m").read_bytes()
    for replica in hr.load(web.put("m.safetensors", content), device=["cuda:0", "cuda:1", "cpu"]):
        assert_same_model(replica, arrays)
    assert sum(len(request.range) for request in web.requests) <= len(content) + 65536


def test_slices_casts_and_checksums_work_as_on_a_disk(web, folder, device):
    weight = np.random.default_rng(0).random((600, 1000), np.float32)
    hr.save({"weight": weight}, folder)
    url = web.put_folder("model", folder)
    loaded = hr.load(url, device=device, slices={"weight": np.s_[5:, 100:300]}, dtype="float64")
    assert_same(to_numpy(loaded["weight"]), weight[5:, 100:300].astype(np.float64))
    content = (folder / "model.safetensors").read_bytes()
    web.put("model/model.safetensors", content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(hr.ChecksumError):
        hr.load(url, device=device)


def test_a_missing_shard_or_model_is_named(web, folder):
    url = web.put_folder(
        "llama", reference_save_shards([random_model(), {"x": np.ones(1)}], folder)
    )
    del web.files["llama/model-00002-of-00002.safetensors"]
    with pytest.raises(hr.FormatError, match=r"00002-of-00002.*this shard is missing"):
        hr.load(url)
    with pytest.raises(FileNotFoundError, match=r"neither model\.safetensors nor"):
        hr.load(f"{web.origin}/alpaca/")


def test_requests_follow_the_bytes_and_not_the_tensors(web, folder, device):
    rows = random_array((20_000, 64))
    path = reference_save({f"t{i}": row for i, row in enumerate(rows)}, folder / "m")
    loaded = hr.load(web.put("m.safetensors", path.read_bytes()), device=device)
    assert len(web.requests) <= 10  # Two for the header, and a chunk has 2 MiB or 4,096 rows.
    assert_same(to_numpy(loaded["t19999"]), rows[-1])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_so_do_those_for_an_archive(web, save):
    arrays = random_model(500)
    save(content := io.BytesIO(), **arrays)
    assert_same_model(hr.load(web.put("arrays.npz", content.getvalue())), arrays)
    assert len(web.requests) <= 16


def test_chunks_walk_arrays_and_raw_bytes(web, device):
    parts = [random_array((3000, 50), seed=seed) for seed in range(2)]
    urls = [web.put(f"{i}.npy", npy(part)) + "?key=1" for i, part in enumerate(parts)]
    walked = [chunk.numpy() for chunk in hr.chunks(urls, size="256KiB", device=device)]
    assert_same(np.concatenate(walked), np.concatenate(parts))
    raw = hr.chunks(web.put("data", DATA), size="1MiB", device=device)
    assert b"".join(chunk.numpy().tobytes() for chunk in raw) == DATA


def test_matmul_takes_urls(web, folder, device):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 300, 300)).astype(np.float32)
    urls = web.put("a.npy", npy(a)), web.put("b.npy", npy(np.asfortranarray(b)))
    hr.matmul(*urls, out=folder / "c.npy", device=device, memory_limit="512KiB")
    assert_same(np.load(folder / "c.npy"), a @ b)


def test_a_url_survives_pathlib_spaces_and_letters_beyond_ascii(web):
    assert read(hr.File(Path(web.put("my größe", b"abc"))), 9) == b"abc"
    assert read(hr.File(f"{web.origin}/my%20gr%C3%B6%C3%9Fe#part"), 9) == b"abc"


@pytest.mark.parametrize(
    "write",
    [
        *(lambda url, mode=mode: hr.File(url, mode) for mode in ("w", "r+", "replace")),
        lambda url: hr.File(url).write(b"x"),
        lambda url: hr.save(np.ones(1), url),
        lambda url: hr.save_async(np.ones(1), url),
        lambda url: hr.Writer(url),
        lambda url: hr.matmul(np.ones((1, 1)), np.ones((1, 1)), out=url),
    ],
)
def test_a_url_cannot_be_written(web, write, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(hr.UnsupportedError, match="a URL can only be read"):
        write(web.put("a.npy", b"old"))
    assert not os.listdir(folder)  # noqa: PTH208


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["pinned", "gds"])
def test_a_route_that_needs_a_disk_is_refused(web, route):
    with pytest.raises(hr.UnsupportedError, match="the file is not local"):
        read(hr.File(web.put("data", DATA)), MIB, GPU, route=route)


@pytest.mark.unsanitized
def test_a_forked_child_has_connections_of_its_own(web):
    code = """
        import os, zlib
        file = hr.File(sys.argv[1])
        def show():
            file.read(content := bytearray(1 << 20))
            print(zlib.crc32(content), flush=True)
        show()
        if os.fork() == 0:
            show()
            sys.exit()
        os.wait()
        show()
    """
    lines = run_python(code, web.put("data", DATA), flags=["-Wignore"])
    assert lines == [lines[0]] * 3
    _, before, child, after = (request.connection for request in web.requests)
    assert before == after != child


@pytest.mark.gpu
def test_requests_into_a_gpu_are_as_large_as_into_the_host(web):
    """An engine this small has slots of 128 KiB, and less memory in all than one request brings."""
    content = noise(9 * MIB + 5)
    file = hr.File(web.put("data", content), engine=hr.Engine(threads=1, staging_limit="2MiB"))
    ranges = []
    for device in ("cpu", GPU):
        web.requests.clear()
        file.read(memory := hr.empty(len(content) - 70_001, "uint8", device=device), 70_001)
        assert memory.numpy().tobytes() == content[70_001:]
        ranges.append({request.range for request in web.requests})
    assert ranges[0] == ranges[1]
    assert max(map(len, ranges[1])) > 2 * MIB
