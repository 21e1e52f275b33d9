"""`iter_tensors`."""

import json
import tracemalloc
import weakref

import numpy as np
import pytest
from places import EVERY, assert_same_model
from processes import open_files, wait_until
from references import entry, random_model, raw_safetensors, reference_save, reference_save_shards

import headrace as hr

MODEL = random_model(count=40, shape=(32, 32))
SIZE = 4096


@pytest.fixture
def path(tmp_path):
    return reference_save(MODEL, tmp_path / "m.safetensors")


@pytest.mark.parametrize("place", EVERY)
def test_every_tensor_is_yielded_complete(path, place):
    tensors = {}
    for name, tensor in hr.iter_tensors(path, read_ahead=8 * SIZE, **place.options):
        assert_same_model({name: tensor}, {name: MODEL[name]})
        tensors[name] = tensor
    assert tensors.keys() == MODEL.keys()
    assert all(place.holds(tensor) for tensor in tensors.values())


def test_the_order_is_that_of_the_data_and_not_of_the_header(tmp_path):
    header = {"c": entry("U8", [1], 1, 2), "a": entry("U8", [1], 2, 3), "b": entry("U8", [1], 0, 1)}
    (tmp_path / "m.safetensors").write_bytes(raw_safetensors(header, b"xyz"))
    pairs = [(name, it.tobytes()) for name, it in hr.iter_tensors(tmp_path / "m.safetensors")]
    assert pairs == [("b", b"x"), ("c", b"y"), ("a", b"z")]


def test_one_shard_ends_before_the_next_begins(tmp_path):
    one = np.ones(1)
    reference_save_shards([{"a": one, "c": one}, {"b": one, "d": one}], tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), sort_keys=True))
    assert [name for name, _ in hr.iter_tensors(tmp_path)] == ["a", "c", "b", "d"]


def test_names_slices_and_casts_apply(tmp_path, device):
    a, b = np.arange(6, dtype=np.float32), np.ones(2, np.float32)
    path = reference_save({"a": a, "b": b, "c": b}, tmp_path / "m.safetensors")
    options = {"names": ["b", "a"], "slices": {"a": np.s_[::-2]}, "dtype": "float64"}
    tensors = dict(hr.iter_tensors(path, device=device, **options))
    assert list(tensors) == ["b", "a"]
    assert_same_model(tensors, {"a": a[::-2].astype(float), "b": b.astype(float)})


@pytest.mark.parametrize(("read_ahead", "most"), [(0, 1), (SIZE, 1), ("32KiB", 8), (50_000, 12)])
@pytest.mark.parametrize("taken", [1, 2, 7])
def test_reading_runs_ahead_but_only_within_its_bound(path, device, read_ahead, most, taken):
    tensors = hr.iter_tensors(path, device=device, read_ahead=read_ahead)
    with hr.record() as reports:  # Its end waits for all that has started.
        for _ in range(taken):
            next(tensors)
    ahead = sum(report.bytes for report in reports) // SIZE - taken
    assert most / 2 <= ahead <= most


def test_a_yielded_tensor_is_freed_as_soon_as_it_is_dropped(path, device):
    tensors = hr.iter_tensors(path, device=device)
    reference = weakref.ref(next(tensors)[1])
    assert reference() is None
    assert len(list(tensors)) == len(MODEL) - 1


def test_closing_early_stops_reading_and_lets_go_of_the_file(path, device):
    engine = hr.Engine(threads=2)
    tensors = hr.iter_tensors(path, device=device, read_ahead=8 * SIZE, engine=engine)
    name, first = next(tensors)
    tensors.close()
    assert sum(row.bytes for row in engine.counters()) <= 9 * SIZE
    assert_same_model({name: first}, {name: MODEL[name]})
    wait_until(lambda: str(path.resolve()) not in open_files())


def test_a_save_meanwhile_does_not_mix_two_models(folder):
    hr.save(MODEL, folder, max_shard_size=10 * SIZE)
    tensors = hr.iter_tensors(folder, read_ahead=0)
    first = next(tensors)
    hr.save(random_model(count=40, shape=(32, 32), seed=1), folder, max_shard_size=10 * SIZE)
    assert_same_model(dict([first, *tensors]), MODEL)


def test_an_overwrite_meanwhile_is_an_error(path):
    tensors = hr.iter_tensors(path, read_ahead=0)
    next(tensors)
    path.write_bytes(b"shorter")
    with pytest.raises(hr.FileChangedError):
        list(tensors)


def test_many_names_for_one_tensor_take_memory_in_proportion(folder):
    hr.save({"rows": [np.ones(4)] * 4000}, folder)
    tracemalloc.start()
    try:
        names = [name for name, _ in hr.iter_tensors(folder)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert names == [f"rows.{i}" for i in range(4000)]
    assert peak < 4000 * 2000


def test_bad_arguments_are_refused_by_the_call_itself(path):
    with pytest.raises(hr.NoTensorError):
        hr.iter_tensors(path, names=["absent"])
    with pytest.raises(hr.ArgumentError, match="read_ahead"):
        hr.iter_tensors(path, read_ahead=-1)
