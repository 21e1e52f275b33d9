"""Files that are damaged, or are not what they should be."""

import contextlib
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from references import (
    entry,
    random_model,
    raw_npy,
    raw_safetensors,
    reference_save,
    reference_save_shards,
)

import headrace as hr

MODEL = random_model(count=2, shape=(2, 2))


def written_by(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def npy_with(descr="'<f4'", shape="(1,)"):
    return raw_npy(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", bytes(8))


def archive_of(content, method=zipfile.ZIP_DEFLATED):
    def write(stream):
        with zipfile.ZipFile(stream, "w", method) as archive:
            archive.writestr("weight.npy", content)

    return written_by(write)


def one_tensor(*fields, size=4):
    return raw_safetensors({"weight": entry(*fields)}, bytes(size))


def two_tensors(begin, size):
    header = {"bias": entry("U8", [4], 0, 4), "weight": entry("U8", [4], begin, begin + 4)}
    return raw_safetensors(header, bytes(size))


GOOD = one_tensor("F32", [1], 0, 4)
NPY = written_by(lambda stream: np.save(stream, MODEL["layer0"]))
NPZ = written_by(lambda stream: np.savez_compressed(stream, **MODEL))
BAD = {
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
    "html": (b"<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>", "HTML"),
    "empty": (b"", "empty.*incomplete download"),
    "cut header": (GOOD[:20], "incomplete download"),
    "cut data": (GOOD[:-1], "incomplete download.*weight"),
    "cut npy": (NPY[:-1], "incomplete download"),
    "cut npz": (NPZ[:-30], "incomplete download"),
    "pickle": (pickle.dumps({"weight": [1.0]}), "pickle"),
    "cut torch.save": (
        written_by(lambda stream: torch.save(torch.ones(1), stream))[:-30],
        "incomplete download",
    ),
    "objects": (npy_with("'|O'"), "pickle"),
    "objects in a record": (npy_with("[('a', '|O')]"), "pickle"),
    "objects in an archive": (archive_of(npy_with("'|O'")), "weight.*pickle"),
    "not json": (raw_safetensors(b'{"weight": {"dtype": "F32",,}}'), "JSON.*weight"),
    "header past the limit": ((10**8 + 1).to_bytes(8, "little") + b"{}", "limit of 100000000"),
    "npy header past the limit": (b"\x93NUMPY\2\0\xff\xff\xff\xff{}", "limit"),
    "overlap": (two_tensors(2, size=6), "bias.*weight.*overlap"),
    "hole": (two_tensors(6, size=10), "hole.*weight"),
    "trailing bytes": (GOOD + b"\0", "trailing"),
    "a petabyte": (one_tensor("U8", [2**50], 0, 2**50), "weight"),
    "a petabyte of npy": (npy_with(shape=f"({2**48},)"), "cut short"),
    "a petabyte deflated": (archive_of(npy_with(shape=f"({2**48},)")), "weight"),
    "overflow": (one_tensor("F32", [2**62, 2**62], 0, 4), "weight.*overflows"),
    "overflow beside zero": (one_tensor("F32", [0, 2**63], 0, 0, size=0), "weight.*overflows"),
    "npy overflow": (npy_with(shape=f"({2**62}, {2**62})"), "overflows"),
    "negative size": (one_tensor("F32", [-1], 0, 4), "weight"),
    "wrong span": (one_tensor("F32", [2], 0, 4), "weight.*spans 4"),
    "unknown type": (one_tensor("F31", [1], 0, 4), "weight.*F31"),
    "half a byte": (one_tensor("F4", [3], 0, 2, size=2), "weight.*whole"),
    "code for a header": (raw_npy("__import__('os').getpid()"), "no Python dict"),
    "bzip2": (archive_of(NPY, zipfile.ZIP_BZIP2), "weight.*method"),
}


@pytest.mark.parametrize("case", BAD)
@pytest.mark.parametrize("call", [hr.load, hr.iter_tensors, hr.inspect])
def test_a_bad_file_is_refused_with_its_name_and_its_fault(folder, case, call):
    content, words = BAD[case]
    path = folder / "model.safetensors"
    path.write_bytes(content)
    with pytest.raises(hr.FormatError, match=rf"model\.safetensors.*{words}") as caught:
        call(folder)
    assert caught.value.path == str(path)


@pytest.mark.parametrize("descr", ["'<f3'", "'<M8[eons]'", "[('a', '|u1'), ('a', '|u1')]"])
def test_a_type_that_numpy_refuses_is_a_format_error(tmp_path, descr):
    (tmp_path / "odd.npy").write_bytes(npy_with(descr))
    with pytest.raises(hr.FormatError, match=r"odd\.npy") as caught:
        hr.load(tmp_path / "odd.npy", framework="numpy")
    assert caught.value.path == str(tmp_path / "odd.npy")


@pytest.mark.parametrize("content", [GOOD, NPY, NPZ], ids=["safetensors", "npy", "npz"])
@settings(max_examples=150)
@given(data=st.data(), byte=st.integers(0, 255))
def test_a_changed_byte_raises_nothing_but_headraces_errors(folder, content, data, byte):
    at = data.draw(st.integers(0, len(content) - 1))
    (folder / "file").write_bytes(content[:at] + bytes([byte]) + content[at + 1 :])
    with contextlib.suppress(hr.FormatError, hr.UnsupportedError):
        hr.load(folder / "file", framework="numpy")


def test_a_missing_shard_is_named_before_any_byte_moves(tmp_path):
    reference_save_shards([{name: array} for name, array in MODEL.items()], tmp_path)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    first = np.zeros((2, 2), np.float32)
    with pytest.raises(hr.FormatError, match=r"model-00002-of-00002\.safetensors"):
        hr.load(tmp_path, into={"layer0": first})
    assert not first.any()


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_index_may_not_lead_out_of_its_folder(tmp_path, is_absolute):
    outside = reference_save(MODEL, tmp_path / "outside.safetensors")
    shard = str(outside) if is_absolute else f"../{outside.name}"
    index = tmp_path / "model" / "model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"layer0": shard}}))
    with pytest.raises(hr.FormatError, match=r"layer0.*outside"):
        hr.load(index.parent)


@pytest.mark.parametrize(
    ("names", "error", "words"),
    [
        (["config.json"], FileNotFoundError, "no safetensors model"),
        (["a.pt", "b.ckpt"], hr.ArgumentError, "2 models"),
        (["model-00001-of-00002.safetensors"], hr.FormatError, "index"),
        (["a.safetensors", "b.safetensors"], hr.ArgumentError, "2 models"),
    ],
)
def test_a_folder_without_one_model_says_what_it_holds(folder, names, error, words):
    for name in names:
        (folder / name).write_bytes(GOOD)
    with pytest.raises(error, match=words):
        hr.load(folder)


def test_an_archive_of_huge_deflated_headers_is_refused(tmp_path):
    header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (0,)}".ljust(1 << 20)
    with zipfile.ZipFile(tmp_path / "m.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in range(20):
            archive.writestr(
                f"{name}.npy", b"\x93NUMPY\2\0" + len(header).to_bytes(4, "little") + header
            )
    with pytest.raises(hr.FormatError, match="headers are too large"):
        hr.inspect(tmp_path / "m.npz")
