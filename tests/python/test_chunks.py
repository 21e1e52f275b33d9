"""Chunk streams and the writer, against NumPy."""

import contextlib
import errno
import os
import signal
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_sources import TEST_KERNELS
from machine import GPU
from places import CUPY, EVERY, TORCH, to_numpy
from processes import open_files, run_python, running_python
from safetensors.numpy import save_file
from streams import CachingFramework, Stream

import headrace as hr

ARRAY = np.arange(60, dtype=np.float32).reshape(10, 2, 3)
ROW = 24


@pytest.fixture
def path(folder):
    np.save(folder / "in.npy", ARRAY)
    return folder / "in.npy"


def joined(*arguments, **options):
    return np.concatenate([to_numpy(chunk) for chunk in list(hr.chunks(*arguments, **options))])


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("place", EVERY)
def test_kept_chunks_stay_right_and_a_writer_joins_them(path, folder, place):
    kept = []
    with hr.Writer(folder / "out.npy") as out:
        for chunk in hr.chunks(path, size=ROW + 1, **place.options):
            assert place.holds(chunk)
            out.append(chunk)
            kept.append(chunk)
    assert_equal(np.stack([to_numpy(chunk)[0] for chunk in kept]), ARRAY)
    assert_equal(np.load(folder / "out.npy"), ARRAY)


def test_a_view_keeps_its_chunk(path):
    views = [chunk.numpy()[0] for chunk in hr.chunks(path, size=ROW)]
    assert_equal(np.stack(views), ARRAY)


@given(data=st.data())
def test_each_chunk_is_the_rows_that_it_tells(folder, device, data):
    row = tuple(data.draw(st.lists(st.integers(0, 3), max_size=2)))
    counts = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=4))
    whole = np.arange(sum(counts) * np.prod(row), dtype=np.int32).reshape(sum(counts), *row)
    paths = [folder / f"{number}.npy" for number in range(len(counts))]
    for path, part in zip(paths, np.split(whole, np.cumsum(counts)), strict=False):
        order, code = data.draw(st.sampled_from("CF")), data.draw(st.sampled_from(["<i4", ">i4"]))
        np.save(path, part.astype(code, order=order))
    start = data.draw(st.integers(0, len(whole)))
    stop, overlap = data.draw(st.none() | st.integers(start, 40)), data.draw(st.integers(0, 3))
    options = {"start": start, "stop": stop, "overlap": overlap, "with_rows": True}

    reached = start
    for rows, chunk in hr.chunks(
        paths, size=data.draw(st.integers(1, 200)), device=device, **options
    ):
        assert_equal(chunk.numpy(), whole[rows])
        assert rows.start == (start if reached == start else reached - overlap)
        reached = rows.stop
    assert reached == start + len(whole[start:stop])


def test_a_tensor_of_a_model_is_walked_and_cast(folder, device):
    tensors = {"other": np.ones(3, np.uint8), "wanted": ARRAY}
    save_file(tensors, folder / "one.safetensors")
    hr.save(tensors, folder / "sharded", max_shard_size=100)
    np.savez(folder / "arrays.npz", **tensors)
    for name in ("one.safetensors", "sharded", "arrays.npz"):
        found = joined(folder / name, name="wanted", size=50, dtype="float16", device=device)
        assert_equal(found, ARRAY.astype(np.float16))


def test_raw_bytes_are_walked_as_they_are_or_as_rows(folder, path):
    (folder / "data.bin").write_bytes(b"odd" + ARRAY.tobytes())
    assert joined(folder / "data.bin", size=7).tobytes() == b"odd" + ARRAY.tobytes()
    assert joined(path, raw=True, size=50).tobytes() == path.read_bytes()
    rows = {"dtype": np.float32, "row_shape": (2, 3), "offset": 3, "size": 3 * ROW}
    assert_equal(joined([folder / "data.bin"] * 2, **rows), np.concatenate([ARRAY, ARRAY]))


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", np.dtype(">f8"), np.dtype(">c8")])
def test_raw_numbers_are_read_in_the_byte_order_of_their_type(folder, device, dtype):
    (folder / "data.bin").write_bytes(b"odd" + ARRAY.astype(dtype).tobytes())
    found = joined(folder / "data.bin", dtype=dtype, offset=3, size=100, device=device)
    assert_equal(found, ARRAY.ravel().astype(np.dtype(dtype).newbyteorder("=")))


