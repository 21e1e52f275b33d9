"""Batches for a training loop: their rows, their order, their ranks and their state."""

import contextlib
import itertools
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from indices import assert_equal
from machine import GPU
from places import CUPY, EVERY, TORCH, to_numpy
from streams import CachingFramework, Stream

import headrace as hr

X = np.arange(100 * 6, dtype=np.float32).reshape(100, 2, 3)
Y = np.arange(100, dtype=np.uint16)


@pytest.fixture
def x(folder):
    for number, part in enumerate(np.split(X, [30, 31])):
        np.save(folder / f"x{number}.npy", part)
    return hr.open_array(folder / "x*.npy")


@pytest.fixture
def y(folder):
    np.save(folder / "y.npy", Y)
    return hr.open_array(folder / "y.npy")


def zeros(folder, rows):
    with (folder / f"{rows}.bin").open("wb") as file:
        file.truncate(rows)
    return hr.open_array(folder / f"{rows}.bin", raw=True)


def values(loader):
    return [batch.numpy().tolist() for batch in loader]


@pytest.mark.parametrize("place", EVERY)
def test_kept_batches_are_aligned_and_have_each_row_once(x, y, place):
    loader = hr.batches({"x": x, "y": y}, 8, shuffle=True, dtype={"y": "int32"}, **place.options)
    kept = list(loader)
    assert len(kept) == len(loader) == 13
    assert place.holds(kept[0]["x"])
    rows = np.concatenate([to_numpy(batch["y"]) for batch in kept])
    assert_equal(np.sort(rows), Y.astype(np.int32))
    assert_equal(np.concatenate([to_numpy(batch["x"]) for batch in kept]), X[rows])


def test_a_batch_has_the_structure_of_the_arrays(folder, x, y):
    first = next(
        iter(hr.batches((x, folder / "y.npy"), 3, dtype=[None, "int8"], framework="numpy"))
    )
    assert type(first) is tuple
    assert_equal(first[0], X[:3])
    assert_equal(first[1], np.int8([0, 1, 2]))
    for rows, [batch] in hr.batches([y], 7, shuffle=True, with_rows=True):
        assert batch.numpy().tolist() == rows


def test_one_type_for_several_arrays_leaves_the_labels_alone(x, y):
    first = next(iter(hr.batches([x, y], 4, dtype="bfloat16")))
    assert [tensor.dtype for tensor in first] == ["bfloat16", "uint16"]
    assert next(iter(hr.batches(y, 4, dtype="float32"))).dtype == "float32"
    with pytest.raises(ValueError, match="a type for each"):
        hr.batches([y, y], 4, dtype="float32")


@given(st.integers(0, 70), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.booleans())
def test_ranks_share_the_rows_in_equally_many_batches(
    folder, rows, size, ranks, shuffle, drop_last
):
    array = zeros(folder, rows)
    options = {"shuffle": shuffle, "ranks": ranks, "drop_last": drop_last, "with_rows": True}
    count = rows // (size * ranks) if drop_last else -(-rows // (size * ranks))
    if rows < count * ranks:
        with pytest.raises(ValueError, match="drop_last"):
            hr.batches(array, size, **options)
        return
    seen = []
    for rank in range(ranks):
        batches = [taken for taken, _ in hr.batches(array, size, rank=rank, **options)]
        sizes = list(map(len, batches))
        assert len(sizes) == count
        assert sizes == sorted(sizes, reverse=True)
        assert set(sizes) <= ({size} if drop_last else set(range(1, size + 1)))
        seen += itertools.chain(*batches)
    assert len(seen) == len(set(seen)) == (count * size * ranks if drop_last else rows)
    assert shuffle or seen == list(range(len(seen)))


def test_the_order_depends_only_on_the_seed_and_the_epoch(x, y):
    def order(array, size, epoch=0, ranks=1, **options):
        rows = []
        for rank in range(ranks):
            loader = hr.batches(
                array, size, shuffle=True, rank=rank, ranks=ranks, with_rows=True, **options
            )
            loader.set_epoch(epoch)
            rows += itertools.chain(*(taken for taken, _ in loader))
        return tuple(rows)

    assert order(y, 10) == order(x, 7, ranks=3, read_ahead=0)
    assert len({order(y, 10), order(y, 10, epoch=1), order(y, 10, seed=1), tuple(Y)}) == 4


def test_a_trillion_rows_are_shuffled_evenly_with_no_memory_for_each(folder):
    loader = hr.batches(zeros(folder, 10**12), 1000, shuffle=True, with_rows=True, read_ahead=0)
    loader.load_state_dict(loader.state_dict() | {"batch": len(loader) - 1})
    [(rows, _)] = loader
    assert len(set(rows)) == 1000
    assert np.histogram(rows, 10, (0, 10**12))[0].min() > 60
    assert abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 0.15


@pytest.mark.parametrize("taken", [0, 5, 17])
def test_a_state_resumes_within_an_epoch_on_any_rank(y, taken):
    def loader_of(rank, seed=3):
        loader = hr.batches(y, 3, shuffle=True, seed=seed, rank=rank, ranks=2)
        loader.set_epoch(2)
        return loader

    first = loader_of(0)
    values(itertools.islice(first, taken))
    resumed = loader_of(1, seed=0)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    resumed.set_epoch(resumed.epoch)
    assert values(resumed) == values(loader_of(1))[taken:]
    assert values(resumed) == values(loader_of(1))
    resumed.set_epoch(3)
    assert (resumed.state_dict()["epoch"], resumed.state_dict()["batch"]) == (3, 0)


