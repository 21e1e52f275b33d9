"""Stored checksums."""

import json
import re
import shutil
import threading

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
    of_header = crc32c(text[text.index(b'"2:') + 11 :])
    of_tensors = "".join(f"{crc32c(model[name].tobytes()):08x}" for name in header)
    assert stored == f"2:{of_header:08x}:00000000:{of_tensors}"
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


def test_a_slice_does_not_count_as_verified(path, device):
    report = report_of(path, device=device, slices={"layer1": 0})
    assert report.verified_bytes == 3 * SIZE


def test_they_are_void_after_the_reference_rewrites_the_file(path, device):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    assert "headrace.crc32c" in metadata
    tuned = random_model(seed=1)
    safetensors.numpy.save_file(tuned, path, metadata)

    assert_same_model(hr.load(path, device=device), tuned)
    report = report_of(path, device=device)
    assert report.verified_bytes == 0
    assert not any(tensor.has_checksum for tensor in hr.inspect(path).tensors.values())


def test_those_of_a_later_version_are_void(path):
    text, data = split_safetensors(path)
    later = re.sub(b'"2:[0-9a-f]{8}', b'"3:00000000', text)
    path.write_bytes(raw_safetensors(later, bytes(len(data))))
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


def test_no_flipped_bit_of_a_header_loads(tmp_path):
    path = tmp_path / "m.safetensors"
    hr.save({"step": 7000, "w": np.ones(2)}, path)
    content = path.read_bytes()
    header, _ = split_safetensors(path)
    with path.open("r+b", buffering=0) as file:
        for bit in range(8 * (8 + len(header))):
            damaged = bytearray(content)
            damaged[bit // 8] ^= 1 << bit % 8
            file.seek(0)
            file.write(damaged)
            # The first bytes say what the format is, and where the header ends.
            with pytest.raises(hr.ChecksumError if bit >= 8 * 10 else hr.Error):
                hr.load(path)


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_header_that_a_tool_has_edited_as_json_loads(path, separators):
    text, data = split_safetensors(path)
    header = json.loads(text)
    header["__metadata__"]["title"] = "tuned"
    path.write_bytes(raw_safetensors(json.dumps(header, separators=separators).encode(), data))
    assert_same_model(hr.load(path), MODEL)


def test_they_are_of_the_bytes_that_were_written_while_a_tensor_changes(tmp_path):
    weight, stop = np.zeros(1 << 20, np.int32), threading.Event()

    def train():
        while not stop.is_set():
            np.add(weight, 1, out=weight)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for name in ("m.safetensors", "m.npz") * 3:
            hr.save({"w": weight}, tmp_path / name)
            assert report_of(tmp_path / name).verified_bytes == weight.nbytes
    finally:
        stop.set()
        trainer.join()


FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


@pytest.fixture
def mixed(tmp_path):
    """The first shard of one save, and the second of another."""
    for seed in (0, 1):
        hr.save(random_model(seed=seed), tmp_path / str(seed), max_shard_size=2 * SIZE)
    shutil.copy(tmp_path / "1" / SECOND, tmp_path / "0")
    return tmp_path / "0"


def test_the_mark_is_made_from_all_checksums_so_saves_are_reproducible(tmp_path):
    contents = []
    for _ in range(2):
        hr.save(MODEL, tmp_path, max_shard_size=2 * SIZE)
        contents.append({path.name: path.read_bytes() for path in tmp_path.iterdir()})
    assert contents[0] == contents[1]
    mark = crc32c("".join(f"{crc32c(it.tobytes()):08x}" for it in MODEL.values()).encode())
    for name in (FIRST, SECOND):
        with safetensors.safe_open(tmp_path / name, "np") as file:
            assert file.metadata()["headrace.crc32c"].split(":")[2] == f"{mark:08x}"


def test_shards_of_two_saves_are_refused_unless_unverified(mixed, web):
    for source in (mixed, web.put_folder("model", mixed)):
        with pytest.raises(hr.FormatError, match=f"{SECOND}.*another save.*{FIRST}"):
            hr.load(source)
        with pytest.raises(hr.FormatError, match="another save"):
            list(hr.iter_tensors(source, names=["layer0"]))
        assert_same_model(hr.load(source, verify=False), reference_load(mixed))


@pytest.mark.parametrize("save_file", [hr.save, safetensors.numpy.save_file])
def test_a_shard_that_was_saved_by_itself_has_no_mark(mixed, save_file):
    with safetensors.safe_open(mixed / SECOND, "np") as file:
        metadata = file.metadata()
    save_file(reference_load(mixed / SECOND), mixed / SECOND, metadata=metadata)
    assert_same_model(hr.load(mixed), reference_load(mixed))


def test_an_index_may_join_the_shards_of_different_sets(mixed):
    other = SECOND.replace("model", "vision")
    (mixed / SECOND).rename(mixed / other)
    index = mixed / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(SECOND, other))
    with pytest.warns(UserWarning, match="index"):
        assert_same_model(hr.load(mixed), reference_load(mixed))