@pytest.mark.parametrize("dtype", ["U3", "M8[s]", [("é" * 2500, ">i2"), ("b", "f8")]])
def test_types_that_only_numpy_has_pass_through(folder, dtype):
    array = np.asfortranarray(np.arange(10).reshape(5, 2).astype(dtype))
    np.save(folder / "in.npy", array)
    with hr.Writer(folder / "out.npy") as out:
        for chunk in hr.chunks(folder / "in.npy", size=1, framework="numpy"):
            out.append(chunk)
    assert_equal(np.load(folder / "out.npy"), array)


def test_more_files_than_may_be_open_are_walked(folder):
    for number in range(400):
        np.save(folder / f"{number:03}.npy", [number])
    code = """
        import pathlib, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        chunks = hr.chunks(sorted(pathlib.Path(sys.argv[1]).iterdir()), framework="numpy")
        print([number for chunk in chunks for number in chunk] == list(range(400)))
    """
    assert run_python(code, folder) == ["True"]


def test_a_file_that_is_replaced_gives_its_old_rows_or_an_error(folder, path):
    np.save(folder / "new.npy", -ARRAY)
    few, many = hr.chunks(path, framework="numpy"), hr.chunks([path] * 100)
    (folder / "new.npy").replace(path)
    assert_equal(next(few), ARRAY)
    with pytest.raises(hr.FileChangedError):
        next(many)


def test_a_file_that_shrinks_is_an_error(path):
    chunks = hr.chunks(path, size=ROW)
    next(chunks)
    os.truncate(path, 200)
    with pytest.raises(hr.FileChangedError):
        list(chunks)


def test_leaving_the_loop_closes_the_file(path, device):
    for _ in hr.chunks(path, size=ROW, device=device):
        assert str(path) in open_files()
        break
    assert str(path) not in open_files()


@pytest.mark.unsanitized
def test_a_forked_child_and_the_exit_leave_an_open_stream_and_writer_quietly(folder, path):
    code = """
        import os
        chunks, out = hr.chunks(sys.argv[1], size=1), hr.Writer(sys.argv[2])
        out.append(next(chunks))
        if os.fork() == 0:
            sys.exit()
        print(os.wait()[1])
        out.append(next(chunks))
        out.commit()
    """
    flags = ["-W", "ignore::DeprecationWarning"]  # Python warns of any fork beside threads.
    assert run_python(code, path, folder / "out.npy", flags=flags) == ["0"]
    assert_equal(np.load(folder / "out.npy"), ARRAY[:2])


@pytest.mark.parametrize(
    ("names", "options", "error", "words"),
    [
        ([], {}, ValueError, "list of files is empty"),
        (["in.npy", "gone.npy"], {}, FileNotFoundError, "gone.npy"),
        (["in.npy", "flat.npy"], {}, hr.FormatError, r"flat.npy.*shape \[60\], but .*in.npy"),
        (["scalar.npy"], {}, ValueError, "no rows"),
        (["two.npz"], {}, ValueError, "2 tensors"),
        (["two.npz"], {"name": "c"}, KeyError, "no tensor"),
        (["two.npz"], {"name": "a"}, hr.UnsupportedError, "compressed"),
        (["in.npy"], {"size": 0}, ValueError, "size is 0"),
        (["in.npy"], {"size": "much"}, ValueError, "much"),
        (["in.npy"], {"route": "scenic"}, ValueError, "scenic"),
        (["in.npy"], {"start": 11}, IndexError, "only 10"),
        (["in.npy"], {"start": 5, "stop": 4}, ValueError, "before the start"),
        (["in.npy"], {"overlap": -1}, ValueError, "negative"),
        (["in.npy"], {"dtype": "complex64"}, hr.UnsupportedError, "no cast"),
        (["in.npy"], {"offset": 8}, ValueError, "for raw bytes"),
        (["in.npy"], {"raw": True, "offset": 999}, IndexError, "only 368 bytes"),
        (["in.npy"], {"raw": True, "row_shape": 100}, hr.FormatError, "68 bytes are left"),
        (["in.npy"], {"raw": True, "row_shape": 0}, ValueError, "no raw rows"),
        (["in.npy"], {"device": "cuda:63"}, hr.NoDeviceError, "cuda:63"),
        (["text.npy"], {"framework": "torch"}, hr.UnsupportedError, "has no type"),
    ],
)
def test_what_cannot_be_walked_is_refused_by_the_call(folder, path, names, options, error, words):
    for name, array in {"flat": ARRAY.ravel(), "scalar": 1.0, "text": ["a"]}.items():
        np.save(folder / name, array)
    np.savez_compressed(folder / "two.npz", a=ARRAY, b=ARRAY)
    with pytest.raises(error, match=words):
        hr.chunks([folder / name for name in names], **options)


