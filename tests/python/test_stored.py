"""Files that earlier versions saved, which every later version must open. Never save them again."""

import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from places import assert_same_model, to_numpy
from references import CODES, assert_same, numpy_type

import headrace as hr

STORED = Path(__file__).resolve().parents[1] / "stored/0.1"
STORED_2 = STORED.with_name("0.2")
"""With version 2 of the metadata."""
STORED_3 = STORED.with_name("0.3")
"""In version 1 of .hrz."""
STORED_4 = STORED.with_name("0.4")
"""With version 1 of the record of parts."""

GRID = np.array([[1, 2, 4], [8, 16, 32]], np.float32)
EVERY_TYPE = {name: GRID.astype(numpy_type(name)) for name in CODES}
PLAIN = {"grid": GRID, "scalar": np.array(7, np.int64), "empty": np.zeros((0, 3), np.float16)}
RAMP = (np.arange(70_000) // 5000).astype(np.float32)
"""Two blocks, which shrink."""
EVERY_TYPE_CODED = {name: np.tile(array, 100) for name, array in EVERY_TYPE.items()}
VALUES = {
    "step": 2**70,
    "rates": [0.1, float("inf"), 1 - 2j],
    "options": OrderedDict([(3, None), ("näme", (True, b"\0\xff"))]),
}


@pytest.mark.parametrize(
    ("path", "arrays"),
    [
        (STORED / "types.safetensors", EVERY_TYPE),
        (STORED / "shards", PLAIN),
        (STORED / "plain.npz", PLAIN),
        (STORED_2 / "types.safetensors", EVERY_TYPE),
        (STORED_2 / "shards", PLAIN),
        (STORED_3 / "types.hrz", EVERY_TYPE_CODED),
        (STORED_3 / "shards", PLAIN | {"ramp": RAMP}),
    ],
)
def test_a_model_opens_whole_with_its_checksums(path, arrays, device):
    with hr.record() as reports:
        assert_same_model(hr.load(path, device=device), arrays)
    verified = sum(report.verified_bytes for report in reports)
    assert verified == sum(array.nbytes for array in arrays.values())


def test_metadata_is_kept():
    assert hr.inspect(STORED / "types.safetensors").metadata["origin"] == "version 0.1"


@pytest.mark.parametrize("name", ["grid.npy", "appended.npy"])
def test_an_array_opens(name, device):
    assert_same(to_numpy(hr.load(STORED / name, device=device)), GRID)


@pytest.mark.parametrize("stored", [STORED, STORED_2])
def test_a_checkpoint_has_its_structure_values_and_ties(stored):
    state = hr.load(stored / "checkpoint", device="saved", framework="numpy")
    model = state.pop("model")
    assert repr(state) == repr(VALUES)
    assert_same(model["embed"], GRID)
    assert model["head"] is model["embed"]


@pytest.mark.parametrize("name", ["parts", "compressed-parts"])
def test_a_distributed_checkpoint_has_its_whole_tensors_and_values(name, device):
    with hr.record() as reports:
        state = hr.load(STORED_4 / name, device=device)
    assert_same_model(state.pop("model"), PLAIN)
    assert state == {"step": 2**70, "groups": [{"betas": (0.9, 0.999)}]}
    assert reports[0].verified_bytes == sum(array.nbytes for array in PLAIN.values())


def test_strides_versions_and_repeats_come_back():
    nested = hr.load(STORED_2 / "checkpoint", framework="torch")["model"]
    flat = hr.load(STORED_2 / "module", framework="torch")
    assert (nested["embed"].stride(), flat["embed"].stride()) == ((1, 2), (3, 1))
    for state in (nested, flat):
        assert state._metadata == {"": {"version": 1}, "norm": {"version": 2, "kind": (1, "a")}}
        assert state["head"] is state["embed"]
        assert torch.equal(state["embed"], torch.from_numpy(GRID))


def test_a_stored_header_checksum_and_mark_still_count(tmp_path):
    folder = shutil.copytree(STORED_2 / "shards", tmp_path / "shards")
    hr.save(PLAIN | {"grid": -GRID}, tmp_path / "other", max_shard_size=24)
    first = Path(shutil.copy(tmp_path / "other/model-00001-of-00002.safetensors", folder))
    with pytest.raises(hr.FormatError, match="another save"):
        hr.load(folder)
    first.write_bytes((STORED_2 / "shards" / first.name).read_bytes().replace(b"F32", b"I32"))
    with pytest.raises(hr.ChecksumError, match="header"):
        hr.load(folder)


def test_a_stored_checksum_still_finds_damage(tmp_path):
    content = bytearray((STORED / "types.safetensors").read_bytes())
    content[-1] ^= 1
    (tmp_path / "types.safetensors").write_bytes(content)
    with pytest.raises(hr.ChecksumError):
        hr.load(tmp_path / "types.safetensors")


def test_a_killed_save_opens_and_is_cleared_by_the_next(tmp_path):
    folder = shutil.copytree(STORED / "killed", tmp_path / "killed")
    assert_same_model(hr.load(folder), PLAIN)
    hr.save(PLAIN, folder)
    assert [path.name for path in folder.iterdir()] == ["model.safetensors"]
