"""What `save` writes, what it leaves alone and what it refuses."""

import array
import json
import os
import stat

import numpy as np
import pytest
import torch
from machine import GPU
from places import CUPY, JAX, NUMPY, TORCH, assert_same_model
from references import random_model, reference_load, reference_save, reference_save_shards

import headrace as hr

OLD, NEW = random_model(count=5, seed=1), random_model()
LIMITS = [pytest.param(None, id="single"), pytest.param(2048, id="sharded")]


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def modes_in(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.fixture
def umask():
    previous = os.umask(0o027)
    yield
    os.umask(previous)


def test_shards_and_index_are_as_transformers_names_them(tmp_path):
    hr.save(NEW, tmp_path / "made" / "too", max_shard_size="2KiB")
    files = contents_of(tmp_path / "made" / "too")
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    assert json.loads(files.pop("model.safetensors.index.json")) == {
        "metadata": {"total_size": 4096},
        "weight_map": {"layer0": first, "layer1": first, "layer2": second, "layer3": second},
    }
    assert files.keys() == {first, second}


@pytest.mark.parametrize("before", LIMITS)
@pytest.mark.parametrize("after", LIMITS)
def test_a_save_over_either_layout_leaves_only_the_new_weights(folder, before, after):
    hr.save(OLD, folder, max_shard_size=before)
    for _ in range(2):  # The second finds its shards' names in use.
        hr.save(NEW, folder, max_shard_size=after)
        assert_same_model(reference_load(folder), NEW)
        shards = {f"model-0000{number}-of-00002.safetensors" for number in (1, 2)}
        names = {*shards, "model.safetensors.index.json"} if after else {"model.safetensors"}
        assert contents_of(folder).keys() == names


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("was_sharded", [False, True])
def test_neighbours_and_the_targets_of_links_are_untouched(folder, limit, was_sharded):
    blobs, snapshot = folder / "blobs", folder / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    if was_sharded:
        reference_save_shards([{name: it} for name, it in list(OLD.items())[:2]], blobs)
    else:
        reference_save(OLD, blobs / "model.safetensors")
    (blobs / "tokenizer.json").write_text("{}")
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    (snapshot / "config.json").write_text("[]")
    reference_save(OLD, snapshot / "adapter_model.safetensors")
    targets = contents_of(blobs)
    neighbours = {n: it for n, it in contents_of(snapshot).items() if not n.startswith("model")}

    hr.save(NEW, snapshot, max_shard_size=limit)
    assert_same_model(reference_load(snapshot), NEW)
    assert contents_of(blobs) == targets
    assert contents_of(snapshot).items() >= neighbours.items()
    assert (snapshot / "tokenizer.json").is_symlink()


def test_what_is_saved_to_a_folder_is_what_loads_from_it(folder):
    snapshot = folder / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    reference_save(OLD, snapshot / "model.safetensors")
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("abc123")
    hr.save(NEW, folder)
    assert_same_model(hr.load(folder), NEW)


@pytest.mark.usefixtures("umask")
@pytest.mark.parametrize("name", ["m.safetensors", "m.npz"])
def test_a_file_follows_the_umask_and_then_keeps_its_mode(folder, name):
    hr.save(OLD, folder / name)
    assert modes_in(folder) == {0o640}
    (folder / name).chmod(0o604)
    hr.save(NEW, folder / name)
    assert modes_in(folder) == {0o604}


@pytest.mark.usefixtures("umask")
@pytest.mark.parametrize("before", LIMITS)
@pytest.mark.parametrize("after", LIMITS)
def test_a_private_model_stays_private_in_any_layout(folder, before, after):
    model = folder / "model"
    hr.save(OLD, model, max_shard_size=before)
    assert (modes_in(folder), modes_in(model)) == ({0o750}, {0o640})
    for path in model.iterdir():
        path.chmod(0o600)
    hr.save(NEW, model, max_shard_size=after)
    assert modes_in(model) == {0o600}


def old_shards(folder, *modes):
    hr.save({"b": bytearray(1), "c": bytearray(1)}, folder, max_shard_size=1)
    shards = sorted(folder.glob("*.safetensors"))
    for shard, mode in zip(shards, modes, strict=True):
        shard.chmod(mode)
    return shards


def modes_after_a_save(folder, limit):
    hr.save(NEW, folder, max_shard_size=limit)
    return {path.stat().st_mode & 0o777 for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize(("modes", "common"), [((0o644, 0o600), 0o600), ((0o660, 0o644), 0o640)])
def test_new_weights_get_only_the_rights_that_all_old_shards_gave(folder, limit, modes, common):
    old_shards(folder, *modes)
    assert modes_after_a_save(folder, limit) == {common}


def test_nobody_gains_from_old_shards_of_different_owners_and_groups(folder):
    if os.getuid() != 0:
        pytest.skip("only root can become another user")
    for number, shard in enumerate(old_shards(folder, 0o640, 0o640), 61001):
        os.chown(shard, number, number)
    assert modes_after_a_save(folder, None) == {0o600}
    assert (folder / "model.safetensors").stat().st_uid == 0


@pytest.mark.parametrize("place", TORCH)
def test_pytorch_views_are_saved_as_the_user_sees_them(folder, place):
    real = np.arange(12, dtype=np.float32).reshape(3, 4)
    both = (real + 1j * (real + 1)).astype(np.complex64)
    tensor, pair = place.put(real), place.put(both)
    cases = {
        "parameter": (torch.nn.Parameter(tensor), real),
        "result": (torch.nn.Parameter(tensor) * 2, real * 2),
        "transposed": (tensor.T, real.T),
        "row": (tensor[1], real[1]),
        "expanded": (tensor[0].expand(2, 4), real[[0, 0]]),
        "conjugated": (pair.conj(), both.conj()),
        "negated": (pair.conj().imag, -both.imag),
        "negated scalar": (pair.conj().imag[1, 1], np.asarray(-both.imag[1, 1])),
    }
    hr.save({name: given for name, (given, _) in cases.items()}, folder)
    assert_same_model(reference_load(folder), {name: seen for name, (_, seen) in cases.items()})


@pytest.mark.parametrize("place", NUMPY + CUPY + JAX)
def test_other_frameworks_views_are_saved_as_the_user_sees_them(folder, place):
    def views_of(tensor):
        return {"transposed": tensor.T, "reversed": tensor[::-1], "element": tensor[1, 2]}

    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    hr.save(views_of(place.put(values)), folder)
    assert_same_model(reference_load(folder), views_of(values))


def test_a_module_is_saved_with_its_buffers(folder):
    module = torch.nn.BatchNorm1d(3)
    module(torch.arange(6.0).reshape(2, 3))
    hr.save(module, folder)
    assert_same_model(module.state_dict(), reference_load(folder))


def test_buffers_are_saved_with_their_types(folder):
    hr.save({"bytes": memoryview(b"ab"), "doubles": array.array("d", [1.5])}, folder)
    expected = {"bytes": np.array([97, 98], np.uint8), "doubles": np.array([1.5])}
    assert_same_model(reference_load(folder), expected)


@pytest.mark.gpu
def test_tensors_may_be_on_several_devices(folder):
    devices = [GPU, "cpu", hr.gpu_count() - 1, "cpu"]
    hr.save({n: hr.to_device(NEW[n], it) for n, it in zip(NEW, devices, strict=True)}, folder)
    assert_same_model(reference_load(folder), NEW)


@pytest.mark.parametrize(
    ("tensors", "options", "error", "words"),
    [
        ({"w": np.ones(1, np.complex128)}, {}, ValueError, "w.*complex128"),
        ({"w": np.array(["text"])}, {}, ValueError, "w.*U4"),
        ({"w": np.array([None])}, {}, ValueError, "w.*pickle"),
        ({"w": torch.ones(1, device="meta")}, {}, ValueError, "w.*meta"),
        ({"w": torch.ones(1).to_sparse()}, {}, ValueError, "w.*sparse"),
        ({"w": range(2)}, {}, TypeError, "w.*range"),
        ({"\ud800": np.ones(1)}, {}, ValueError, "Unicode"),
        ({"__metadata__": np.ones(1)}, {}, ValueError, "reserves"),
        (np.ones(1), {}, TypeError, "dict"),
        (NEW, {"metadata": {"step": 3}}, TypeError, "step"),
        (NEW, {"max_shard_size": 0}, ValueError, "max_shard_size"),
        (NEW, {"max_shard_size": "plenty"}, ValueError, "plenty"),
    ],
)
def test_a_refused_save_changes_nothing(folder, tensors, options, error, words):
    reference_save(OLD, folder / "model.safetensors")
    before = contents_of(folder)
    with pytest.raises(error, match=words) as caught:
        hr.save(tensors, folder, **options)
    assert isinstance(caught.value, hr.Error)
    assert contents_of(folder) == before


@pytest.mark.parametrize(
    ("name", "tensors", "options", "words"),
    [
        ("m.pt", NEW, {}, "safetensors"),
        ("m.npy", NEW, {}, "one array"),
        ("m.npz", NEW, {"metadata": {"a": "b"}}, "metadata"),
        ("m.npz", {"w": torch.ones(1, dtype=torch.bfloat16)}, {}, "bfloat16"),
        ("m.safetensors", NEW, {"max_shard_size": 1024}, "folder"),
        ("m\0.safetensors", NEW, {}, "null"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(folder, name, tensors, options, words):
    with pytest.raises(ValueError, match=words):
        hr.save(tensors, folder / name, **options)
    assert not contents_of(folder)


def test_a_header_that_readers_would_refuse_is_not_written(folder):
    with pytest.raises(hr.ArgumentError, match="header would be too large"):
        hr.save(NEW, folder / "m.safetensors", metadata={"notes": "x" * 100_000_000})
    assert not contents_of(folder)


def test_state_that_would_be_lost_is_refused(tmp_path):
    with pytest.raises(hr.ArgumentTypeError, match="'state'"):
        hr.save(torch.optim.Adam([torch.zeros(1, requires_grad=True)]), tmp_path / "m.npz")
    with pytest.raises(hr.UnsupportedError, match="mask"):
        hr.save({"w": np.ma.masked_equal([1, 2], 1)}, tmp_path)
    assert not contents_of(tmp_path)
