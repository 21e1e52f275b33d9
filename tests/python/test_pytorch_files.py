"""Files of `torch.save`, beside what `torch.load` gives for them."""

import json
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_files
import torch
from pytorch_files import GRID, VIEWS, Callback, assert_same, load_both_ways, rezip

import headrace as hr

save = pytorch_files.save


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_a_training_checkpoint_comes_back_as_from_torch(save, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    tagged = torch.ones(2)
    tagged.note = "an attribute"
    shared = [1, {"a": GRID}]
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "wrapped": (model[0].weight, tagged),
        "integers": [0, -1, 255, 65536, -(2**31), 2**53, -(2**63), 2**64, -(2**72), 3**99, True],
        "floats": [0.1, -0.0, 5e-324, float("inf"), float("nan"), 1 - 2j],
        "text": ["", 'é"\n\0😀', "\udc80", b"", bytes(range(256)), bytearray(b"ab"), None],
        "sets": [set(), {1, (2, "b")}, frozenset({"a"}), Counter("abb"), OrderedDict(b=1, a=2)],
        "paths": [Path("/a/b"), Path(), PurePosixPath("a/b"), PureWindowsPath("C:/a/b")],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.device("cpu"), GRID.shape],
        "spaces": [Namespace(a=1, w=GRID[0]), SimpleNamespace(b=[]), Namespace()],
        "keys": {1: GRID[1], None: 2, ("a", 1): GRID[0, 1], "a.1": GRID[0, 2], 0.5: ()},
        "shared": [shared, shared],
    }
    load_both_ways(save(checkpoint, pickle_protocol=protocol))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_values_and_collections_come_back_as_from_torch(save, protocol):
    grid = np.arange(24, dtype="f4").reshape(2, 3, 4)
    factories = [None, int, float, str, list, set, dict, OrderedDict, Counter, deque]
    checkpoint = {
        "random": (np.random.RandomState(1).get_state(), np.random.PCG64(1).state),
        "scalars": [np.dtype(code).type(3) for code in "?bBhHiIlLefdFD"],
        "text": [np.str_("é€😀"), np.str_(""), np.bytes_(b"a"), np.array(["a", "bc"])],
        "arrays": [grid, grid.T, grid.transpose(1, 0, 2), grid[:, ::2], grid[:0], np.array(1.5)],
        "defaults": [defaultdict(factory, a=GRID) for factory in factories],
        "queues": [deque(), deque([1, {"w": GRID[0]}], maxlen=3)],
        "keys": {np.int8(-3): [GRID[1]], np.str_("é€😀"): [GRID[1]], np.True_: [GRID[1]]},
    }
    _, theirs = load_both_ways(path := save(checkpoint, pickle_protocol=protocol))
    parts = {f"keys.{key}": part for key, part in theirs["keys"].items()}
    parts |= {"queues.1": theirs["queues"][1], "defaults.4": theirs["defaults"][4]}
    for prefix, part in parts.items():
        assert_same(hr.load(path, framework="torch", prefix=prefix), part)


def test_a_loaded_checkpoint_with_deques_and_numpy_keys_can_be_saved(save, folder):
    queues = [deque(), deque([0.5, {"w": GRID}], maxlen=3)]
    labels = {np.int64(-3): "a", (np.float32(0.1), np.True_): {np.uint8(1)}}
    loaded = hr.load(save({"queues": queues, "labels": labels}), framework="torch")
    hr.save(loaded, folder / "again")
    again = hr.load(folder / "again", framework="torch")
    assert_same(again["queues"], queues)
    assert again["labels"] == labels


def test_a_file_of_none_or_of_one_tensor_loads(save):
    load_both_ways(save(None))
    into = torch.zeros_like(GRID)
    assert hr.load(save(GRID), into=into) is into
    assert_same(into, GRID)


def test_a_file_and_a_save_give_the_same_names(save, folder):
    huge = 7**6000
    state = {"a": {"b": GRID[0], "c": GRID[1]}, "a.b": GRID[0, 0], "a.c": 1}
    state |= {key: [torch.ones(2)] for key in (-(2**70), 2**2048 - 1, 2**2048, huge)}
    hr.save(state, folder / "saved.safetensors")
    ours, theirs = (dict(hr.iter_tensors(it, framework="torch")) for it in (save(state), folder))
    assert_same(dict(sorted(ours.items())), dict(sorted(theirs.items())))
    assert_same(ours["a.b"], state["a.b"])
    assert [*hr.load(save(state))] == [*state]
    assert [*hr.load(save({huge: 1, "a": {"w": GRID}}), prefix="a")] == ["w"]
    with pytest.raises(hr.UnsupportedError, match="Callback"):
        hr.load(save({huge: Callback()}))


