"""Arrays in plain files, read by index, against NumPy."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from indices import assert_equal, assert_reads, indices_of
from numpy.lib.stride_tricks import sliding_window_view
from places import EVERY, to_numpy
from processes import run_python

import headrace as hr

ARRAY = np.arange(23 * 5 * 4, dtype=np.float32).reshape(23, 5, 4)


def save_parts(folder, parts):
    for number, part in enumerate(parts):
        np.save(folder / f"part{number}.npy", part)
    return folder / "part*.npy"


@pytest.fixture
def path(folder):
    np.save(folder / "in.npy", ARRAY)
    return folder / "in.npy"


def one_file(folder):
    return save_parts(folder, [ARRAY])


def many_files(folder):
    return save_parts(folder, np.split(ARRAY, [0, 1, 2, 3, 5, 5, 8, 9, 10, 14, 20]))


def big_endian(folder):
    return save_parts(folder, [part.astype(">f4") for part in np.split(ARRAY, [7])])


def mixed_formats(folder):
    parts = np.split(ARRAY, [4, 9, 13, 17])
    np.save(folder / "0.npy", np.asfortranarray(parts[0]))
    np.save(folder / "1.npy", parts[1].astype(">f4"))
    np.savez(folder / "2.npz", x=parts[2])
    hr.save({"x": parts[3]}, folder / "3.safetensors")
    hr.save({"x": parts[4]}, folder / "4.hrz")
    return folder / "[0-4].*"


@pytest.mark.parametrize("store", [one_file, many_files, big_endian, mixed_formats])
@settings(max_examples=40)
@given(index=indices_of(ARRAY.shape), dtype=st.sampled_from([None, "float64", "int16"]))
def test_any_index_gives_what_numpy_gives(folder, device, store, index, dtype):
    stored = hr.open_array(store(folder) if not any(folder.iterdir()) else folder / "*")
    assert_reads(stored, ARRAY, index, device, dtype)


def test_it_describes_itself_and_gives_numpy_arrays(path):
    x = hr.open_array(path)
    assert (x.shape, x.dtype, len(x), x.ndim) == ((23, 5, 4), "float32", 23, 3)
    assert (x.size, x.nbytes) == (ARRAY.size, ARRAY.nbytes)
    assert repr(x) == f"StoredArray({str(path)!r}, shape=(23, 5, 4), dtype='float32')"
    assert type(x[1, 2, 3]) is np.float32
    assert_equal(np.asarray(x), ARRAY)
    assert_equal(np.stack(list(x)), ARRAY)


@pytest.mark.parametrize(
    "rows",
    [
        np.array([3, 1, 3], np.uint8),
        np.arange(20)[::-3],
        np.array([[1, 2], [-1, 0]]),
        ARRAY[:, 0, 0] > 300,
        [True] + [False] * 22,
        range(4, 9),
        [],
        torch.tensor([5, 4]),
    ],
)
def test_rows_come_in_any_container(path, rows):
    assert_equal(hr.open_array(path)[rows], ARRAY[np.asarray(rows) if len(rows) else []])


@pytest.mark.parametrize("place", EVERY)
def test_rows_go_to_any_framework_with_a_cast(folder, place):
    rows = hr.open_array(many_files(folder)).read([22, 0, 7], dtype="float16", **place.options)
    assert place.holds(rows)
    assert_equal(to_numpy(rows), ARRAY[[22, 0, 7]].astype(np.float16))


@pytest.mark.parametrize("row_bytes", [6, 1000, 100_002])
@pytest.mark.parametrize("cache", ["auto", "bypass"])
def test_cold_rows_from_many_files_fill_many_tasks(tmp_path, device, row_bytes, cache):
    random = np.random.default_rng(0)
    array = random.integers(0, 1 << 16, (40, row_bytes // 2), np.uint16)
    x = hr.open_array(save_parts(tmp_path, np.split(array, 5)))
    for file in tmp_path.iterdir():
        with file.open() as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    rows = random.integers(0, 40, min(2_000_000 // row_bytes, 60_000))
    for dtype in (None, "int64"):
        actual = x.read(rows, device=device, dtype=dtype, cache=cache).numpy()
        assert_equal(actual, array[rows].astype(dtype or array.dtype))


def test_rows_from_many_files_travel_as_one_task(folder, device):
    engine = hr.Engine()
    hr.open_array(many_files(folder), engine=engine).read([22, 0, 7, 12, 3], device=device)
    assert [(each.operations, each.bytes) for each in engine.counters()] == [(1, 5 * 80)]


@pytest.mark.parametrize("dtype", ["bool", "complex64", "S3", "M8[s]", [("a", "u1"), ("b", ">f8")]])
def test_any_type_of_numpy_is_read(folder, dtype):
    array = np.arange(12).reshape(6, 2).astype(dtype)
    x = hr.open_array(save_parts(folder, np.split(array, 2)))
    for index in ([5, 0], np.s_[::-1, 1]):
        assert_equal(x[index], array[index])


def test_a_void_array_has_the_type_that_is_given(folder):
    array = ARRAY.astype(ml_dtypes.bfloat16)
    x = hr.open_array(save_parts(folder, [array]), dtype="bfloat16")
    assert_equal(x.read([2, 1], dtype="float32").numpy(), array[[2, 1]].astype(np.float32))


@pytest.mark.parametrize(("window", "step"), [(5, 4), (5, None), (3, 7), (4, 1), (1, 1)])
@pytest.mark.parametrize("row_shape", [(), (2,)])
def test_windows_stay_within_their_files(folder, window, step, row_shape):
    expected = []
    for number, length in enumerate([23, 2, 5, 16]):
        rows = np.arange(length * (row_shape or (1,))[0]).reshape(-1, *row_shape) + 100 * number
        (folder / f"{number}.bin").write_bytes(b"header!" + rows.astype(">u2").tobytes())
        if length >= window:
            expected += list(
                np.moveaxis(sliding_window_view(rows, window, 0), -1, 1)[:: step or window]
            )
    expected = np.array(expected, np.uint16)
    x = hr.open_array(
        folder / "*.bin", dtype=">u2", offset=7, row_shape=row_shape, window=window, step=step
    )
    assert x.shape == expected.shape
    for index in (..., [-1, 0, 1, 2], np.s_[::-2, 1:], np.s_[[3, 0], -1]):
        assert_equal(x[index], expected[index])
    assert_equal(np.concatenate(list(hr.chunks(x, rows=3, framework="numpy"))), expected)


def test_a_path_that_exists_is_no_pattern(folder):
    np.save(folder / "a[1].npy", ARRAY)
    np.save(folder / "a1.npy", ARRAY[:1])
    assert len(hr.open_array(folder / "a[1].npy")) == 23


def test_a_whole_tensor_is_checked_against_its_checksum(folder):
    path = folder / "model.safetensors"
    hr.save({"x": ARRAY, "a": ARRAY[0]}, path)
    path.write_bytes(path.read_bytes().replace(ARRAY[-1].tobytes(), bytes(80)))
    x = hr.open_array(path, name="x")
    for read in (x.read, lambda: list(hr.chunks(x, rows=5)), lambda: list(hr.chunks(x, rows=9))):
        with pytest.raises(hr.ChecksumError):
            read()
    assert not x.read(verify=False).numpy()[-1].any()


@pytest.mark.parametrize("index", [[20, 0], np.s_[:3]])
def test_a_file_that_has_changed_is_an_error(folder, index):
    x = hr.open_array(save_parts(folder, np.split(ARRAY, [10])))
    copy = pickle.dumps(x)
    np.save(folder / "part0.npy", np.zeros((11, 5, 4), np.float32))
    with pytest.raises(hr.FileChangedError, match="part0"):
        x[index]
    with pytest.raises(hr.FileChangedError):
        pickle.loads(copy)
    assert_equal(x[[20, 12]], ARRAY[[20, 12]])


@pytest.mark.parametrize(
    ("index", "options", "error", "words"),
    [
        (23, {}, IndexError, "23 is outside axis 0"),
        ([0, -24], {}, IndexError, "-24 is outside axis 0"),
        (np.array([2**64 - 1], np.uint64), {}, IndexError, "outside axis 0"),
        ((0, 0, 0, 0), {}, IndexError, "too many"),
        ([True, False], {}, IndexError, "mask of shape"),
        ([1.5], {}, TypeError, "integers"),
        (np.s_[:, [1]], {}, TypeError, "basic indexing"),
        ([22], {"dtype": "int8"}, hr.UnsupportedError, "int8 cannot hold"),
        ([0], {"dtype": "complex64"}, hr.UnsupportedError, "no cast"),
    ],
)
def test_a_bad_read_says_why(path, index, options, error, words):
    with pytest.raises(error, match=words):
        hr.open_array(path).read(index, **options)


@pytest.mark.parametrize(
    ("content", "options", "error", "words"),
    [
        (b"PAR1" + bytes(96), {}, hr.FormatError, "Parquet.*cuDF"),
        (bytes(257) + b"ustar\0" + bytes(9), {"dtype": "uint8"}, hr.FormatError, "tar.*DALI"),
        (b"\x89PNG\r\n\x1a\n" + bytes(92), {}, hr.FormatError, "PNG.*DALI"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF\0" + bytes(9), {}, hr.FormatError, "JPEG.*DALI"),
        (b"1,2,3\n", {}, ValueError, "give their `dtype`"),
        (b"12345", {"dtype": "uint16"}, hr.FormatError, "1 bytes are left"),
        (b"1234", {"dtype": "uint8", "window": 0}, ValueError, "is 0"),
        (b"1234", {"dtype": "uint8", "step": 2}, ValueError, "no `window`"),
        (None, {"dtype": "float16"}, ValueError, "float32.*not float16"),
        (None, {"window": 2}, ValueError, "for raw bytes"),
    ],
)
def test_what_cannot_be_opened_says_why(folder, path, content, options, error, words):
    (folder / "data").write_bytes(content or path.read_bytes())
    with pytest.raises(error, match=words):
        hr.open_array(folder / "data", **options)


def test_files_must_exist_and_fit_together(folder, path):
    np.save(folder / "flat.npy", ARRAY.ravel())
    with pytest.raises(FileNotFoundError, match="no file matches"):
        hr.open_array(folder / "*.bin")
    with pytest.raises(FileNotFoundError, match=r"gone\.npy"):
        hr.open_array(folder / "gone.npy")
    with pytest.raises(ValueError, match="empty"):
        hr.open_array([])
    with pytest.raises(hr.FormatError, match="only in their first axis"):
        hr.open_array(folder / "*.npy")


def test_rows_come_from_urls_and_a_pickle_holds_no_secret(folder, web, device):
    many_files(folder)
    web.put_folder("data", folder)
    x = hr.open_array([f"{web.origin}/data/part{n}.npy?key=secret" for n in range(12)])
    for index in ([22, 0, 7, 8], np.s_[3:20:2, 1]):
        assert_reads(x, ARRAY, index, device)
    assert "secret" not in repr(x)
    with pytest.raises(TypeError, match="password or a query"):
        pickle.dumps(x)
    assert_equal(pickle.loads(ForkingPickler.dumps(x))[4], ARRAY[4])


def test_a_pickled_copy_keeps_its_files_when_the_working_folder_changes(folder, monkeypatch):
    many_files(folder)
    monkeypatch.chdir(folder)
    copy = pickle.dumps(hr.open_array("part*.npy", engine=hr.Engine(threads=1)))
    monkeypatch.chdir("/")
    assert_equal(pickle.loads(copy)[...], ARRAY)


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_a_pytorch_dataset(folder, workers):
    x = hr.open_array(many_files(folder))
    loader = torch.utils.data.DataLoader(x, batch_size=8, num_workers=workers)
    with hr.record() as reports:
        assert_equal(torch.cat(list(loader)).numpy(), ARRAY)
    assert len(reports) == (0 if workers else 3)


@pytest.mark.unsanitized
def test_there_may_be_more_files_than_descriptors(folder):
    pattern = save_parts(folder, np.arange(600).reshape(300, 2))
    code = """
        import glob, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        x = hr.open_array(sys.argv[1])
        print(x[list(range(599, -1, -1))].tolist() == list(range(599, -1, -1)))
        print([chunk.shape[0] for chunk in hr.chunks(glob.glob(sys.argv[1]), rows=500)])
    """
    assert run_python(code, pattern) == ["True", "[500, 100]"]


@pytest.mark.parametrize("store", [many_files, mixed_formats])
def test_chunks_take_an_array_and_a_number_of_rows(folder, store):
    x = hr.open_array(store(folder))
    chunks = list(hr.chunks(x, rows=10, overlap=2, dtype="float64", with_rows=True))
    assert [rows for rows, _ in chunks] == [slice(0, 10), slice(8, 18), slice(16, 23)]
    for rows, chunk in chunks:
        assert_equal(chunk.numpy(), ARRAY[rows].astype(np.float64))
    with pytest.raises(ValueError, match="no new row"):
        hr.chunks(x, rows=2, overlap=2)
    with pytest.raises(ValueError, match="open already"):
        hr.chunks(x, name="x")


def test_matmul_takes_joined_files_and_a_tensor_of_a_model(folder, device):
    random = np.random.default_rng(0)
    a, b = (random.integers(-9, 9, shape).astype(np.float32) for shape in [(90, 70), (70, 40)])
    hr.save({"b": b, "other": a}, folder / "model.safetensors")
    left = hr.open_array(save_parts(folder, np.split(a.astype(">f4"), [1, 50])))
    right = hr.open_array(folder / "model.safetensors", name="b")
    assert_equal(hr.matmul(left, right, device=device, memory_limit="40KiB").numpy(), a @ b)
    with pytest.raises(ValueError, match="also an input"):
        hr.matmul(left, right, folder / "part1.npy")
    np.save(folder / "part0.npy", a[:1])
    with pytest.raises(hr.UnsupportedError, match="one byte order"):
        hr.matmul(hr.open_array(folder / "part*.npy"), right)