def test_a_writer_takes_the_values_that_the_user_sees_at_the_call(folder):
    reused = np.zeros((2, 3), np.int64)
    with hr.record() as reports, hr.Writer(folder / "out.npy") as out:
        for value in range(9):
            reused[:] = value
            out.append(reused)
        out.append(torch.arange(6).reshape(3, 2).T)
        out.append(np.arange(3, dtype=">i8")[None])
    expected = [[value // 2] * 3 for value in range(18)] + [[0, 2, 4], [1, 3, 5], [0, 1, 2]]
    assert np.load(folder / "out.npy", mmap_mode="r").tolist() == expected
    assert [report.bytes for report in reports] == [21 * 24]


def test_a_writer_takes_single_numbers_or_nothing(folder, path):
    with hr.Writer(folder / "sums.npy") as out, hr.Writer(folder / "none.npy"):
        for chunk in hr.chunks(path, size=ROW, framework="numpy"):
            out.append(chunk.sum())
    assert_equal(np.load(folder / "sums.npy"), ARRAY.sum((1, 2)))
    assert_equal(np.load(folder / "none.npy"), np.array([]))


def test_a_writer_may_replace_its_own_input(path):
    with hr.Writer(path) as out:
        for chunk in hr.chunks(path, size=ROW, framework="numpy"):
            out.append(chunk * 2)
    assert_equal(np.load(path), ARRAY * 2)


def test_a_writer_that_fails_or_is_dropped_or_killed_leaves_the_old_file(folder, path):
    out = hr.Writer(path)
    out.append(-ARRAY)
    with pytest.raises(ValueError, match="first axis"), out:
        out.append(ARRAY[0])
    with pytest.raises(ValueError, match="closed"):
        out.commit()
    with pytest.warns(ResourceWarning):
        hr.Writer(path).append(-ARRAY)
    code = """
        import signal
        out = hr.Writer(sys.argv[1])
        out.append(b"new")
        print(flush=True)
        signal.pause()
    """
    with running_python(code, path) as process:
        process.stdout.readline()
    assert list(folder.iterdir()) == [path]
    assert_equal(np.load(path), ARRAY)


def test_a_failed_write_that_is_caught_still_stops_the_commit(folder):
    code = """
        import contextlib, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        try:
            with hr.Writer(sys.argv[1]) as out, contextlib.suppress(hr.Error):
                out.append(bytes(10_000))
        except hr.NoSpaceError as error:
            print(error.errno)
    """
    assert run_python(code, folder / "out.npy") == [str(errno.EFBIG)]
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("out.safetensors", {}, ValueError),
        ("gone/out.npy", {}, FileNotFoundError),
        ("out.npy", {"write_behind": 0}, ValueError),
    ],
)
def test_a_writer_that_cannot_work_is_refused_before_any_rows(folder, name, options, error):
    with pytest.raises(error, match=name):
        hr.Writer(folder / name, **options)


@pytest.mark.gpu
def test_dropped_arrays_are_reused_only_after_the_work_on_their_stream(path):
    seen = [hr.empty((1, 2, 3)) for _ in ARRAY]
    addresses = set()
    with Stream() as stream, contextlib.ExitStack() as holds:
        for number, chunk in enumerate(hr.chunks(path, size=ROW, device=GPU, stream=stream)):
            if number == 4:
                holds.enter_context(stream.held(seconds=0.2))
            assert number != 6 or stream.is_held  # Dropping chunk 4 has not waited for the GPU.
            stream.copy(seen[number], chunk)
            addresses.add(chunk.__cuda_array_interface__["data"][0])
    assert_equal(np.concatenate([each.numpy() for each in seen]), ARRAY)
    assert len(addresses) <= 5


