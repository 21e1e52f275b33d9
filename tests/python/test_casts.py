"""`dtype=` against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
from places import EVERY, assert_same_model
from references import (
    CODES,
    NUMPY_TYPES,
    assert_same,
    entry,
    numpy_type,
    random_array,
    raw_safetensors,
    reference_save,
)

import headrace as hr

SOURCES = [name for name in CODES if name != "complex64"]
TARGETS = [name for name in SOURCES if name != "float8_e8m0fnu"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Of overflows and NaNs.


def samples_of(name):
    """Every value of a narrow type. Of a wide one: any bits, ordinary sizes, and exact ties."""
    dtype = numpy_type(name)
    if name == "bool":
        return np.array([False, True])
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    random = np.random.default_rng(0)
    anything = random_array((4000,), name)
    if "int" in name:
        shifts = random.integers(0, 8 * dtype.itemsize, 4000).astype(dtype)
        limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        return np.concatenate([anything, anything >> shifts, limits])
    scales = 2.0 ** random.integers(-35, 20, 4000)
    ordinary = [random.normal(size=4000) * scales, random.integers(-4096, 4096, 4000) * scales]
    special = [0.0, -0.0, np.inf, -np.inf, np.nan]
    return np.concatenate([anything, np.concatenate([*ordinary, special]).astype(dtype)])


def widened(array):
    """ml_dtypes lacks casts between some of its types, and float32 holds them all exactly."""
    return array if array.dtype.name in NUMPY_TYPES else array.astype(np.float32)


def assert_cast(actual, source, target):
    expected = widened(source).astype(numpy_type(target))
    assert actual.dtype == expected.dtype
    is_settled = np.ones(len(source), bool)
    if "float" in target:
        is_settled = ~np.isnan(widened(expected))
        assert np.isnan(widened(actual)[~is_settled]).all(), target
    elif "int" in target and "float" in source.dtype.name:  # NumPy's result is undefined beyond.
        whole, limits = np.trunc(widened(source).astype(np.float64)), np.iinfo(target)
        is_settled = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    bits = f"u{expected.itemsize}"
    wrong = np.flatnonzero(is_settled & (actual.view(bits) != expected.view(bits)))[:5]
    assert not len(wrong), f"{source[wrong]} as {target}: {actual[wrong]}, not {expected[wrong]}"


@pytest.mark.parametrize("name", SOURCES)
def test_an_unsafe_cast_to_each_type_has_numpys_bits(folder, device, name):
    source = samples_of(name)
    path = reference_save(dict.fromkeys(TARGETS, source), folder / "m.safetensors")
    types = {target: target for target in TARGETS}
    tensors = hr.load(path, device=device, dtype=types, casting="unsafe")
    for target in TARGETS:
        assert_cast(tensors[target].numpy(), source, target)


@pytest.mark.parametrize("target", ["int8", "uint8", "int32", "int64", "uint64"])
def test_an_unsafe_float_beyond_an_integer_type_saturates(tmp_path, device, target):
    np.save(tmp_path / "a.npy", np.array([1e30, np.inf, -1e30, -np.inf, np.nan], np.float32))
    limits = np.iinfo(target)
    values = hr.load(tmp_path / "a.npy", device=device, dtype=target, casting="unsafe").numpy()
    assert values.tolist() == [limits.max, limits.max, limits.min, limits.min, 0]


@pytest.mark.parametrize(("stored", "target"), [(">c16", "complex64"), ("<c8", "complex128")])
def test_complex_halves_are_cast_separately(tmp_path, device, stored, target):
    array = (np.arange(9) / 7 - 1j / np.arange(1, 10)).astype(stored)
    np.save(tmp_path / "a.npy", array)
    actual = hr.load(tmp_path / "a.npy", device=device, dtype=target).numpy()
    assert_same(actual, array.astype(target))


def test_a_cast_of_many_chunks_equals_pytorchs(folder, device):
    weight = torch.randn(5_000_001, generator=torch.Generator().manual_seed(0))
    hr.save({"w": weight}, folder)
    actual = hr.load(folder, device=device, dtype=torch.bfloat16)["w"].numpy()
    assert_same(actual.view(np.int16), weight.bfloat16().view(torch.int16).numpy())


@pytest.mark.parametrize("place", EVERY)
def test_a_floating_type_leaves_indices_and_masks_alone(tmp_path, place):
    model = {
        "weight": np.linspace(-3, 3, 15, dtype=np.float32).reshape(3, 5),
        "indices": random_array((3, 5), "int32"),
        "mask": random_array((3, 5), "bool"),
    }
    path = reference_save(model, tmp_path / "m.safetensors")
    tensors = hr.load(path, dtype="float16", **place.options)
    assert_same_model(tensors, model | {"weight": model["weight"].astype(np.float16)})


def test_one_type_for_a_model_spares_its_counters(tmp_path):
    model = {"weight": np.ones(1, np.float32), "step": np.array(2049, np.float32)}
    path = reference_save(model, tmp_path / "m.safetensors")
    expected = model | {"weight": np.ones(1, np.float16)}
    assert_same_model(hr.load(path, dtype="float16"), expected)
    assert_same_model(dict(hr.iter_tensors(path, dtype="float16")), expected)
    assert hr.load(path, dtype={"step": "float16"})["step"].dtype == "float16"


@pytest.mark.parametrize("code", ["F8_E4M3", "F4"])
def test_a_quantized_model_needs_a_type_for_each_name(tmp_path, code):
    header = {"w": entry(code, [4 if code == "F8_E4M3" else 8], 0, 4), "b": entry("F32", [1], 4, 8)}
    path = tmp_path / "m.safetensors"
    path.write_bytes(raw_safetensors(header, bytes(8)))
    with pytest.raises(hr.ArgumentError, match=r"'w' is float[48].*dtype=\{name"):
        hr.load(path, dtype="bfloat16")
    assert hr.load(path, dtype={"b": "bfloat16"})["b"].dtype == "bfloat16"
    assert hr.load(path, dtype="bfloat16", names=["b"])["b"].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (torch.half, "float16"),
        (np.float16, "float16"),
        (np.dtype("f8"), "float64"),
        (ml_dtypes.bfloat16, "bfloat16"),
    ],
    ids=str,
)
def test_a_type_may_be_any_frameworks(tmp_path, dtype, name):
    np.save(tmp_path / "a.npy", np.ones(2, np.float32))
    assert hr.load(tmp_path / "a.npy", dtype=dtype).dtype == name


@pytest.mark.parametrize(
    ("dtype", "error", "words"),
    [
        ("float17", hr.ArgumentError, "float17.*bfloat16"),
        (3.5, hr.ArgumentTypeError, "dtype"),
        ("bool", hr.ArgumentTypeError, "name its tensors"),
        ({"w": "complex64"}, hr.UnsupportedError, "float32 to complex64"),
        ({"w": "float4_e2m1fn"}, hr.UnsupportedError, "float32 to float4"),
        ({"absent": "float16"}, hr.NoTensorError, "absent"),
    ],
    ids=str,
)
def test_an_impossible_cast_is_refused(tmp_path, dtype, error, words):
    path = reference_save({"w": random_array((4,))}, tmp_path / "m.safetensors")
    with pytest.raises(error, match=words):
        hr.load(path, dtype=dtype)