def test_every_type_loads(save):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 "
    names += "complex128 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e8m0fnu"
    tensors = {name: GRID[0].to(getattr(torch, name), copy=True) for name in names.split()}
    # PyTorch itself cannot read its newer types back from a legacy file.
    assert_same(hr.load(save(tensors), framework="torch"), tensors)
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    loaded = hr.load(save(pairs.view(torch.float4_e2m1fn_x2)), framework="torch")
    assert loaded.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(loaded.view(torch.uint8), pairs)


def test_names_are_the_keys_that_lead_to_the_tensors(save):
    path = save({"a": [GRID[0], {None: GRID[1]}], ("b", 2): GRID[0, 0], "b.2": GRID[0, 1]})
    info = hr.inspect(path)
    assert (info.format, [*info.tensors]) == ("pytorch", ["a.0", "a.1.None", "b.2#2", "b.2"])
    assert [*hr.inspect(save(GRID, "grid.pt")).tensors] == ["grid"]


@pytest.mark.parametrize("as_given", [lambda it: it, lambda it: it.state_dict()])
def test_the_state_of_an_optimizer_is_never_lost_in_silence(save, as_given):
    def trained(steps):
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.randn(3)).sum().backward()
            optimizer.step()
        return model, optimizer

    model, optimizer = trained(2)
    path = save({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    model, fresh = trained(0)
    for strict in True, False:
        with pytest.raises(hr.ArgumentError, match=r"'optimizer\.state\.0\.step'.*load_state_dict"):
            hr.load(path, into={"model": model, "optimizer": as_given(fresh)}, strict=strict)
    fresh.load_state_dict(hr.load(path, prefix="optimizer", framework="torch"))
    assert_same(fresh.state_dict(), optimizer.state_dict())
    model, used = trained(1)
    with pytest.warns(UserWarning, match=r"'optimizer\.param_groups\.0\.lr'.*stay as they are"):
        hr.load(path, into={"model": model, "optimizer": as_given(used)}, strict=False)
    assert_same(used.state_dict(), optimizer.state_dict())


def test_a_module_is_filled(save):
    stored, model = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    hr.load(save(stored.state_dict()), into=model)
    assert_same(model.state_dict(), stored.state_dict())


def test_shards_load_from_a_folder_and_a_url_unless_there_are_safetensors(save, folder, web):
    shards = {"one.bin": {"a": GRID, "tied": GRID}, "two.bin": {"b": VIEWS["transposed"]}}
    for file, tensors in shards.items():
        save(tensors, file)
    files = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    save({"step": 1}, "optimizer.pt")
    for source in folder, web.put_folder("model", folder), [folder / file for file in shards]:
        loaded = hr.load(source, framework="torch")
        assert_same(loaded, shards["one.bin"] | shards["two.bin"])
        assert loaded["tied"] is loaded["a"]
        assert loaded["b"].stride() == VIEWS["transposed"].stride()
    save({"single": GRID}, "pytorch_model.bin")
    assert [*hr.load(folder)] == ["single"]
    hr.save({"safe": GRID}, folder / "model.safetensors")
    assert [*hr.load(folder)] == ["safe"]


@pytest.mark.filterwarnings("error")
def test_several_files_lose_their_plain_values_only_with_a_warning(save):
    first, flat = save({"a": GRID}, "first.pt"), save({"b": GRID}, "flat.pt")
    assert [*hr.load([first, flat])] == ["a", "b"]
    with pytest.warns(UserWarning, match="values that are no tensors"):
        assert [*hr.load([first, save({"b": GRID, "step": 1})])] == ["a", "b"]


def test_a_file_without_checksums_loads(folder):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"w": GRID}, path := folder / "model.pt")
    load_both_ways(path)
    assert not hr.inspect(path).tensors["w"].has_checksum


def test_an_archive_of_a_zip_tool_or_a_big_endian_machine_loads(folder):
    torch.save({"w": VIEWS["transposed"]}, path := folder / "model.pt")
    load_both_ways(rezip(path, lambda it: dict(reversed(it.items())), zipfile.ZIP_DEFLATED))
    swapped = {"byteorder": b"big", "data/0": GRID.numpy().byteswap().tobytes()}
    ours, _ = load_both_ways(rezip(path, lambda it: it | swapped))
    assert torch.equal(ours["w"], VIEWS["transposed"])
