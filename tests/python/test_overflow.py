"""Casts of values that the new type cannot hold. Python's numbers say which those are."""

import math

import ml_dtypes
import numpy as np
import pytest
from references import CODES, assert_same, numpy_type, reference_save

import headrace as hr

SOURCES = [name for name in CODES if name != "complex64"]
TARGETS = [name for name in SOURCES if name != "float8_e8m0fnu"]
RUINED = hr.UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of overflows.


def largest(name):
    return float(ml_dtypes.finfo(numpy_type(name)).max)


def tie(name):
    """It lies halfway between the type's largest number and the next step."""
    info = ml_dtypes.finfo(numpy_type(name))
    return int(largest(name)) + 2 ** (info.maxexp - info.nmant - 2)


def rounded(value, name):
    # Some versions of ml_dtypes round twice, which moves the tie's neighbours onto it.
    if largest(name) < abs(value) < math.inf and abs(value) != tie(name):
        return math.copysign(largest(name) if abs(value) < tie(name) else math.inf, value)
    return float(np.array(value, np.float64).astype(numpy_type(name)))


def around_the_limits(source, target):
    """The source's values that lie nearest to the limits of both types."""
    dtype = numpy_type(source)
    if source == "bool":
        return np.array([False, True])
    limits = [0, -1]
    for name in {source, target} - {"bool"}:
        if "int" in name:
            limits += [np.iinfo(name).min - 1, np.iinfo(name).max + 1]
        else:
            ties = [] if name == "float64" else [tie(name), -tie(name)]
            limits += [largest(name), -largest(name), *ties]
    if "int" in source:
        near = {int(limit) + step for limit in limits for step in (-1, 0, 1)}
        info = np.iinfo(source)
        return np.array(sorted(each for each in near if info.min <= each <= info.max), dtype)
    bits = f"u{dtype.itemsize}"
    centres = (
        np.array([*map(float, limits), math.inf, -math.inf, math.nan]).astype(dtype).view(bits)
    )
    return np.unique([centres - 1, centres, centres + 1]).view(dtype)


def outcome(value, source, target):
    """What a checked cast makes of a Python number: a number, or None for an error."""
    if target == "bool":
        return value != 0
    if "int" in target:
        info = np.iinfo(target)
        return int(value) if math.isfinite(value) and info.min <= int(value) <= info.max else None
    result = rounded(value, target)
    if math.isfinite(result) or math.isnan(value) or result == value:
        return result
    is_extreme = "float" in source and abs(value) == largest(source)
    return math.copysign(largest(target), value) if is_extreme else None


def numbers(array):
    return (array.astype(np.float64) if "float" in array.dtype.name else array).tolist()


@pytest.mark.parametrize("source", SOURCES)
def test_just_the_values_that_do_not_fit_are_errors(folder, device, source):
    for target in TARGETS:
        stored = around_the_limits(source, target)
        expected = [outcome(value, source, target) for value in numbers(stored)]
        fits = np.array([each is not None for each in expected])
        # Each that must fail is a tensor of its own, and the error counts the tensors.
        bad = {f"bad{i:02}": stored[i : i + 1] for i in np.flatnonzero(~fits)}
        path = reference_save({"good": stored[fits]} | bad, folder / "m.safetensors")
        good = hr.load(path, device=device, names=["good"], dtype={"good": target})["good"]
        np.testing.assert_allclose(
            np.array(numbers(good.numpy()), float),
            np.array([each for each in expected if each is not None], float),
            rtol=0,
            err_msg=target,
        )
        if bad:
            others = f", and values overflow in {len(bad) - 1} more" if len(bad) > 1 else "[.]"
            with pytest.raises(RUINED, match=f"{target} cannot hold{others}"):
                hr.load(path, device=device, dtype=dict.fromkeys(bad, target))


@pytest.mark.parametrize("place", [0, 4095, 4096, 600_000])
def test_one_value_anywhere_names_its_tensor(folder, device, place):
    model = {name: np.ones(600_001, np.float32) for name in ("a", "b", "c")}
    model["a"][place], model["b"][place] = -np.inf, 1e5
    path = reference_save(model, folder / "m.safetensors")
    with pytest.raises(RUINED, match=r"float32 tensor 'b' .* float16 cannot hold[.].*unsafe") as it:
        hr.load(path, device=device, dtype="float16", slices={"a": np.s_[::-1]})
    assert it.value.path == str(path)


def test_a_mask_keeps_its_values_and_an_overflow_behind_it_is_found(folder, device):
    stored = np.ones(20_000, np.float32)
    stored[[5000, 9000, 13_000]] = np.finfo(np.float32).min, -np.inf, 1e-30
    expected = stored.astype(np.float16)
    expected[5000] = np.finfo(np.float16).min
    np.save(folder / "a.npy", stored)
    assert_same(hr.load(folder / "a.npy", device=device, dtype="float16").numpy(), expected)
    stored[-1] = 1e5
    np.save(folder / "a.npy", stored)
    with pytest.raises(RUINED):
        hr.load(folder / "a.npy", device=device, dtype="float16")


def test_the_check_follows_the_order_of_bytes_and_axes(folder, device):
    path = folder / "a.npy"
    np.save(path, np.array([[1, 2], [np.finfo("f4").max, 1e5]], ">f4", order="F"))
    column = hr.load(path, device=device, dtype="float16", slices=np.s_[:, 0])
    assert column.numpy().tolist() == [1, 65504]
    with pytest.raises(RUINED):
        hr.load(path, device=device, dtype="float16")


def load_new(path, device, **options):
    return hr.load(path, device=device, dtype="int32", **options)["ids"]


def load_copies(path, device, **options):
    return hr.load(path, device=[device, "cpu"], dtype="int32", **options)[1]["ids"]


def load_into(path, device, **options):
    return hr.load(path, into={"ids": hr.empty((2,), "int32", device=device)}, **options)["ids"]


def iterate(path, device, **options):
    return next(hr.iter_tensors(path, device=device, dtype="int32", **options))[1]


def walk(path, device, **options):
    return next(hr.chunks(path, device=device, dtype="int32", **options))


@pytest.mark.parametrize("call", [load_new, load_copies, load_into, iterate, walk])
def test_every_call_checks_unless_it_is_told_not_to(folder, device, call):
    stored = np.array([2**31 + 5, 1])
    hr.save({"ids": stored}, path := folder / "m.safetensors")
    with pytest.raises(RUINED, match="'ids'"):
        call(path, device)
    assert_same(call(path, device, casting="unsafe").numpy(), stored.astype(np.int32))
    with pytest.raises(hr.ArgumentError, match="'checked' or 'unsafe'"):
        call(path, device, casting="same_kind")
