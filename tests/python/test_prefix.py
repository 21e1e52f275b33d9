"""`prefix=` and `rename=`, and `into=` with the names that real checkpoints have."""

import argparse
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from places import assert_same_model
from references import random_array, reference_save
from torch import nn

import headrace as hr

A, B, C = (random_array((2, 3), seed=seed) for seed in range(3))
FLAT = {"model.a": A, "model.head.b": B, "models.c": C}


@pytest.fixture
def path(folder):
    return reference_save(FLAT, folder / "m.safetensors")


def saved(state, folder):
    hr.save(state, folder / "run")
    return folder / "run"


def load(path, **options):
    return hr.load(path, framework="numpy", **options)


def network(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    module(torch.randn(2, 2, 3, 3))  # Moves the buffers off their defaults.
    return module


def assert_same_weights(module, expected):
    torch.testing.assert_close(
        list(module.state_dict().values()), list(expected.state_dict().values()), rtol=0, atol=0
    )


@pytest.mark.parametrize("prefix", ["model", "model."])
def test_a_prefix_is_whole_keys_and_is_stripped_in_every_call(path, prefix):
    expected = {"a": A, "head.b": B}
    assert_same_model(load(path, prefix=prefix), expected)
    assert_same_model(dict(hr.iter_tensors(path, prefix=prefix)), expected)
    with hr.Model(path) as model:
        assert_same_model(model.load_async(prefix=prefix).wait(), expected)
        assert_same_model(model.load(prefix=""), FLAT)


def test_the_other_options_take_the_new_names(path):
    naming = {"prefix": "model", "rename": {"head.b": "out.b"}}
    options = {"slices": {"out.b": 1}, "dtype": {"out.b": "float64"}, "device": {"out": "cpu"}}
    expected = {"out.b": B[1].astype("float64")}
    for names in (["out.b"], lambda name: name.startswith("out.")):
        assert_same_model(load(path, names=names, **naming, **options), expected)
    into = {"out": {"b": np.zeros(3)}}
    load(path, into=into, **naming, **options)
    assert_same_model(into["out"], {"b": expected["out.b"]})


def test_a_dict_may_swap_names_and_a_function_sees_each_once(path):
    swapped = load(path, prefix="model", rename={"a": "head.b", "head.b": "a"})
    assert_same_model(swapped, {"head.b": A, "a": B})
    seen = []
    tensors = hr.iter_tensors(path, rename=lambda name: seen.append(name) or name[-1])
    assert_same_model(dict(tensors), {"a": A, "b": B, "c": C})
    assert sorted(seen) == sorted(FLAT)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"prefix": "mod"}, hr.NoTensorError, "below the prefix .mod.*.model., .models."),
        ({"prefix": "model.tail"}, hr.NoTensorError, r"tensors below .model\.head."),
        ({"prefix": "model.a"}, hr.NoTensorError, "no tensor below"),
        ({"prefix": 1}, hr.ArgumentTypeError, "prefix must be a string"),
        ({"prefix": "model", "names": ["model.a"]}, hr.NoTensorError, "its new name, .a."),
        ({"rename": {"model.a": "models.c"}}, hr.ArgumentError, "would both be .models.c."),
        ({"rename": lambda name: "x"}, hr.ArgumentError, "would both be .x."),
        ({"rename": {"absent": "x"}}, hr.NoTensorError, "absent"),
        ({"prefix": "model", "rename": {"model.a": "x"}}, hr.NoTensorError, "without the prefix"),
        ({"rename": lambda name: None}, hr.ArgumentTypeError, "gives for .*NoneType"),
        ({"rename": lambda name: 1 / 0}, ZeroDivisionError, "zero"),
        ({"rename": ["a"]}, hr.ArgumentTypeError, "a dict of names or a function"),
        ({"names": ["model.*"]}, hr.NoTensorError, "Names are exact.*names= a function"),
        ({"names": ["*"], "into": {"a": A.copy()}}, hr.ArgumentError, "Names are exact"),
    ],
)
def test_a_bad_name_is_explained(path, options, error, words):
    with pytest.raises(error, match=words):
        load(path, **options)


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_gives_its_structure_below_the_prefix(folder):
    state = {"runs": [0, {"w": A, "lr": 0.5}], "args": argparse.Namespace(of={"seed": 3}), "n": 1}
    path = saved(state | {("a", 1): {"w": B}}, folder)
    np.testing.assert_equal(load(path, prefix="runs"), state["runs"])
    np.testing.assert_equal(load(path, prefix="runs.1", device="saved"), {"w": A, "lr": 0.5})
    np.testing.assert_equal(load(path, prefix="a.1"), {"w": B})
    assert load(path, prefix="args.of") == {"seed": 3}
    assert_same_model(load(path, prefix="runs", rename=str.upper), {"1.W": A})
    with pytest.raises(hr.NoTensorError, match="no tensor below"):
        load(path, prefix="n")


