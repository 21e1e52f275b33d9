"""The .hrz container and its folders, against docs/reference/hrz.md."""

import shutil

import numpy as np
import pytest
import safetensors
import torch
from hrz_reference import BLOCK, decompress, front_checksum, table_of, wrap, wrap_folder
from places import assert_same_model
from references import CODES, numpy_type, random_array, reference_save, reference_save_shards
from web import Reply

import headrace as hr

OLD = {"a": np.arange(5), "b": np.ones((2, 3), "f4")}
NEW = {"a": np.arange(5) + 1, "b": np.zeros((2, 3), "f4")}


def halves(arrays):
    return [{name: array} for name, array in arrays.items()]


def wrapped(arrays, folder):
    return bytearray(wrap(reference_save(arrays, folder / "plain").read_bytes()))


def write_sealed(content, path):
    content[12:16] = front_checksum(content).to_bytes(4, "little")
    path.write_bytes(content)
    return path


def test_the_page_is_enough_to_restore_the_plain_save(folder):
    normal = np.random.default_rng(0).normal
    arrays = {name: abs(normal(size=3001)).astype(numpy_type(name)) for name in CODES}
    arrays |= {"long": normal(size=BLOCK // 2 + 4099).astype(numpy_type("bfloat16"))}
    arrays |= {"noise": random_array((999,)), "zeros": np.zeros(5000), "none": np.zeros((0, 2))}
    arrays |= {"scalar": np.array(1.5), "sparse": (normal(size=9001) > 3).astype("f4")}
    hr.save(arrays, folder / "a.hrz", compress=True, metadata={"k": "v"})
    hr.save(arrays, folder / "a.safetensors", metadata={"k": "v"})
    content = (folder / "a.hrz").read_bytes()
    assert set(table_of(content)["size_and_kind"] >> 24) == {0, 1}
    is_restored = decompress(content) == (folder / "a.safetensors").read_bytes()
    assert is_restored


def test_a_file_written_from_the_page_loads_with_checksums(folder, device):
    arrays = OLD | {"long": random_array((2 * BLOCK + 5,), "uint8"), "none": np.zeros(0)}
    (path := folder / "a.bin").write_bytes(wrapped(arrays, folder))
    assert_same_model(hr.load(path, device=device), arrays)
    info = hr.inspect(path)
    assert info.format == "hrz"
    sizes = {name: it.compressed_bytes for name, it in info.tensors.items() if it.has_checksum}
    assert sizes == {"a": 48, "b": 32, "long": 2 * BLOCK + 16, "none": 0}
    assert hr.inspect(folder / "plain").tensors["a"].compressed_bytes is None
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(path, "numpy")


def test_the_blocks_must_have_the_checksum_that_the_header_gives(folder):
    hr.save({"w": random_array((2 * BLOCK + 5,), "uint8")}, folder / "a.safetensors")
    content = bytearray(wrap((folder / "a.safetensors").read_bytes()))
    assert hr.inspect(write_sealed(content, folder / "a.hrz")).tensors["w"].has_checksum
    table_of(content)[:2] = table_of(content)[[1, 0]]
    with pytest.raises(hr.ChecksumError, match="blocks of the tensor 'w'"):
        hr.inspect(write_sealed(content, folder / "a.hrz"))


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("offset", 16, "block 0 of the tensor 'a' cannot start at 16"),
        ("offset", 4097, "block 0 of the tensor 'a' cannot start at 4097"),
        ("offset", 2**64 - 16, "block 0 of the tensor 'a' cannot start"),
        ("offset", 4096, "cut short.* block 0 of the tensor 'a' ends at 4144"),
        ("size_and_kind", 39, "'a' cannot hold its 40 bytes in 39"),
        ("size_and_kind", 1 << 24, "'a' cannot hold its 40 bytes in 0"),
        ("size_and_kind", 1 << 24 | 41, "'a' cannot hold its 40 bytes in 41"),
    ],
)
def test_a_made_up_block_is_refused_by_its_tensors_name(folder, field, value, words):
    content = wrapped(OLD, folder)
    table_of(content)[field][0] = value
    with pytest.raises(hr.FormatError, match=words):
        hr.inspect(write_sealed(content, folder / "a.hrz"))


def test_a_table_must_have_the_blocks_of_its_tensors(folder):
    content = wrapped(OLD, folder)
    content[16] = 1
    with pytest.raises(hr.FormatError, match="lacks blocks of the tensor 'b'"):
        hr.inspect(write_sealed(content, folder / "a.hrz"))
    content = wrapped({"none": np.zeros(0)}, folder) + bytes(16)
    with pytest.raises(hr.FormatError, match="16 trailing bytes"):
        hr.inspect(write_sealed(content, folder / "a.hrz"))
    content[16] = 1
    with pytest.raises(hr.FormatError, match="1 blocks that belong to no tensor"):
        hr.inspect(write_sealed(content, folder / "a.hrz"))


