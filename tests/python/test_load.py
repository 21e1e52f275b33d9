"""Finding a model, choosing from it, and who owns the result."""

import gc
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from machine import GPU, MIB
from places import CUPY, JAX, NUMPY, TORCH, assert_same_model, to_numpy
from processes import run_python, wait_until
from references import (
    assert_same,
    entry,
    random_array,
    random_model,
    raw_safetensors,
    reference_save,
    reference_save_shards,
)

import headrace as hr

MODEL = random_model()
SHARDS = [dict(list(MODEL.items())[:2]), dict(list(MODEL.items())[2:])]


@pytest.mark.parametrize("spell", [str, os.fsencode, lambda path: path], ids=["str", "bytes", "os"])
def test_a_path_need_not_be_utf8(tmp_path, spell):
    path = reference_save(MODEL, tmp_path / os.fsdecode(b"\xff.safetensors"))
    assert_same_model(hr.load(spell(path)), MODEL)
    assert hr.inspect(spell(path)).files == [str(path)]


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_shards_load_by_their_folder_or_their_index(tmp_path, device, stem):
    reference_save_shards(SHARDS, tmp_path, stem)
    assert_same_model(hr.load(tmp_path, device=device), MODEL)
    assert_same_model(hr.load(tmp_path / f"{stem}.safetensors.index.json", device=device), MODEL)


def test_the_index_decides_against_stale_copies(tmp_path):
    reference_save_shards(SHARDS, tmp_path)
    stale = random_model(count=len(MODEL), seed=1)
    for shard, path in zip(SHARDS, sorted(tmp_path.glob("*.safetensors")), strict=True):
        reference_save(stale | shard, path)
    assert_same_model(hr.load(tmp_path), MODEL)


def test_a_single_file_wins_over_a_stale_index(tmp_path):
    reference_save_shards([random_model(seed=1)], tmp_path)
    reference_save(MODEL, tmp_path / "model.safetensors")
    assert_same_model(hr.load(tmp_path), MODEL)


def test_a_model_loads_as_it_lies_in_the_hugging_face_cache(tmp_path):
    blobs, snapshot, refs = (tmp_path / name for name in ("blobs", "snapshots/abc123", "refs"))
    for path in blobs, snapshot, refs:
        path.mkdir(parents=True)
    (refs / "main").write_text("abc123")
    for number, path in enumerate(list(reference_save_shards(SHARDS, snapshot).iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert_same_model(hr.load(snapshot), MODEL)
    assert_same_model(hr.load(tmp_path), MODEL)


def test_inspect_lists_tensors_with_their_shards(tmp_path):
    reference_save_shards([{"a": random_array((2, 3), "bfloat16")}, SHARDS[1]], tmp_path)
    info = hr.inspect(tmp_path)
    assert info.format == "safetensors"
    assert info.files == sorted(map(str, tmp_path.glob("*.safetensors")))
    assert list(info.tensors) == ["a", *SHARDS[1]]
    assert info.tensors["a"] == hr.TensorInfo(
        dtype="bfloat16", shape=(2, 3), nbytes=12, file=info.files[0], has_checksum=False
    )
    assert info.tensors["layer3"].file == info.files[1]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["layer3", "layer0", "layer3"], ["layer3", "layer0"]), ("layer1", ["layer1"]), ([], [])],
)
def test_names_choose_and_order_what_moves(tmp_path, device, names, expected):
    with hr.record() as reports:
        tensors = hr.load(reference_save_shards(SHARDS, tmp_path), device=device, names=names)
    assert list(tensors) == expected
    assert_same_model(tensors, {name: MODEL[name] for name in expected})
    assert reports[0].bytes == sum(MODEL[name].nbytes for name in expected)


@pytest.mark.parametrize("options", [{"names": ["head.layer1"]}, {"slices": {"head.layer1": 0}}])
def test_an_unknown_name_is_a_key_error_that_offers_a_likely_one(tmp_path, options):
    with pytest.raises(KeyError, match=r"head\.layer1.*does have .layer1"):
        hr.load(reference_save_shards(SHARDS, tmp_path), **options)


def test_tensors_stay_right_when_their_file_is_overwritten(tmp_path, device):
    path = reference_save(MODEL, tmp_path / "m.safetensors")
    tensors = hr.load(path, device=device)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same_model(tensors, MODEL)


def allocated_bytes(place):
    """By the framework's own accounts."""
    match place:
        case "torch", _:
            return torch.cuda.memory_allocated()
        case "cupy", _:
            return place.module.get_default_memory_pool().used_bytes()
        case "jax", "cpu":
            return sum(array.nbytes for array in place.module.live_arrays("cpu"))
        case "jax", _:
            return place.jax_device.memory_stats()["bytes_in_use"]
    of_numpy = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([of_numpy]).traces)


@pytest.fixture
def tracing():
    yield tracemalloc.start
    tracemalloc.stop()