def test_a_prefix_of_several_places_gives_all_their_tensors(folder):
    with pytest.warns(UserWarning, match="flat dict"):
        loaded = load(saved({"a": {"x": A}, "a.y": B}, folder), prefix="a")
    assert_same_model(loaded, {"x": A, "y": B})


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_prefix_within_keys_gives_the_submodules_own_state_dict(folder, is_nested):
    module = network(0).to(memory_format=torch.channels_last)
    state = nn.ModuleDict({"net": module, "loss": nn.PReLU()}).state_dict()
    path = saved({"state_dict": state} if is_nested else state, folder)
    loaded = hr.load(path, framework="torch", prefix="state_dict.net" if is_nested else "net")
    torch.testing.assert_close(loaded, module.state_dict(), check_stride=is_nested)
    assert loaded._metadata == module.state_dict()._metadata


@pytest.mark.parametrize("repeat_tied", [False, True])
def test_ties_hold_under_new_names_and_to_tensors_outside_the_prefix(folder, repeat_tied):
    hr.save({"first": A, "m.x": A, "m.y": A}, folder, repeat_tied=repeat_tied)
    loaded = load(folder, prefix="m", rename={"x": "first"})
    assert_same_model(loaded, {"first": A, "y": A})
    assert loaded["first"] is loaded["y"]


def test_into_fills_nested_containers_and_the_modules_in_them(folder):
    source, module = network(0), network(1)
    path = saved({"model": source.state_dict(), "state": {0: {"m": A}, 1: [B]}, "step": 5}, folder)
    into = {"model": module, "state": {0: {"m": np.zeros_like(A)}, 1: [np.zeros_like(B)]}}
    assert hr.load(path, into=into) is into
    assert_same_weights(module, source)
    np.testing.assert_equal(into["state"], {0: {"m": A}, 1: [B]})
    with pytest.raises(hr.ArgumentError, match=r"no place for 'model\.1\.weight'"):
        hr.load(path, into={"model": module[:1]})


def test_into_never_leaves_a_plain_value_stale_unless_told_to(folder):
    path = saved({"w": A, "run": {"step": 5}}, folder)
    warns = pytest.warns(UserWarning, match=r"'run\.step' stay as they are")
    for options, outcome in ({"strict": False}, warns), ({"names": ["w"]}, nullcontext()):
        into = {"w": np.zeros_like(A), "run": {"step": 0}}
        with pytest.raises(hr.ArgumentTypeError, match=r"only tensors.*'run\.step'"):
            hr.load(path, into=into)
        assert not into["w"].any()
        with outcome:
            hr.load(path, into=into, **options)
        np.testing.assert_equal(into, {"w": A, "run": {"step": 0}})


def test_into_refuses_a_cycle_and_two_values_of_one_name(path):
    into = {"model": {"a": A.copy()}, "model.a": A.copy()}
    with pytest.raises(hr.ArgumentError, match=r"two of its values have the name 'model\.a'"):
        hr.load(path, into=into)
    into["model"] = into
    with pytest.raises(hr.ArgumentError, match="holds itself"):
        hr.load(path, into=into)


def compiled(module, what):
    if what == "part":
        module[1] = torch.compile(module[1], backend="eager")
    return torch.compile(module, backend="eager") if what == "whole" else module


@pytest.mark.parametrize("stored", ["nothing", "part", "whole"])
@pytest.mark.parametrize("filled", ["nothing", "part", "whole"])
def test_into_takes_compiled_and_channels_last_modules(folder, stored, filled):
    source, module = network(0), network(1).to(memory_format=torch.channels_last)
    strides = module[0].weight.stride()
    path = saved({"model": compiled(source, stored).state_dict()}, folder)
    into = compiled(module, filled)
    hr.load(path, into=into, prefix="model")
    assert_same_weights(module, source)
    assert module[0].weight.stride() == strides != source[0].weight.stride()
    hr.load(path, into=into, prefix="model", names=["1.bias"])
    lacking = compiled(nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3)), filled)
    with pytest.raises(hr.ArgumentError, match=r"no place for '\S*0\.bias'\."):
        hr.load(path, into=lacking, prefix="model")


@pytest.mark.parametrize("as_dict", [False, True])
def test_other_names_are_listed_five_a_side_with_the_remedy(folder, as_dict):
    module = nn.Sequential(*(nn.Linear(1, 1) for _ in range(4)))
    path = saved({"net": module.state_dict()}, folder)
    with pytest.raises(hr.NoTensorError, match=r"give prefix= or rename=\.$") as caught:
        hr.load(path, into=module.state_dict() if as_dict else module)
    message = str(caught.value)
    assert (message.count("'net."), message.count("'"), message.count("and 3 more")) == (5, 20, 2)
