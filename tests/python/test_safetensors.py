"""Round trips against the reference library."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from places import EVERY, TORCH, assert_same_model, to_numpy
from references import (
    CODES,
    NUMPY_TYPES,
    assert_same,
    entry,
    noise,
    random_array,
    raw_safetensors,
    reference_load,
    reference_save,
)

import headrace as hr

texts = st.text(st.characters(codec="utf-8"), max_size=12)
shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)
arrays = st.builds(random_array, shapes, st.sampled_from(list(CODES)), st.integers(0, 1000))
models = st.dictionaries(texts.filter(lambda name: name != "__metadata__"), arrays, max_size=5)
metadatas = st.dictionaries(texts, texts, max_size=3)


def one_of_each_type(place):
    types = NUMPY_TYPES if place.framework == "cupy" else CODES
    model = {name: random_array((3, 5), name, seed) for seed, name in enumerate(types)}
    return model | {
        "same shape": random_array((3, 5), seed=99),
        "scalar": random_array(()),
        "other scalar": random_array((), seed=1),
        "empty": random_array((2, 0, 3), "int16"),
    }


@given(model=models, metadata=metadatas)
def test_load_gives_what_the_reference_saved(folder, device, model, metadata):
    path = reference_save(model, folder / "m.safetensors", metadata or None)
    assert_same_model(hr.load(path, device=device), model)
    assert hr.inspect(path).metadata == metadata


@given(model=models, metadata=metadatas)
def test_the_reference_gives_what_save_wrote(folder, device, model, metadata):
    path = folder / "m.safetensors"
    tensors = {name: hr.to_device(array, device) for name, array in model.items()}
    report = hr.save(tensors, path, metadata=metadata)
    assert_same_model(reference_load(path), model)
    assert report.bytes == sum(array.nbytes for array in model.values())
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata().items() >= ({"format": "pt"} | metadata).items()


@given(model=models, limit=st.integers(1, 300))
def test_shards_keep_to_their_limit_and_the_reference_reads_them(folder, model, limit):
    hr.save(model, folder, max_shard_size=limit)
    assert_same_model(reference_load(folder), model)
    assert_same_model(hr.load(folder), model)
    for path in folder.glob("*.safetensors"):
        sizes = [array.nbytes for array in reference_load(path).values()]
        assert len(sizes) == 1 or sum(sizes) <= limit


@pytest.mark.parametrize("place", EVERY)
def test_every_type_passes_through_each_framework_bit_for_bit(folder, place):
    model = one_of_each_type(place)
    tensors = hr.load(reference_save(model, folder / "in.safetensors"), **place.options)
    assert all(place.holds(tensor) for tensor in tensors.values())
    assert_same_model(tensors, model)
    hr.save(tensors, folder / "out.safetensors")
    assert_same_model(reference_load(folder / "out.safetensors"), model)


@pytest.mark.parametrize("place", TORCH)
def test_float4_is_counted_in_pairs_by_pytorch(folder, place):
    raw = torch.arange(24, dtype=torch.uint8).reshape(4, 6)
    safetensors.torch.save_file({"w": raw.view(torch.float4_e2m1fn_x2)}, folder / "in.safetensors")
    assert hr.inspect(folder / "in.safetensors").tensors["w"].shape == (4, 12)

    tensors = hr.load(folder / "in.safetensors", **place.options)
    hr.save(tensors, folder / "out.safetensors")
    for tensor in tensors["w"], safetensors.torch.load_file(folder / "out.safetensors")["w"]:
        assert tensor.dtype == torch.float4_e2m1fn_x2
        assert torch.equal(tensor.view(torch.uint8).cpu(), raw)


@pytest.mark.parametrize(
    ("code", "name", "size"),
    [("F4", "float4_e2m1fn", 6), ("F6_E2M3", "float6_e2m3fn", 9), ("F6_E3M2", "float6_e3m2fn", 9)],
)
def test_packed_types_pass_through_an_array(folder, device, code, name, size):
    content = raw_safetensors({"w": entry(code, [4, 3], 0, size)}, noise(size))
    (folder / "in.safetensors").write_bytes(content)
    tensor = hr.load(folder / "in.safetensors", device=device)["w"]
    assert (tensor.dtype, tensor.shape, tensor.tobytes()) == (name, (4, 3), noise(size))

    hr.save({"w": tensor}, folder / "out.safetensors")
    written = (folder / "out.safetensors").read_bytes()
    assert safetensors.deserialize(written) == safetensors.deserialize(content)
    for framework in "torch", "numpy":
        with pytest.raises(hr.UnsupportedError, match=f"'w'.*{name}"):
            hr.load(folder / "in.safetensors", framework=framework)


@pytest.mark.parametrize("place", EVERY)
def test_misaligned_tensors_arrive_right(tmp_path, place):
    short, wide = random_array((1,), "int16"), random_array((3, 5))
    text = json.dumps({"wide": entry("F32", [3, 5], 2, 62), "short": entry("I16", [1], 0, 2)})
    text += " " * (1 - len(text) % 2)
    path = tmp_path / "m.safetensors"
    path.write_bytes(raw_safetensors(text.encode(), short.tobytes() + wide.tobytes()))
    tensors = hr.load(path, **place.options)
    assert_same_model(tensors, {"short": short, "wide": wide})
    assert to_numpy(tensors["wide"]).flags.aligned


@pytest.mark.parametrize("place", EVERY)
def test_tensors_larger_than_a_chunk_pass_both_ways(tmp_path, folder, place):
    model = {"large": random_array((1500, 3001)), "small": random_array((7,), "uint8")}
    tensors = hr.load(reference_save(model, tmp_path / "in.safetensors"), **place.options)
    assert_same_model(tensors, model)
    hr.save(tensors, folder)
    assert_same_model(reference_load(folder), model)
    assert_same(to_numpy(hr.load(folder, **place.options)["large"]), model["large"])


def test_thousands_of_small_tensors_are_one_transfer(folder, device):
    model = {f"t{i}": np.full(i % 40, i, np.int32) for i in range(2000)}
    hr.save(model, folder, max_shard_size="40kB")
    with hr.record() as reports:
        tensors = hr.load(folder, device=device)
    total = sum(array.nbytes for array in model.values())
    assert [(report.bytes, report.verified_bytes) for report in reports] == [(total, total)]
    for name in list(model)[::97]:
        assert_same(tensors[name].numpy(), model[name])
