"""Distributed checkpoints in one process: their values, their files, and loads of whole tensors."""

import argparse
import ctypes
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from parts import in_parts
from places import to_numpy
from processes import HEADRACE

import headrace as hr
from headrace import _core
from headrace._io.engine import core_engine
from headrace._memory import buffers
from headrace.torch.checkpoint import Reader, Writer

CUBE = torch.arange(7 * 6 * 5, dtype=torch.float32).reshape(7, 6, 5)
WRITERS = {
    "safetensors": Writer,
    "hrz": lambda path: Writer(path, compress=True),
    "pytorch": dcp.FileSystemWriter,
}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(state, writer, **options):
    dcp.save(state, storage_writer=writer, no_dist=True, **options)


def load(state, path, **options):
    dcp.load(state, storage_reader=Reader(path), no_dist=True, **options)
    return state


def error_of(call, *arguments, **options):
    with pytest.raises(dcp.CheckpointException) as raised:
        call(*arguments, **options)
    return raised.value.failures[0][0]


def command(*arguments, status=0):
    result = subprocess.run([HEADRACE, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def flip_bit_of(path, content):
    """In the one file of the folder that has those bytes."""
    (file,) = (it for it in path.iterdir() if content in it.read_bytes())
    damaged = bytearray(file.read_bytes())
    damaged[damaged.index(content)] ^= 1
    file.write_bytes(damaged)


@pytest.fixture(scope="module", params=WRITERS)
def cube(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("cube") / request.param
    state = {"model": {"cube": in_parts(CUBE, [3, 4], [2], [1]), "bias": CUBE[0, 0]}, "step": 7}
    save(state, WRITERS[request.param](path))
    return path


def test_a_folder_is_one_model_of_whole_tensors(cube, device):
    info = hr.inspect(cube)
    assert info.format == cube.name
    assert {name: (it.shape, it.nbytes, it.has_checksum) for name, it in info.tensors.items()} == {
        "model.cube": ((7, 6, 5), 840, True),
        "model.bias": ((5,), 20, True),
    }
    assert not any(key.startswith("headrace") for key in info.metadata)
    with hr.record() as reports:
        first, second = hr.load(cube, device=[device, "cpu"])
    assert first["step"] == 7
    for state in (first, second):
        assert np.array_equal(to_numpy(state["model"]["cube"]), CUBE)
    assert reports[0].verified_bytes >= 860


@given(index=basic_indices((7, 6, 5), allow_newaxis=True), data=st.data())
def test_any_slice_is_cast_into_any_view(cube, device, index, data):
    expected = CUBE.numpy()[index].astype(np.float64)
    sliced = hr.load(cube, names=["model.cube"], slices={"model.cube": index}, device=device)
    assert np.array_equal(to_numpy(sliced["model.cube"]), expected)

    steps = [data.draw(st.sampled_from([1, 2, -1])) for _ in expected.shape]
    memory = np.full([2 * size for size in expected.shape], -1.0, order="F")
    view = memory[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*map(slice, expected.shape), ...)]
    with hr.Model(cube) as model:
        model.read([hr.Read("model.cube", index=index, into=view)])
    assert np.array_equal(view, expected)
    assert (memory >= 0).sum() == expected.size


def test_the_command_checks_compares_and_converts_a_folder(cube, folder):
    hr.save({"model": {"cube": CUBE, "bias": CUBE[0, 0]}, "step": 7}, folder / "same")
    hr.save({"model": {"cube": -CUBE, "bias": CUBE[0, 0]}, "step": 7}, folder / "other")
    assert "[7, 6, 5]" in command("inspect", cube)
    assert "2 of 2 tensors" in command("verify", cube.parent)
    command("diff", cube, folder / "same")
    assert "model.cube" in command("diff", cube, folder / "other", status=1)

    command("convert", cube, folder / "published", "--prefix", "model")
    assert names_in(folder / "published") == ["model.safetensors"]
    published = safetensors.torch.load_file(folder / "published/model.safetensors")
    torch.testing.assert_close(published, {"cube": CUBE, "bias": CUBE[0, 0]}, rtol=0, atol=0)

    option = "--decompress" if cube.name == "hrz" else "--compress"
    for name, options in {"joined": ["--max-shard-size", 100], "recoded": [option]}.items():
        command("convert", cube, folder / name, *options)
        state = load({"model": {"cube": torch.empty(7, 6, 5)}, "step": 0}, folder / name)
        assert state["step"] == 7
        assert torch.equal(state["model"]["cube"], CUBE)


@pytest.mark.parametrize("kind", ["safetensors", "pytorch"])
def test_a_tensor_larger_than_a_batch_is_converted_and_checked(folder, kind):
    large = torch.arange(9 << 20, dtype=torch.int32).reshape(-1, 1024)
    save({"w": in_parts(large, [], [500])}, WRITERS[kind](folder / "in"))
    command("convert", folder / "in", folder / "out.safetensors")
    assert torch.equal(safetensors.torch.load_file(folder / "out.safetensors")["w"], large)

    flip_bit_of(folder / "in", large[-1, -8:].numpy().tobytes())
    damage = "'w[0:9216,500:1024]' is damaged"
    assert damage in command("convert", folder / "in", folder / "bad.safetensors", status=1)
    assert damage in command("verify", folder / "in", status=1)
    with pytest.raises(hr.ChecksumError):
        hr.load(folder / "in")


def test_what_needs_one_place_in_a_file_refuses_parts(folder):
    save({"w": in_parts(CUBE[0], [3], [])}, Writer(folder))
    with pytest.raises(hr.UnsupportedError, match="headrace convert"):
        next(iter(hr.chunks(folder, name="w", device="cpu")))
    with pytest.raises(hr.UnsupportedError, match="headrace convert"):
        hr.matmul(folder, np.ones((5, 2), np.float32), device="cpu")


def test_the_shards_are_safetensors_with_the_parts_as_they_lay(folder):
    save({"w": in_parts(CUBE[0], [4], []), "b": CUBE[0, 0]}, Writer(folder, metadata={"run": "a"}))
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    stored = {name: safetensors.torch.load_file(folder / it)[name] for name, it in index.items()}
    expected = {"w[0:4,0:5]": CUBE[0, :4], "w[4:6,0:5]": CUBE[0, 4:], "b": CUBE[0, 0]}
    expected |= {"w": torch.empty(0), "headrace.parts": torch.empty(0, dtype=torch.uint8)}
    torch.testing.assert_close(stored, expected, rtol=0, atol=0)
    assert hr.inspect(folder).metadata == {"format": "pt", "run": "a"}


@pytest.mark.slow
def test_transformers_refuses_the_parts_and_loads_their_conversion(folder):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.LlamaConfig(num_hidden_layers=1, dtype="float32", **sizes)
    state = transformers.LlamaForCausalLM(config).state_dict()
    cut = {name: in_parts(it, *[[4]] * it.ndim) for name, it in state.items()}
    save(cut, Writer(folder / "parts"))
    config.save_pretrained(folder / "parts")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.LlamaForCausalLM.from_pretrained(folder / "parts")

    command("convert", folder / "parts", folder / "whole")
    published = transformers.LlamaForCausalLM.from_pretrained(folder / "whole")
    torch.testing.assert_close(published.state_dict(), state, rtol=0, atol=0)


def test_float4_parts_count_pairs_in_pytorch_and_elements_in_the_files(folder):
    pairs = torch.arange(24, dtype=torch.uint8).reshape(4, 6)
    packed = in_parts(pairs, [1], [2]).view(torch.float4_e2m1fn_x2)
    parts = in_parts(pairs, [1], [2]).parts
    packed.parts = {offset: part.view(packed.dtype) for offset, part in parts.items()}
    save({"w": packed}, Writer(folder))
    assert hr.inspect(folder).tensors["w"].shape == (4, 12)
    loaded = load({"w": torch.zeros_like(pairs).view(packed.dtype)}, folder)
    assert torch.equal(loaded["w"].view(torch.uint8), pairs)


def test_files_on_tmpfs_are_written_side_by_side(folder):
    state = {name: torch.randint(1 << 30, (5 << 20,)) for name in "abc"}
    save(state, Writer(folder, engine=hr.Engine(threads=4)))
    if folder.is_relative_to("/dev/shm"):
        assert len(hr.inspect(folder).files) == 4
    torch.testing.assert_close(hr.load(folder, framework="torch"), state, rtol=0, atol=0)


def values():
    return {
        "step": 2**70,
        "none": None,
        "groups": [{"lr": 0.1, "betas": (0.9, float("inf")), "params": ["a", "b"]}],
        "options": argparse.Namespace(path=Path("data"), kind=torch.bfloat16, tags={b"\xff"}),
        "numpy": np.random.RandomState(0).get_state(),
        "inner": (1, {"t": CUBE[0].T, "empty": torch.empty(0)}),
    }


@pytest.mark.parametrize("kind", WRITERS)
def test_values_come_back_as_they_were(folder, kind):
    def blank():
        groups = [dict.fromkeys(["lr", "betas", "params"], 0)]
        return dict.fromkeys(values(), 0) | {"groups": groups}

    save(values() | {"gaps": [{}, 4]}, WRITERS[kind](folder))
    assert repr(load(blank(), folder)) == repr(values())
    whole = hr.load(folder, framework="torch")
    assert repr(whole) == repr(values() | {"gaps": [None, 4]})


def test_a_planner_that_does_not_flatten_keeps_dicts_as_values(folder):
    state = {"counts": {1: CUBE[0, 0], "b": {}}}
    options = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
    save(state, Writer(folder), planner=dcp.DefaultSavePlanner(**options))
    planner = dcp.DefaultLoadPlanner(**options)
    assert repr(load({"counts": None}, folder, planner=planner)) == repr(state)


def test_a_planner_with_a_buffer_of_its_own_gets_one_item_at_a_time(folder):
    class Doubling(dcp.DefaultLoadPlanner):
        buffer = torch.empty(5)

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(2 * tensor)

    save({"a": CUBE[0, 0], "b": CUBE[0, 1]}, Writer(folder))
    state = load({"a": torch.empty(5), "b": torch.empty(5)}, folder, planner=Doubling())
    assert torch.equal(torch.stack([state["a"], state["b"]]), 2 * CUBE[0, :2])


def test_an_ordinary_checkpoint_fills_tied_weights_of_another_type(folder):
    weight = CUBE[0].bfloat16()
    optimizer = {"state": {0: {"step": torch.tensor(3.0)}}, "groups": [{"params": [0, 1]}]}
    hr.save({"model": {"embed": weight, "head": weight}, "optimizer": optimizer}, folder)
    tied = torch.nn.Parameter(torch.zeros(6, 5))
    blank = {"state": {0: {"step": torch.tensor(0.0)}}, "groups": [{"params": None}]}
    state = load({"model": {"embed": tied, "head": tied}, "optimizer": blank}, folder)
    assert torch.equal(tied, CUBE[0])
    assert state["optimizer"] == optimizer


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_of_a_pytorch_folder_runs(folder):
    save({"w": CUBE, "data": {"state": [MakesAFolder(folder / "ran")]}}, WRITERS["pytorch"](folder))
    assert torch.equal(load({"w": torch.empty(7, 6, 5)}, folder)["w"], CUBE)
    error = error_of(load, {"data": {"state": None}}, folder)
    assert isinstance(error, hr.UnsupportedError)
    assert "'data.state'" in str(error)
    assert "mkdir" in str(error)

    (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder(folder / "ran")))
    assert "is not the metadata" in str(error_of(load, {}, folder))
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda place: vars(place).update(relative_path="../x.distcp"), "no file in its folder"),
        (lambda place: vars(place).update(length=1 << 40), "cut short"),
        (lambda place: vars(place).update(offset=1, length=100), "not stored as torch.save"),
        (lambda place: vars(place).update(transform_descriptors=["zstd"]), "an extension"),
    ],
)
def test_bad_metadata_of_pytorch_is_refused(folder, change, message):
    save({"w": CUBE}, WRITERS["pytorch"](folder))
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(*metadata.storage_data.values())
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(hr.FormatError, match=message):
        hr.load(folder)