def test_no_cut_and_no_changed_byte_before_the_blocks_passes(folder):
    content, path = wrapped(OLD, folder), folder / "a.hrz"
    flawed = [content[:size] for size in range(len(content))]
    for at in range(table_of(content)["offset"].min()):
        flawed.append(content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :])
    for each in flawed:
        path.write_bytes(each)
        with pytest.raises((hr.FormatError, hr.ChecksumError)):
            hr.inspect(path)


def test_a_later_version_is_named(folder):
    content = wrapped(OLD, folder)
    content[8] = 2
    with pytest.raises(hr.FormatError, match=r"version 2.*Upgrade"):
        hr.load(write_sealed(content, folder / "a.hrz"))


def test_a_later_kind_of_block_stops_only_the_loads_of_its_tensor(folder, device):
    content = wrapped(OLD, folder)
    table_of(content)["size_and_kind"][0] |= 7 << 24
    path = write_sealed(content, folder / "a.hrz")
    assert_same_model(hr.load(path, names=["b"], device=device), {"b": OLD["b"]})
    with pytest.raises(hr.UnsupportedError, match="'a' has a block of kind 7"):
        hr.load(path, device=device)
    with pytest.raises(hr.UnsupportedError, match="'a' has a block of kind 7"):
        hr.chunks(path, name="a", device=device)


def put_model(folder, arrays, stem, is_sharded):
    if is_sharded:
        return reference_save_shards(halves(arrays), folder, stem)
    return reference_save(arrays, folder / f"{stem}.safetensors").parent


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_compressed_folder_is_found_as_a_plain_one_is(folder, stem, is_sharded):
    reference_save(OLD, folder / f"{stem}.fp16.safetensors")
    wrap_folder(put_model(folder, NEW, stem, is_sharded))
    assert_same_model(hr.load(folder), NEW)
    assert_same_model(hr.load(folder / f"{stem}.hrz"), NEW)
    if is_sharded:
        (folder / f"{stem}.hrz.index.json").unlink()
        assert_same_model(hr.load(folder), NEW)
        (folder / f"{stem}-00002-of-00002.hrz").unlink()
        with pytest.raises(hr.FormatError, match=r"hrz\.index\.json, and shard 2 of 2"):
            hr.load(folder)


@pytest.mark.parametrize("stem", ["model", "unet"])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("is_plain_sharded", [False, True])
def test_both_formats_are_an_error_unless_one_is_pending(
    folder, stem, is_sharded, is_plain_sharded
):
    put_model(wrap_folder(put_model(folder, NEW, stem, is_sharded)), OLD, stem, is_plain_sharded)
    with pytest.raises(hr.ArgumentError, match="both formats"):
        hr.load(folder)
    (marker := folder / f".headrace-pending.{stem}.safetensors").touch()
    assert_same_model(hr.load(folder), NEW)
    marker.rename(folder / f".headrace-pending.{stem}.hrz")
    assert_same_model(hr.load(folder), OLD)
    next(folder.glob(f"{stem}.safetensors*")).unlink()
    assert_same_model(hr.load(folder), NEW)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_server_has_a_model_in_one_format(folder, web, device, is_sharded):
    url = web.put_folder("m", wrap_folder(put_model(folder, NEW, "model", is_sharded)))
    for each in (url, url + "?key=secret", "s3://m/"):
        assert_same_model(hr.load(each, device=device), NEW)
    web.put_folder("m", put_model(folder, OLD, "model", not is_sharded))
    with pytest.raises(hr.ArgumentError, match="both formats") as caught:
        hr.load(url + "?key=secret")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("status", [200, 400])
def test_a_page_in_place_of_a_missing_file_is_no_second_format(folder, web, status):
    url = web.put_folder("m", put_model(folder, OLD, "model", False))
    web.meddle = lambda _, reply: reply.status == 404 and Reply(status, {}, b"<html>none</html>")
    assert_same_model(hr.load(url), OLD)


@pytest.mark.parametrize(
    ("plain", "stem"), [("pytorch_model", "model"), ("diffusion_pytorch_model",) * 2]
)
def test_only_the_same_model_comes_before_pytorchs(folder, plain, stem):
    torch.save({name: torch.from_numpy(it) for name, it in OLD.items()}, folder / f"{plain}.bin")
    variant = reference_save(NEW, folder / f"{stem}.fp16.safetensors")
    assert_same_model(hr.load(folder, framework="numpy"), OLD)
    adapter = shutil.copy(variant, folder / "adapter_model.safetensors")
    with pytest.raises(hr.ArgumentError, match="2 models"):
        hr.load(folder)
    adapter.rename(folder / f"{stem}.safetensors")
    assert_same_model(hr.load(folder), NEW)
    assert_same_model(hr.load(wrap_folder(folder)), NEW)
