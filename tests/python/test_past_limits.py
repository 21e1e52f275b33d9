"""Input past each stated limit is refused by that limit's name, with little memory and time.

The files that claim to be large are sparse. HEADRACE_STRESS=1 adds the cases that take longer.
"""

import json
import multiprocessing
import pickle
import re
import resource
import struct
import zipfile

import h5py
import numcodecs
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import usage
import zarr
from hrz_reference import SIGNATURE
from machine import IS_STRESS, MIB
from parts import in_parts
from references import entry, raw_npy, raw_safetensors

import headrace as hr
from headrace.torch.checkpoint import Writer

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:torch.distributed is")

HEADER_LIMIT = 100_000_000
HUGE = 1 << 36

CASES = []


def case(words, *, is_long=False):
    """The function writes its files, and returns the call that must fail."""

    def register(function):
        if IS_STRESS or not is_long:
            CASES.append(pytest.param(function, words, id=function.__name__))

    return register


def sparse(path, start, end=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(HUGE)
        file.seek(HUGE)
        file.write(end)
    return path


def loading(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return lambda: hr.load(path)


def reading(path):
    return lambda: hr.open_array(path)[:1]


def archive_of(path, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", content)
        archive.writestr("archive/version", "3")
    return path


def legacy_start():
    """All that precedes the main pickle in PyTorch's older format."""
    facts = {"protocol_version": 1001, "little_endian": True}
    return b"".join(pickle.dumps(it, 2) for it in (0x1950A86A20F9469CFC6C, 1001, facts))


def nested(depth):
    value = [np.ones(1)]
    for _ in range(depth):
        value = [value]
    return value


def zarr_with(path, change=None, **options):
    zarr.create_array(path, dtype="uint8", **{"shape": (8,), "chunks": (8,)} | options)
    document = path / "zarr.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | (change or {})))
    return path


def writing(state, folder):
    def save():
        try:
            dcp.save(state, storage_writer=Writer(folder), no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None

    return save


@case("limit of 100000000")
def safetensors_header(folder):
    return loading(sparse(folder / "m", struct.pack("<Q", HUGE // 2) + b"{"))


@case("limit of 100000000")
def shard_index(folder):
    return loading(sparse(folder / "model.safetensors.index.json", b'{"weight_map": {').parent)


@case("limit of 100000000")
def hrz_header(folder):
    start = struct.pack("<8sIIQQQ", SIGNATURE, 1, 0, 1, HUGE, HEADER_LIMIT + 1)
    return loading(sparse(folder / "m", start + b"{"))


@case("limit of 16777216")
def hrz_blocks(folder):
    start = struct.pack("<8sIIQQQ", SIGNATURE, 1, 0, 2**24 + 1, HUGE, 2)
    return loading(sparse(folder / "m", start + b"{}"))


@case("limit of 100000000")
def zip_directory(folder):
    end = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, HEADER_LIMIT + 1, 0, 0)
    return loading(sparse(folder / "m", b"PK\3\4", end))


@case("stored cannot hold")
def inflated_member(folder):
    with zipfile.ZipFile(folder / "m", "w", zipfile.ZIP_DEFLATED) as archive:
        header = {"descr": "|u1", "fortran_order": False, "shape": (2**31,)}
        archive.writestr("w.npy", start := raw_npy(repr(header)))
        archive.getinfo("w.npy").file_size = len(start) + 2**31
    return loading(folder / "m")


@case("limit of 64")
def safetensors_axes(folder):
    return loading(folder / "m", raw_safetensors({"w": entry("U8", [1] * 65, 0, 1)}, b"x"))


@case("limit of 64")
def npy_axes(folder):
    header = {"descr": "|u1", "fortran_order": False, "shape": (1,) * 65}
    return loading(folder / "m", raw_npy(repr(header), b"x"))


@case("limit of 128")
def json_nesting(folder):
    return loading(folder / "m", raw_safetensors(b'{"w": {"x": ' + b"[" * MIB))


@case("limit of 64")
def npy_nesting(folder):
    return loading(folder / "m", raw_npy("{'descr': " + "[" * 60_000))


@case("limit of 100000000", is_long=True)
def pickle_in_an_archive(folder):
    return loading(archive_of(folder / "m", bytes(HEADER_LIMIT + 1)))


@case("limit of 100000000", is_long=True)
def pickle_of_the_older_format(folder):
    return loading(sparse(folder / "m", legacy_start() + b"\x80\2B\xff\xff\xff\x7f"))


@case("20000000 opcodes", is_long=True)
def pickle_opcodes(folder):
    return loading(folder / "m", legacy_start() + b"\x80\2N" + b"20" * 10_000_001 + b".")


@case("6000000 values", is_long=True)
def pickle_values(folder):
    return loading(folder / "m", legacy_start() + b"\x80\2" + b"]" * 6_000_001 + b".")


@case("limit of 64")
def pickle_nesting(folder):
    return loading(archive_of(folder / "m", b"\x80\2N" + b"\x85" * 100_000 + b"."))


@case("past the limit for views")
def broadcast_views(folder):
    torch.save({"w": torch.ones(1).expand(HUGE)}, folder / "m")
    return loading(folder / "m")


@case("limit of 100000000")
def metadata_of_a_pytorch_folder(folder):
    (folder / "__0_0.distcp").touch()
    return loading(sparse(folder / ".metadata", b"\x80\4").parent)


@case("deeper than 64")
def saved_nesting(folder):
    return lambda: hr.save({"w": nested(100_000)}, folder, compress=True)


@case("deeper than 64")
def loaded_nesting(folder):
    structure = '{"version": 1, "structure": %s}' % ("[" * 100_000 + "]" * 100_000)
    header = {"__metadata__": {"headrace.checkpoint": structure}}
    return loading(folder / "m", raw_safetensors(header))


@case("readers accept 100000000", is_long=True)
def saved_header(folder):
    metadata = {"x": "x" * HEADER_LIMIT}
    return lambda: hr.save({"w": np.ones(1)}, folder, metadata=metadata, compress=True)


@case("8 axes")
def axes_that_are_cut(folder):
    return writing({"w": in_parts(torch.ones([2] * 9), *[[1]] * 9)}, folder)


@case("cannot save .* value 'text', .* limit of 100000000", is_long=True)
def values_of_a_checkpoint(folder):
    return writing({"text": "x" * HEADER_LIMIT}, folder)


@case("100000000", is_long=True)
def index_of_a_save(folder):
    tensors = {f"{number}{'x' * MIB}": np.ones(1) for number in range(100)}
    return lambda: hr.save(tensors, folder, max_shard_size=16, compress=True)


@case("more than 100000000")
def zarr_metadata(folder):
    return reading(sparse(folder / "zarr.json", b"{").parent)


@case("2 GiB")
def zarr_chunk(folder):
    return reading(zarr_with(folder, chunks=(2**31 + 1,)))


@case("2 GiB")
def zarr_shard_index(folder):
    return reading(zarr_with(folder, chunks=(1,), shards=(2**27 + 1,)))


@case("limit of 64")
def zarr_axes(folder):
    grid = {"name": "regular", "configuration": {"chunk_shape": [1] * 65}}
    return reading(zarr_with(folder, {"shape": [1] * 65, "chunk_grid": grid}))


@case("damaged")
def zarr_chunk_that_expands(folder):
    (zarr_with(folder, shape=(MIB,), chunks=(MIB,)) / "c").mkdir()
    (folder / "c/0").write_bytes(numcodecs.Zstd().encode(bytes(MIB)) * 10_000)
    return reading(folder)


@case("damaged")
def zarr_chunk_of_a_huge_file(folder):
    (zarr_with(folder) / "c").mkdir()
    sparse(folder / "c/0", b"")
    return reading(folder)


@case("2 GiB")
def hdf5_chunk(folder):
    with h5py.File(folder / "m.h5", "w") as file:
        file.create_dataset("x", (2**32,), "uint8", chunks=(2**31 + 1,))
    return reading(folder / "m.h5")


def error_under_caps(call):
    """It runs in a child, which has 1 GiB more memory than this process, and 10 s of CPU."""
    answers = multiprocessing.SimpleQueue()

    def work():
        resource.setrlimit(resource.RLIMIT_DATA, [usage.status_bytes("VmData") + 1024 * MIB] * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        try:
            call()
        except hr.Error as error:
            answers.put(str(error)[:2000])
        else:
            answers.put("it was accepted")

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    return answers.get()


@pytest.mark.parametrize(("make", "words"), CASES)
def test_it_is_refused_quickly_and_the_limit_is_named(folder, make, words):
    assert re.search(words, error_under_caps(make(folder)))
