"""`hr.Model` and `hr.Read`."""

import asyncio
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from places import NUMPY, TORCH, assert_same_model
from processes import open_files
from references import random_model, reference_save
from torch import nn

import headrace as hr

MODEL = random_model(count=3, shape=(4, 6))
CUBE = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)


@pytest.fixture
def path(tmp_path):
    return reference_save(MODEL, tmp_path / "m.safetensors", {"step": "7"})


@pytest.fixture
def cube(tmp_path):
    hr.save({"cube": CUBE}, tmp_path / "cube.safetensors")
    with hr.Model(tmp_path / "cube.safetensors") as model:
        yield model


class Window:
    """A strided view of an `hr.Array`, with the place that a NumPy view has in its base."""

    def __init__(self, array, base, view):
        start = array.__cuda_array_interface__["data"][0] + view.ctypes.data - base.ctypes.data
        self.array = array
        self.__cuda_array_interface__ = view.__array_interface__ | {"data": (start, False)}


def filled(model, device, base, reads):
    """A copy of `base` on the device, after reads into the views that functions take of it."""
    memory = base.copy() if device == "cpu" else hr.to_device(base, device)

    def into(view_of):
        return view_of(memory) if device == "cpu" else Window(memory, base, view_of(base))

    report = model.read(hr.Read("cube", index=index, into=into(view)) for index, view in reads)
    return (memory if device == "cpu" else memory.numpy()), report


def test_one_opening_serves_a_listing_and_many_loads(path):
    with hr.Model(path) as model:
        path.unlink()
        assert model.metadata == {"step": "7"}
        assert {name: it.shape for name, it in model.tensors.items()} == dict.fromkeys(
            MODEL, (4, 6)
        )
        assert_same_model(model.load(framework="numpy"), MODEL)
        assert_same_model(model.load(slices={"layer1": 2}), MODEL | {"layer1": MODEL["layer1"][2]})
        with pytest.raises(hr.ArgumentTypeError, match="no option 'name'"):
            model.load(name="layer0")


def test_closing_lets_go_of_the_file_but_not_of_a_load_in_flight(path, device):
    with hr.Model(path) as model:
        pending = model.load_async(device=device)
    tensors = pending.wait()
    assert_same_model(tensors, MODEL)
    assert model.files[0] not in open_files()
    assert pending.done()
    assert pending.wait() is tensors
    assert pending.transfer.wait().bytes == 3 * 4 * 24
    with pytest.raises(hr.ArgumentError, match="closed"):
        model.load()
    with hr.Model(reference_save(MODEL, path.with_name("other"))) as model:
        assert model.files[0] in open_files()
    assert model.files[0] not in open_files()


def test_a_load_can_be_awaited(path):
    async def load():
        return await hr.Model(path).load_async()

    assert_same_model(asyncio.run(load()), MODEL)


def test_a_predicate_selects_stored_and_tied_names(tmp_path):
    one = np.ones(2)
    hr.save({"a": {"w": one, "b": np.zeros(2)}, "head": {"w": one}}, tmp_path)

    def is_weight(name):
        return name.endswith(".w")

    loaded = hr.load(tmp_path, names=is_weight)
    assert list(loaded) == ["a.w", "head.w"]
    assert loaded["a.w"] is loaded["head.w"]
    assert [name for name, _ in hr.iter_tensors(tmp_path, names=is_weight)] == list(loaded)
    into = hr.load(tmp_path, names=is_weight, into={"head.w": 3 * one, "a.b": 3 * one})
    assert_same_model(into, {"head.w": one, "a.b": 3 * one})
    with pytest.raises(ZeroDivisionError):
        hr.load(tmp_path, names=lambda name: 1 / 0)


def test_ties_survive_the_deepest_checkpoint_and_text_that_is_no_unicode(tmp_path):
    one = np.ones(2)
    deep = functools.reduce(lambda inner, _: {"k": inner}, range(62), "\udcff \\ud800 \ud800")
    hr.save({"deep": deep, "a": one, "\U0001f600": one}, tmp_path)
    assert hr.inspect(tmp_path).ties == {"\U0001f600": "a"}
    assert hr.load(tmp_path)["deep"] == deep


