"""Nested structures, ties and devices."""

import collections
import enum
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from processes import wait_until

import headrace as hr

ROOT = Path(__file__).resolve().parents[2]

plain = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.binary(max_size=5),
    st.text(st.characters(), max_size=5),
)
keys = st.sampled_from(["a", "a.0", "0", "0#2", "", "é", 0, 1, -(2**70), None, 0.5, b"k"])
arrays = hnp.arrays(st.sampled_from(["u1", "f4"]), hnp.array_shapes(min_dims=0, min_side=0))
values = st.recursive(
    plain | arrays,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


def canonical(value):
    """Equal only for equal types, orders and bits."""
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(repr(key), canonical(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [canonical(item) for item in value]
    return repr(value)


@given(state=st.dictionaries(keys, values) | st.lists(values), limit=st.sampled_from([None, 16]))
def test_any_structure_comes_back_as_it_was(folder, state, limit):
    hr.save(state, folder, max_shard_size=limit)
    assert canonical(hr.load(folder, framework="numpy")) == canonical(state)


def test_the_file_is_ordinary_safetensors_with_the_documented_entry(tmp_path):
    one = np.ones(2)
    state = {"a": [one, 2**60, 0.5], 3: (None, one), "c": collections.Counter({5: 1})}
    hr.save(state, tmp_path / "m.safetensors")
    with safetensors.safe_open(tmp_path / "m.safetensors", "numpy") as file:
        assert file.keys() == ["a.0"]
        assert json.loads(file.metadata()["headrace.checkpoint"]) == {
            "version": 1,
            "structure": {
                "dict": [
                    ["a", [{"tensor": "a.0"}, {"int": hex(2**60)}, {"float": (0.5).hex()}]],
                    [3, {"tuple": [None, {"tensor": "3.1"}]}],
                    ["c", {"counter": [[5, 1]]}],
                ]
            },
            "ties": {"3.1": "a.0"},
            "device": "host",
            "elsewhere": {},
        }
    assert canonical(hr.load(tmp_path / "m.safetensors", framework="numpy")) == canonical(state)


@pytest.fixture
def tied(tmp_path):
    weight = torch.nn.Parameter(torch.arange(6.0).view(2, 3))
    state = {"embed": weight, "row": weight[0], "head": weight.detach(), "turned": weight.T}
    assert hr.save(state, tmp_path, repeat_tied=False).bytes == 4 * (6 + 3 + 6)
    return tmp_path


def test_tied_tensors_are_stored_once_and_come_back_as_one(tied):
    loaded = hr.load(tied, framework="torch")
    assert list(loaded) == ["embed", "row", "turned", "head"]
    assert loaded["head"] is loaded["embed"]
    assert loaded["turned"].tolist() == [[0, 3], [1, 4], [2, 5]]
    pairs = list(hr.iter_tensors(tied))
    assert [name for name, _ in pairs] == ["embed", "head", "row", "turned"]
    assert pairs[0][1] is pairs[1][1]


def test_a_tied_name_serves_wherever_a_stored_one_does(tied):
    options = {"framework": "numpy", "slices": {"head": 1}, "dtype": {"head": "int8"}}
    assert canonical(hr.load(tied, names=["head"], **options)) == canonical(
        {"head": np.int8([3, 4, 5])}
    )
    assert [name for name, _ in hr.iter_tensors(tied, names=["head"])] == ["head"]
    untied = hr.load(tied, into={"embed": np.zeros((2, 3)), "head": np.zeros((2, 3))})
    assert untied["embed"].tolist() == untied["head"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert hr.inspect(tied).ties == {"head": "embed"}


def test_a_slice_or_cast_of_one_tied_name_leaves_its_twin_alone(tied):
    options = {"framework": "numpy", "slices": {"head": 1}, "dtype": {"embed": "int8"}}
    for loaded in (hr.load(tied, **options), dict(hr.iter_tensors(tied, **options))):
        assert canonical(loaded["head"]) == canonical(np.float32([3, 4, 5]))
        assert canonical(loaded["embed"]) == canonical(np.int8([[0, 1, 2], [3, 4, 5]]))
    into = {"embed": np.zeros((2, 3)), "head": np.zeros(3)}
    assert hr.load(tied, into=into, slices={"head": 1})["head"].tolist() == [3, 4, 5]


def test_ties_hold_for_views_that_are_not_contiguous_and_can_be_spelled_out(tmp_path):
    weight = torch.ones(2, 3)
    state = {np.str_(name): weight.T for name in "abc"}
    hr.save(state, tmp_path, repeat_tied=False)
    assert hr.inspect(tmp_path).ties == {"b": "a", "c": "a"}
    assert [name for name, _ in hr.iter_tensors(tmp_path)] == ["a", "b", "c"]
    hr.save(state, tmp_path, repeat_tied=True)
    assert safetensors.numpy.load_file(tmp_path / "model.safetensors").keys() == {"a", "b", "c"}


def test_only_the_first_shard_describes_the_whole(tmp_path):
    hr.save([np.ones(1), np.ones(1), None], tmp_path, max_shard_size=8)
    files = map(Path, hr.inspect(tmp_path).files)
    assert [b"headrace.checkpoint" in file.read_bytes() for file in files] == [True, False]


def test_an_objects_state_keeps_its_nones(tmp_path):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    schedule.extra = None
    hr.save(schedule, tmp_path)
    assert hr.load(tmp_path) == schedule.state_dict()


@pytest.mark.gpu
def test_saved_puts_each_tensor_back_where_it_was(tmp_path):
    on_gpu = [hr.to_device(np.full(3, value)) for value in (1, 2)]
    hr.save({"weights": on_gpu, "random": np.arange(3)}, tmp_path)
    loaded = hr.load(tmp_path, device="saved")
    arrays = [*loaded["weights"], loaded["random"]]
    assert [(a.device, a.numpy()[2]) for a in arrays] == [("cuda:0", 1), ("cuda:0", 2), ("host", 2)]
    assert hr.load(tmp_path)["weights"][0].device == "host"


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize("value", [object(), {1}, Colour.RED, torch.nn.ReLU(), {(1, 2): 0}])
def test_what_cannot_be_stored_is_refused_by_its_place(tmp_path, value):
    for save in (hr.save, hr.save_async):
        with pytest.raises(hr.ArgumentTypeError, match=r"\['optimizer'\]\[1\]"):
            save({"w": np.ones(1), "optimizer": [0, value]}, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_the_deepest_nesting_loads_and_a_cycle_is_refused(tmp_path):
    state = 1
    for _ in range(64):
        state = {0: state}
    hr.save(state, tmp_path)
    assert hr.load(tmp_path) == state
    state["self"] = state
    with pytest.raises(hr.ArgumentError, match="holds itself"):
        hr.save(state, tmp_path)


def rewritten(path, tensors, change=lambda text: text):
    hr.save({"model": {"w": np.ones(2)}, "step": 1}, path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {key: change(text) for key, text in file.metadata().items()}
    safetensors.numpy.save_file(tensors, path, metadata)
    return path


def test_an_entry_that_another_tool_has_kept_counts_only_for_the_same_names(tmp_path):
    path = tmp_path / "m.safetensors"
    assert hr.load(rewritten(path, {"model.w": np.zeros(3)}))["model"]["w"].shape == (3,)
    with pytest.warns(UserWarning, match="flat dict"):
        assert list(hr.load(rewritten(path, {"w": np.zeros(3)}))) == ["w"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version":1', '"version":3', "later Headrace"),
        ('"dict"', '"pickle"', "cannot be read"),
        ('"ties":{}', '"ties":{"x":1}', "cannot be read"),
        ('"model.w"', "[" * 5000, "cannot be read"),
    ],
)
def test_a_damaged_or_later_entry_is_refused(tmp_path, old, new, words):
    path = rewritten(
        tmp_path / "m.safetensors", {"model.w": np.ones(2)}, lambda t: t.replace(old, new)
    )
    with pytest.raises(hr.FormatError, match=words):
        hr.load(path)


@pytest.mark.slow
def test_a_run_that_is_killed_and_resumed_matches_an_unbroken_one(tmp_path):
    def start(name):
        command = [sys.executable, ROOT / "examples/resume_training.py", tmp_path / name]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    with start("unbroken") as unbroken, start("broken") as broken:
        while broken.poll() is None and not (tmp_path / "broken").exists():
            time.sleep(0.001)
        wait_until((tmp_path / "broken/model.safetensors").exists)
        broken.kill()
        expected = unbroken.communicate()[0].splitlines()
    with start("broken") as resumed:
        first, last = resumed.communicate()[0].splitlines()
    assert 0 < int(first.removeprefix("resumed at step ")) <= 400
    assert expected == ["started afresh", last]