def test_a_state_of_other_settings_is_refused(y):
    loader = hr.batches(y, 4)
    with pytest.raises(ValueError, match="batch_size=5, but this loader 4"):
        loader.load_state_dict(hr.batches(y, 5).state_dict())
    with pytest.raises(ValueError, match="too large"):
        loader.load_state_dict(loader.state_dict() | {"batch": 26})
    with pytest.raises(ValueError, match="has no 'batch'"):
        loader.load_state_dict({})


@pytest.mark.parametrize(("read_ahead", "most"), [(0, 2), (9 * 24, 9), ("1GB", 96)])
def test_no_more_is_read_ahead_than_was_allowed(x, read_ahead, most):
    with hr.record() as reports:
        batches = iter(hr.batches(x, 1, shuffle=True, read_ahead=read_ahead))
        next(batches)
    assert sum(report.bytes for report in reports) == most * 24


@pytest.mark.parametrize("lost", [2, 6000])
def test_many_short_rows_of_many_files_are_right_until_one_is_cut_short(folder, device, lost):
    tokens = np.arange(5 * 4001, dtype=np.uint16).reshape(5, -1)
    for number, part in enumerate(tokens):
        part.tofile(folder / f"{number}.bin")
    windows = np.lib.stride_tricks.sliding_window_view(tokens, 5, 1)[:, ::4].reshape(-1, 5)
    array = hr.open_array(folder / "*.bin", dtype="uint16", window=5, step=4)
    loader = hr.batches(array, 1500, shuffle=True, with_rows=True, device=device)
    for rows, batch in loader:
        assert_equal(batch.numpy(), windows[rows])
    os.truncate(folder / "3.bin", tokens[3].nbytes - lost)
    with pytest.raises(hr.FileChangedError, match=r"3\.bin"):
        list(loader)


def test_a_failed_batch_is_not_skipped_or_counted(folder, y):
    loader = hr.batches(y, 10, read_ahead=0)
    np.save(folder / "y.npy", Y[:50])
    with pytest.raises(hr.FileChangedError):
        list(loader)
    assert loader.state_dict()["batch"] == 0


@pytest.mark.parametrize(
    ("arrays", "options", "error", "words"),
    [
        (lambda x: [], {}, ValueError, "no arrays"),
        (lambda x: [x, X], {}, TypeError, "open_array"),
        (lambda x: [x, x._paths[0]], {}, ValueError, "100 rows, but another 30"),
        (lambda x: x, {"batch_size": 0}, ValueError, "is 0"),
        (lambda x: x, {"rank": 2, "ranks": 2}, ValueError, "no rank 2"),
        (lambda x: {"x": x}, {"dtype": {"z": "int8"}}, ValueError, "'z'"),
        (lambda x: [x], {"dtype": ["int8", "int8"]}, ValueError, "as many types"),
        (lambda x: x, {"dtype": "complex64"}, hr.UnsupportedError, "no cast"),
    ],
)
def test_what_cannot_work_is_refused_at_the_call(x, arrays, options, error, words):
    with pytest.raises(error, match=words):
        hr.batches(arrays(x), **{"batch_size": 4} | options)


@pytest.mark.gpu
def test_dropped_batches_are_reused_only_after_the_work_on_their_stream(x):
    seen = [hr.empty((5, 2, 3)) for _ in range(20)]
    addresses = set()
    with Stream() as stream, contextlib.ExitStack() as holds:
        loader = hr.batches(x, 5, device=GPU, stream=stream, read_ahead=6 * 120)
        for number, batch in enumerate(loader):
            if number == 8:
                holds.enter_context(stream.held(seconds=0.2))
            stream.copy(seen[number], batch)
            addresses.add(batch.__cuda_array_interface__["data"][0])
    assert_equal(np.concatenate([each.numpy() for each in seen]), X)
    assert len(addresses) <= 8


@pytest.mark.gpu
def test_the_current_stream_may_change_between_batches(x, monkeypatch):
    with Stream() as first, Stream() as second:
        framework = CachingFramework(monkeypatch, first)
        batches = iter(hr.batches(x, 25, device=GPU))
        kept = [next(batches)]
        framework.current = second
        kept += batches
        assert_equal(np.concatenate([each.numpy() for each in kept]), X)


@pytest.mark.parametrize("place", TORCH[1:] + CUPY)
def test_slow_kernels_see_their_own_batches(folder, place):
    rows = np.repeat(np.arange(512, dtype=np.float32), 1 << 14).reshape(512, -1)
    np.save(folder / "rows.npy", rows)
    busy = place.put(np.ones((4096, 4096), np.float32))
    sums, expected = [], []
    options = {"shuffle": True, "with_rows": True, "read_ahead": "4MiB", **place.options}
    for taken, batch in hr.batches(folder / "rows.npy", 8, **options):
        busy @ busy
        sums.append(batch.mean(1))
        expected += taken
    assert_equal(np.concatenate([to_numpy(each) for each in sums]), np.float32(expected))