def test_a_list_of_files_is_one_model(tmp_path):
    files = [reference_save({name: it}, tmp_path / f"{name}.part") for name, it in MODEL.items()]
    assert_same_model(hr.load(iter(files)), MODEL)
    assert hr.inspect(files).tensors["layer2"].file == str(files[2])
    for name, array in MODEL.items():
        np.save(tmp_path / name, array)
    assert_same_model(hr.load(tmp_path.glob("*.npy")), MODEL)
    with pytest.raises(hr.FormatError, match="'layer0' too"):
        hr.Model([files[0], files[0]])
    with pytest.raises(hr.FormatError, match=r"layer1.npy.*no safetensors"):
        hr.Model([files[0], tmp_path / "layer1.npy"])
    with pytest.raises(hr.ArgumentError, match="empty"):
        hr.Model([])


def test_a_list_of_one_npy_file_gives_a_dict_like_a_longer_one(tmp_path):
    np.save(tmp_path / "cube", CUBE)
    assert_same_model(hr.load(tmp_path.glob("*.npy")), {"cube": CUBE})


@pytest.mark.parametrize("repeat_tied", [False, True])
def test_each_file_of_a_list_keeps_its_ties(tmp_path, repeat_tied):
    for name, array in MODEL.items():
        tied = {name: array, f"{name}.tied": array}
        hr.save(tied, tmp_path / f"{name}.safetensors", repeat_tied=repeat_tied)
    loaded = hr.load(tmp_path.glob("*"))
    assert_same_model({name: loaded[f"{name}.tied"] for name in MODEL}, MODEL)
    assert all(loaded[f"{name}.tied"] is loaded[name] for name in MODEL)


def test_a_list_warns_of_a_later_checkpoint_whose_other_values_it_drops(tmp_path):
    files = [tmp_path / "flat.safetensors", tmp_path / "nested.safetensors"]
    hr.save({"a": CUBE, "b": CUBE}, files[0], repeat_tied=False)
    hr.save({"model": {"w": CUBE}, "step": 3}, files[1])
    with pytest.warns(UserWarning, match="structure of a checkpoint in a later file"):
        assert hr.load(files).keys() == {"a", "b", "model.w"}


def test_a_predicate_that_accepts_no_destination_is_an_error(path):
    with pytest.raises(hr.ArgumentError, match="accepts none"):
        hr.load(path, into={"layer0": np.zeros((4, 6))}, names=lambda name: "Layer" in name)


def test_a_read_guesses_the_float8_type_of_a_void_array_only_if_it_is_unsafe(tmp_path):
    saved = torch.tensor([0.5, 3.0]).to(torch.float8_e5m2)
    np.save(tmp_path / "v", saved.view(torch.uint8).numpy().view("V1"))
    read = hr.Read("v", into=torch.zeros_like(saved))
    with hr.Model(tmp_path / "v.npy") as model:
        with pytest.raises(hr.ArgumentError, match="which float8 type"):
            model.read([read])
        model.read([read], casting="unsafe")
    assert read.into.tolist() == [0.5, 3.0]


def test_a_load_starts_over_if_its_shards_change_but_not_for_ever(tmp_path, monkeypatch):
    hr.save(random_model(count=3, shape=(4, 6), seed=1), tmp_path, max_shard_size=100)
    start, changes = hr.Model._start, [1]

    def start_after_a_change(model, options):
        if changes[0]:
            changes[0] -= 1
            with Path(model.files[1]).open("ab") as shard:
                shard.write(b"!")
            hr.save(MODEL, tmp_path, max_shard_size=100)
        return start(model, options)

    monkeypatch.setattr(hr.Model, "_start", start_after_a_change)
    assert_same_model(hr.load(tmp_path, names=iter(MODEL)), MODEL)
    changes[0] = 1000
    with pytest.raises(hr.FileChangedError):
        hr.load(tmp_path)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize(
    ("index", "view"),
    [
        (..., lambda it: it[:6, :5, :4].T),
        (..., lambda it: it[1:5, 2:7, 3:9]),
        (..., lambda it: it[:4, :6, :5].transpose(0, 2, 1)),
        (..., lambda it: it[7::-2, 1::2, 5::-1]),
        (np.s_[::-1, 2, None, 1::2], lambda it: it[:3, 4:5, 7:3:-1].T),
        (np.s_[3, 1], lambda it: it[:6, 2, 2]),
        (np.s_[:0], lambda it: it[:6, :5, :0].T),
    ],
)
def test_a_strided_view_is_filled_and_its_gaps_are_not(cube, device, dtype, index, view):
    base = np.full((9, 10, 11), -1, dtype)
    found, report = filled(cube, device, base, [(index, view)])
    view(base)[...] = CUBE[index]
    np.testing.assert_array_equal(found, base)
    assert report.verified_bytes == (CUBE.nbytes if index is ... else 0)


