"""Nested structures, ties and devices."""

import argparse
import collections
import enum
import json
import subprocess
import sys
import time
import types
from pathlib import Path, PurePosixPath, PureWindowsPath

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


SETTINGS = [
    *(Path("runs/é"), PurePosixPath("/data"), PureWindowsPath("C:/data")),
    *(torch.bfloat16, torch.device("cuda:1"), torch.device("meta"), torch.Size([2, 3])),
    *(set(), {"a", 1, (2.5, None)}, frozenset({frozenset({1})})),
    *(argparse.Namespace(lr=0.1, out=Path("out")), types.SimpleNamespace(sizes=[1, (2,)])),
    {(1, ("a",)): 0, torch.float16: 1, Path("a"): 2, frozenset("ab"): 3},
]


def entry_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["headrace.checkpoint"])


@pytest.mark.parametrize("value", SETTINGS, ids=lambda value: type(value).__name__)
def test_settings_come_back_equal_and_of_their_type(folder, value):
    hr.save({"value": value}, folder / "m.safetensors")
    loaded = hr.load(folder / "m.safetensors")["value"]
    assert (type(loaded), loaded) == (type(value), value)
    assert entry_of(folder / "m.safetensors")["version"] == 3


def test_tensors_below_namespaces_and_tuple_keys_keep_their_names_and_ties(folder):
    weight = np.arange(3)
    hr.save({"ns": argparse.Namespace(w=weight), ("a", 1): weight}, folder)
    assert hr.inspect(folder).ties == {"a.1": "ns.w"}
    loaded = hr.load(folder, framework="numpy")
    assert loaded["ns"].w is loaded["a", 1]
    assert loaded["ns"].w.tolist() == [0, 1, 2]


def test_a_set_is_stored_in_an_order_that_all_processes_share(folder):
    hr.save({"tags": set("hgfedcba")}, folder / "m.safetensors")
    expected = {"dict": [["tags", {"set": list("abcdefgh")}]]}
    assert entry_of(folder / "m.safetensors")["structure"] == expected


def test_a_refusal_says_what_may_be_saved_and_offers_a_state_dict(folder):
    with pytest.raises(hr.ArgumentTypeError, match=r"type ReLU.*may hold.*Save its state_dict\(\)"):
        hr.save({"model": torch.nn.ReLU()}, folder)
    with pytest.raises(hr.ArgumentTypeError, match=r"type range.*may hold.*namespaces\.$"):
        hr.save({"steps": range(3)}, folder)


@pytest.mark.parametrize(
    "value", [object(), {object()}, Colour.RED, torch.nn.ReLU(), {(1, Colour.RED): 0}]
)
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
        ('"version":1', '"version":4', "later Headrace"),
        ('"dict"', '"pickle"', "cannot be read"),
        ('"step",1', '"step",{"set":[[]]}', "cannot be read"),
        ('"step",1', '"step",{"torch_size":["x"]}', "cannot be read"),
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


def with_step(folder, node):
    def change(text):
        return text.replace('"step",1', f'"step",{json.dumps([node])}')

    return rewritten(folder / "m.safetensors", {"model.w": np.ones(2)}, change)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ({"object": "lightning.Callback"}, "the class 'lightning.Callback'"),
        ({"torch_dtype": "load"}, "dtype 'load' of PyTorch.*does not have"),
        ({"torch_device": "abacus"}, "device 'abacus' of PyTorch.*does not have"),
    ],
)
def test_what_cannot_be_rebuilt_blocks_only_the_loads_that_would_give_it(folder, node, words):
    path = with_step(folder, node)
    refusal = rf"\['step'\]\[0\] is .*{words}.*prefix='model'.*names="
    with hr.record() as reports, pytest.raises(hr.UnsupportedError, match=refusal):
        hr.load(path)
    assert not reports
    with pytest.raises(hr.UnsupportedError, match=words):
        hr.load(path, prefix="step")
    assert list(hr.load(path, prefix="model")) == ["w"]
    assert list(hr.load(path, names=["model.w"])) == list(hr.inspect(path).tensors) == ["model.w"]
    assert hr.load(path, into={"model": {"w": np.zeros(2)}})["model"]["w"].all()


def test_pytorch_is_needed_only_to_rebuild_its_own_values(folder, monkeypatch):
    path = with_step(folder, {"torch_dtype": "float16"})
    monkeypatch.setitem(sys.modules, "torch", None)
    assert list(hr.load(path, prefix="model")) == ["w"]
    with pytest.raises(hr.UnsupportedError, match="PyTorch, which is not installed"):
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