@pytest.mark.parametrize("place", NUMPY + TORCH[1:] + CUPY + JAX)
@pytest.mark.parametrize("load", [hr.load, hr.iter_tensors])
def test_tensors_come_from_the_frameworks_allocator_and_are_freed_singly(
    folder, tracing, place, load
):
    model = random_model(shape=(512, 1024))
    path = reference_save(model, folder / "m.safetensors")
    gc.collect()
    if place.framework == "numpy":
        tracing()
    tensors = dict(load(path, **place.options))
    for name in model:
        before = allocated_bytes(place)
        assert before >= len(tensors) * 2 * MIB
        del tensors[name]
        wait_until(lambda before=before: allocated_bytes(place) <= before - 2 * MIB)
    assert not tensors


@pytest.mark.parametrize("place", TORCH)
def test_each_pytorch_tensor_has_a_storage_of_its_own(tmp_path, place):
    tensors = hr.load(reference_save_shards(SHARDS, tmp_path), **place.options)
    for name, tensor in tensors.items():
        assert tensor.untyped_storage().nbytes() == MODEL[name].nbytes
        assert tensor.untyped_storage().resizable()


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has no huge pages"
)
def test_large_pytorch_tensors_on_the_host_ask_for_huge_pages(folder):
    model = random_model(shape=(2 * MIB,))
    hr.save(model, folder)
    code = r"""
        import re
        tensors = hr.load(sys.argv[1], framework="torch", device="cpu")
        areas = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", open("/proc/self/smaps").read())
        huge = [range(int(a, 16), int(b, 16)) for a, b, flags in areas if "hg" in flags.split()]
        middles = [tensor.data_ptr() + tensor.nbytes // 2 for tensor in tensors.values()]
        print([any(middle in area for area in huge) for middle in middles])
    """
    assert run_python(code, folder) == [str([True] * len(model))]


@pytest.mark.real_gpu
def test_a_cast_takes_no_pytorch_memory_beyond_its_result(folder):
    path = reference_save({"w": np.ones(MIB, np.float32)}, folder / "m.safetensors")
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tensor = hr.load(path, device=torch.device("cuda"), framework="torch", dtype=torch.half)["w"]
    assert torch.cuda.max_memory_allocated() - before < 4 * MIB
    assert_same(to_numpy(tensor), np.ones(MIB, np.float16))


@pytest.mark.fake_gpu
@pytest.mark.parametrize(("room", "outcome"), [(33 * MIB, "4"), (31 * MIB, "out of memory")])
def test_a_model_loads_if_it_only_just_fits_the_gpu(folder, room, outcome):
    hr.save(random_model(shape=(2 * MIB,)), folder)
    code = """
        try:
            print(len(hr.load(sys.argv[1], device="cuda:0")))
        except hr.OutOfMemoryError:
            print("out of memory")
    """
    assert run_python(code, folder, HEADRACE_FAKE_MEMORY=str(room)) == [outcome]


def test_a_model_larger_than_memory_opens_and_streams(tmp_path, device):
    size, count = 32 * MIB, 16 << 10
    header = {f"t{i}": entry("U8", [size], i * size, (i + 1) * size) for i in range(count)}
    path = tmp_path / "sparse.safetensors"
    with path.open("wb") as file:
        file.write(raw_safetensors(header))
        file.seek(count * size - 3, os.SEEK_CUR)
        file.write(b"end")
    last = f"t{count - 1}"
    try:
        assert len(hr.inspect(path).tensors) == count
        tail = hr.load(path, device=device, names=[last], slices={last: np.s_[-4:]})
        assert tail[last].tobytes() == b"\0end"
        name, first = next(hr.iter_tensors(path, device=device, read_ahead=size))
        assert (name, first.nbytes, first.numpy().any()) == ("t0", size, False)
    finally:
        path.unlink()


@pytest.mark.fake_gpu
def test_a_model_loads_to_the_second_gpu(tmp_path):
    tensors = hr.load(reference_save_shards(SHARDS, tmp_path), device=1)
    assert {tensor.device for tensor in tensors.values()} == {"cuda:1"}
    assert_same_model(tensors, MODEL)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"framework": "theano"}, hr.ArgumentError, "theano"),
        ({"device": "tpu"}, hr.ArgumentError, "tpu"),
        pytest.param({"device": "cuda:99"}, hr.NoDeviceError, "cuda:99", marks=pytest.mark.gpu),
        ({"route": "scenic"}, hr.ArgumentError, "scenic"),
        ({"cache": "often"}, hr.ArgumentError, "often"),
        ({"names": 3}, hr.ArgumentTypeError, "names"),
        ({"names": [3]}, hr.ArgumentTypeError, "name"),
        ({"slices": np.s_[:2]}, hr.ArgumentTypeError, "slices"),
        ({"stream": "fast"}, hr.ArgumentTypeError, "stream"),
        ({"engine": 3}, hr.ArgumentTypeError, "engine"),
        pytest.param(
            {"framework": "numpy", "device": GPU},
            hr.UnsupportedError,
            "NumPy has no arrays on a GPU",
            marks=pytest.mark.gpu,
        ),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        hr.load(reference_save_shards(SHARDS, tmp_path), **options)