def test_a_name_is_read_many_times_into_views_that_interleave(cube, device):
    base = np.zeros((4, 5, 24), np.float32)
    reads = [
        (..., lambda it: it[..., :6]),
        (np.s_[::-1], lambda it: it[..., 6:12]),
        (..., lambda it: it[..., 12::2]),
        (..., lambda it: it[..., 13::2]),
    ]
    found, _ = filled(cube, device, base, reads)
    np.testing.assert_array_equal(found, np.dstack([CUBE, CUBE[::-1], CUBE.repeat(2, axis=2)]))
    with pytest.raises(hr.ArgumentError, match="overlap"):
        filled(cube, device, base, [*reads[1:], (..., lambda it: it[..., 1:7])])


def test_a_view_whose_elements_overlap_or_are_no_whole_steps_apart_is_refused(cube):
    memory = np.zeros(200, np.float32)
    windows = np.lib.stride_tricks.as_strided(memory, (5, 6), (16, 4))
    with pytest.raises(hr.ArgumentError, match=r"'cube'.*overlap"):
        cube.read([hr.Read("cube", index=0, into=windows)])
    assert not memory.any()
    field = np.zeros(6, [("flag", "u1"), ("value", "f4")])["value"]
    with pytest.raises(hr.ArgumentError, match="non-contiguous"):
        cube.read([hr.Read("cube", index=(0, 0), into=field)])


def test_a_read_drops_fractions_only_if_it_is_unsafe(cube):
    row = np.zeros(6, np.int32)
    with pytest.raises(hr.ArgumentError, match="floats are stored"):
        cube.read([hr.Read("cube", index=(0, 1), into=row)])
    cube.read([hr.Read("cube", index=(0, 1), into=row)], casting="unsafe")
    assert row.tolist() == [6, 7, 8, 9, 10, 11]
    with pytest.raises(hr.ArgumentTypeError, match=r"headrace\.Read"):
        cube.read([("cube", row)])


@pytest.mark.parametrize("place", NUMPY + TORCH)
def test_damage_is_found_on_the_way_to_a_strided_view(tmp_path, place):
    hr.save({"cube": CUBE}, file := tmp_path / "m.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pytest.raises(hr.ChecksumError, match="'cube'"):
        hr.load(file, into={"cube": place.put(np.zeros((5, 4, 6))).swapaxes(0, 1)})


@pytest.mark.parametrize("place", TORCH)
def test_a_channels_last_module_is_filled_in_its_own_layout(tmp_path, place):
    saved = nn.Conv2d(3, 4, 2)
    hr.save(saved, tmp_path)
    module = nn.Conv2d(3, 4, 2).to(place.device, memory_format=torch.channels_last)
    hr.load(tmp_path, into=module)
    assert module.weight.stride() == (12, 1, 6, 3)
    assert torch.equal(module.weight.cpu(), saved.weight)


def test_float4_fills_columns_of_pairs(tmp_path):
    pairs = torch.arange(12, dtype=torch.uint8).view(3, 4)
    hr.save({"w": pairs.view(torch.float4_e2m1fn_x2)}, tmp_path)
    wide = torch.zeros(3, 8, dtype=torch.uint8)
    hr.load(tmp_path, into={"w": wide.view(torch.float4_e2m1fn_x2)[:, 2:6]})
    assert torch.equal(wide, nn.functional.pad(pairs, (2, 2)))
    with pytest.raises(hr.ArgumentError, match="non-contiguous"):
        hr.load(tmp_path, into={"w": wide.view(torch.float4_e2m1fn_x2)[:, ::2]})
