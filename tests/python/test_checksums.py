"""Stored checksums."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from places import assert_same_model
from references import (
    crc32c,
    random_array,
    random_model,
    raw_safetensors,
    reference_load,
    split_safetensors,
)

import headrace as hr

MODEL = random_model()
SIZE = 1024


@pytest.fixture
def path(folder):
    hr.save(MODEL, folder / "m.safetensors")
    return folder / "m.safetensors"


def damage(path, array, at=0):
    content = bytearray(path.read_bytes())
    content[content.index(array.tobytes()[:64]) + at] ^= 1
    path.write_bytes(content)


def report_of(path, **options):
    with hr.record() as reports:
        hr.load(path, **options)
    return reports[0]


def test_they_are_stored_in_the_documented_form(folder, device):
    model = {
        "check": np.frombuffer(b"123456789", np.uint8),
        "empty": np.ones(0),
        "wide": random_array((5001,), "int64"),
    }
    hr.save({name: hr.to_device(it, device) for name, it in model.items()}, folder)
    text, _ = split_safetensors(folder / "model.safetensors")
    assert text.startswith(b'{"__metadata__":\t \t{')
    header = json.loads(text)
    stored = header.pop("__metadata__")["headrace.crc32c"]
    assert stored == "1:" + "".join(f"{crc32c(model[name].tobytes()):08x}" for name in header)
    assert "e3069283" in stored  # The published check value of CRC-32C.


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bfloat16"}, {"slices": {"layer2": np.s_[::-1]}}], ids=str
)
def test_a_damaged_tensor_is_named(path, device, options):
    assert report_of(path, device=device, **options).verified_bytes == 4 * SIZE
    damage(path, MODEL["layer2"], at=SIZE - 1)
    with pytest.raises(hr.ChecksumError, match="layer2") as caught:
        hr.load(path, device=device, **options)
    assert caught.value.path == str(path)


def test_every_way_of_loading_checks(path, device):
    damage(path, MODEL["layer2"])
    with pytest.raises(hr.ChecksumError, match="layer2"):
        list(hr.iter_tensors(path, device=device))
    with pytest.raises(hr.ChecksumError, match="layer2"):
        hr.load(path, into={"layer2": hr.empty((16, 16), device=device)})


@pytest.mark.parametrize("at", [0, 9_000_001, 19_999_999])
def test_damage_is_found_in_any_chunk_of_any_shard(folder, device, at):
    large = random_array((20_000_000,), "uint8", seed=9)
    hr.save(MODEL | {"large": large}, folder, max_shard_size="1MB")
    shard = folder / "model-00002-of-00002.safetensors"
    damage(shard, large, at)
    with pytest.raises(hr.ChecksumError, match=f"{shard.name}.*large"):
        hr.load(folder, device=device)


def test_damage_does_not_bar_other_tensors_or_an_unchecked_load(path, device):
    damage(path, MODEL["layer2"])
    assert report_of(path, device=device, names=["layer1"]).verified_bytes == SIZE
    assert report_of(path, device=device, verify=False).verified_bytes == 0
    assert_same_model(hr.load(path, device=device, verify=False), reference_load(path))


def test_a_slice_is_reported_as_unchecked(path, device):
    report = report_of(path, device=device, slices={"layer1": 0})
    assert report.verified_bytes == 3 * SIZE
    assert any("unchecked" in note and "layer1" in note for note in report.notes)


def test_they_are_void_after_the_reference_rewrites_the_file(path, device):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    assert "headrace.crc32c" in metadata
    tuned = random_model(seed=1)
    safetensors.numpy.save_file(tuned, path, metadata)

    assert_same_model(hr.load(path, device=device), tuned)
    report = report_of(path, device=device)
    assert report.verified_bytes == 0
    assert any("unchecked" in note for note in report.notes)
    assert not any(tensor.has_checksum for tensor in hr.inspect(path).tensors.values())


def test_those_of_a_later_version_are_void(path):
    text, data = split_safetensors(path)
    path.write_bytes(raw_safetensors(text.replace(b'"1:', b'"2:'), bytes(len(data))))
    assert report_of(path).verified_bytes == 0


def test_stale_ones_in_the_given_metadata_are_replaced(path):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    hr.save(random_model(seed=1), path, metadata=metadata)
    assert report_of(path).verified_bytes == 4 * SIZE


def test_an_archives_own_checksums_are_checked(tmp_path, device):
    np.savez(tmp_path / "a.npz", **MODEL)
    damage(tmp_path / "a.npz", MODEL["layer2"])
    with pytest.raises(hr.ChecksumError, match="layer2"):
        hr.load(tmp_path / "a.npz", device=device)