@pytest.mark.parametrize(
    ("names", "version", "message"),
    [
        (["w[0:2]"], 1, r"no part with the element \[2\]"),
        (["w[0:2]", "w[1:3]"], 1, r"several parts with the element \[1\]"),
        (["w[0:2]", "w[3:5]"], 1, "lies outside"),
        (["w[0:2]", "v[2:4]"], 1, "no part of any"),
        (["w[0:2]", "w[2:3]"], 1, "no part of any"),
        ([], 1, "in none of the shards"),
        (["w[0:2]", "w[2:4]"], 2, "later Headrace"),
    ],
)
def test_parts_that_do_not_make_up_their_tensor_are_refused(folder, names, version, message):
    tensors = {"headrace.parts": torch.empty(0)} | {name: torch.ones(2) for name in names}
    record = {"headrace.parts": json.dumps({"version": version, "shapes": {"w": [4]}})}
    safetensors.torch.save_file(tensors, folder / "a.safetensors", record)
    index = {"weight_map": dict.fromkeys(tensors, "a.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(hr.FormatError, match=message):
        hr.load(folder)


def test_a_shard_of_another_save_is_found(folder):
    save({"w": CUBE}, Writer(folder / "a"))
    save({"w": -CUBE}, Writer(folder / "b"))
    shutil.copy(folder / "b/model-00002-of-00002.safetensors", folder / "a")
    assert "not all of one save" in str(error_of(load, {"w": CUBE.clone()}, folder / "a"))


def test_a_save_that_cannot_be_loaded_keeps_the_previous_one(folder):
    save({"w": CUBE}, Writer(folder))
    names = names_in(folder)
    holed = in_parts(-CUBE, [3], [], [])
    del holed.parts[3, 0, 0]
    deep = ()
    for _ in range(62):
        deep = (deep,)
    for state, message in [
        ({"w": holed}, "no part with the element [3, 0, 0]"),
        ({"w": -CUBE, "a": {"b": {"c": deep}}}, "nests too deep"),
        ({"w": -CUBE, "a": {"b": (1, range(2))}}, "'a.b.1' is an object of the class"),
    ]:
        error = str(error_of(save, state, Writer(folder)))
        assert error.startswith("cannot save")
        assert message in error
        assert torch.equal(hr.load(folder, framework="torch")["w"], CUBE)
    assert names_in(folder) == names


def test_saves_of_all_kinds_replace_each_other_and_keep_the_permissions(folder):
    hr.save({"w": CUBE}, folder)
    (folder / "model.safetensors").chmod(0o600)
    for step, compress in enumerate([False, False, True, False]):
        save({"w": CUBE + step}, Writer(compress=compress), checkpoint_id=folder)
        assert torch.equal(hr.load(folder, framework="torch")["w"], CUBE + step)
        assert [it.stat().st_mode & 0o777 for it in folder.iterdir()] == [0o600] * 3
    hr.save({"w": CUBE}, folder)
    assert names_in(folder) == ["model.safetensors"]


@pytest.mark.parametrize(
    "save_ours",
    [
        lambda folder: save({"w": CUBE}, Writer(folder)),
        lambda folder: hr.save({"w": CUBE}, folder),
        lambda folder: hr.save({"w": CUBE}, folder / "export.safetensors"),
    ],
)
def test_a_folder_never_passes_off_the_other_writers_stale_checkpoint(folder, save_ours):
    save_ours(folder)
    save({"w": -CUBE}, WRITERS["pytorch"](folder))
    with pytest.raises(hr.ArgumentError, match="stale"):
        hr.load(folder)
    assert "stale" in str(error_of(load, {"w": CUBE.clone()}, folder))
    assert torch.equal(hr.load(folder / ".metadata", framework="torch")["w"], -CUBE)
    assert "would still load" in str(error_of(save, {"w": CUBE}, Writer(folder)))
    with pytest.raises(hr.ArgumentError, match="would still load"):
        hr.save({"w": CUBE}, folder)


@pytest.mark.parametrize("writer", [Writer, lambda it: dcp.FileSystemWriter(it, thread_count=2)])
def test_a_checkpoint_that_lacks_a_file_does_not_pass_for_none(folder, writer):
    save({"w": CUBE, "v": CUBE}, writer(folder))
    shards = sorted(it for it in folder.iterdir() if it.suffix not in ("", ".json"))
    torch.save({"rng": CUBE}, folder / "rng.pt")
    for shard in shards:
        shard.unlink()
        with pytest.raises(hr.FormatError, match="shard is missing"):
            hr.inspect(folder)
        assert "is missing" in command("verify", folder, status=1)


def test_mistakes_name_their_cause(folder):
    assert "No such file" in str(error_of(load, {"w": CUBE.clone()}, folder / "missing"))
    with pytest.raises(FileNotFoundError):
        Reader(folder / "missing").read_metadata()
    assert "no path" in str(error_of(save, {"w": CUBE}, Writer()))
    with pytest.raises(hr.UnsupportedError, match="use_collectives"):
        save({"w": CUBE}, Writer(folder), use_collectives=False)


def test_a_snapshot_has_the_values_of_its_moment_and_its_memory_is_used_again(folder):
    state = {"w": CUBE.clone().mT, "list": [torch.tensor(True), torch.empty(0)], "seen": [1]}
    expected = repr(state)
    saving = dcp.async_save(state, storage_writer=Writer(folder), no_dist=True)
    state["w"].zero_()
    state["seen"].append(2)
    saving.result()
    assert repr(hr.load(folder, framework="torch")) == expected

    first, second = Writer().stage(state), Writer().stage(state)
    addresses = {first["w"].data_ptr(), second["w"].data_ptr()}
    assert len(addresses) == 2
    del first, second
    assert Writer().stage(state)["w"].data_ptr() in addresses


@pytest.mark.gpu
def test_a_snapshot_copies_from_a_gpu():
    """Through the bindings, since PyTorch cannot use the fake GPU."""
    arrays = [np.arange(3, dtype=np.int8), CUBE.numpy()]
    views = [buffers.values(hr.to_device(array), "") for array in arrays]
    writes = [(it.dtype, it.dtype, it.shape, it.region, "") for it in views]
    snapshot = _core.Snapshot(writes, _core.Options(), core_engine(None))
    for array, offset in zip(arrays, snapshot.offsets, strict=True):
        address = snapshot.region()[0] + offset
        assert address % array.itemsize == 0
        assert ctypes.string_at(address, array.nbytes) == array.tobytes()