@pytest.mark.gpu
def test_the_current_stream_may_change_from_chunk_to_chunk(path, monkeypatch):
    seen = hr.empty((1, 2, 3))
    with Stream() as first, Stream() as second:
        framework = CachingFramework(monkeypatch, first)
        chunks = hr.chunks(path, size=ROW, device=GPU)
        kept = [next(chunks)]
        framework.current = second
        chunk = next(chunks)  # Its read began under the first stream.
        with second.held(seconds=0.2):
            second.copy(seen, chunk)
            del chunk
            framework.current = first
            kept += chunks
    assert_equal(seen.numpy(), ARRAY[1:2])
    assert_equal(np.concatenate([each.numpy() for each in kept]), np.delete(ARRAY, 1, axis=0))


@pytest.mark.gpu
def test_chunks_that_are_appended_on_another_stream_are_not_reused_too_soon(folder, path):
    with Stream() as stream, hr.Writer(folder / "out.npy") as out, stream.held(seconds=0.2):
        for chunk in hr.chunks(path, size=ROW, device=GPU):
            out.append(chunk, stream=stream)
    assert_equal(np.load(folder / "out.npy"), ARRAY)


@pytest.mark.gpu
def test_launches_on_any_stream_may_drop_their_chunk_and_reuse_their_output(folder, path):
    scale = hr.Module(TEST_KERNELS).kernel("scale<float>")
    y = hr.empty((1, 2, 3))
    scale(y, y, 1, 0, threads=1)  # Loading it may wait for a held stream.
    out = hr.Writer(folder / "out.npy")
    with Stream() as kernels, Stream() as copies, out, copies.held(seconds=0.2):
        for chunk in hr.chunks(path, size=ROW, device=GPU):
            scale(chunk, y, 2, y.size, threads=y.size, stream=kernels)
            out.append(y, stream=copies)
    assert_equal(np.load(folder / "out.npy"), ARRAY * 2)


@pytest.mark.gpu
def test_ctrl_c_ends_a_writers_wait_for_good(folder):
    rows = hr.to_device(ARRAY)
    out = hr.Writer(folder / "out.npy")
    with Stream() as stream, stream.held(seconds=0.4):
        out.append(rows, stream=stream)
        assert stream.is_held
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            out.commit()
    assert not list(folder.iterdir())


@pytest.mark.gpu
def test_a_ctrl_c_that_is_caught_still_stops_the_commit(folder):
    rows = hr.to_device(np.ones(4096, np.float32))
    out = hr.Writer(folder / "out.npy", write_behind="4KiB")
    with Stream() as stream, stream.held(seconds=0.4):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            out.append(rows, stream=stream)
    with pytest.raises(hr.CancelledError, match="interrupted"):
        out.commit()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("place", TORCH[1:] + CUPY)
def test_slow_kernels_see_their_own_chunks_and_the_writer_their_results(
    folder, path, place, is_named
):
    is_torch = place.framework == "torch"
    own = torch.cuda.Stream() if is_torch else place.module.cuda.Stream(non_blocking=True)
    slow = own if is_torch else torch.cuda.ExternalStream(own.ptr)
    named = {"stream": own} if is_named else {}

    def current():
        return torch.cuda.stream(slow) if is_torch else own

    with contextlib.nullcontext() if is_named else current(), hr.Writer(folder / "out.npy") as out:
        for chunk in hr.chunks(path, size=ROW, **place.options, **named):
            with torch.cuda.stream(slow):
                torch.cuda._sleep(20_000_000)  # About 10 ms.
            with current():
                doubled = chunk * 2
            out.append(doubled, **named)
            del chunk
            place.module.zeros_like(doubled)  # It must not get the chunk's memory too soon.
    assert_equal(np.load(folder / "out.npy"), ARRAY * 2)


def test_memory_does_not_grow_with_the_input(folder):
    code = """
        with hr.Writer(sys.argv[2], write_behind="2MiB") as out:
            for rows, chunk in hr.chunks([sys.argv[1]] * 10, size="1MiB", with_rows=True):
                out.append(chunk)
                if rows.stop in (10 << 20, 100 << 20):
                    print(open("/proc/self/statm").read().split()[1])
    """
    (folder / "data.bin").write_bytes(bytes(10 << 20))
    early, late = map(int, run_python(code, folder / "data.bin", folder / "out.npy"))
    assert (late - early) * os.sysconf("SC_PAGESIZE") < 16 << 20
