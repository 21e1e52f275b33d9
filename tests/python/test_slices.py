"""`slices=` against NumPy's basic indexing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from places import EVERY, assert_same_model
from references import assert_same, entry, noise, random_array, raw_safetensors, reference_save

import headrace as hr

shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=7)
bounds = st.none() | st.integers(-12, 12) | st.sampled_from([-(10**30), 10**30])


def load_with_report(path, **options):
    with hr.record() as reports:
        loaded = hr.load(path, **options)
    (report,) = reports
    return loaded, report


@settings(max_examples=150)
@given(data=st.data(), shape=shapes, dtype=st.sampled_from(["uint8", "bfloat16", "complex64"]))
def test_a_slice_is_numpys_and_moves_only_its_bytes(folder, device, data, shape, dtype):
    array = random_array(shape, dtype)
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    path = reference_save({"w": array}, folder / "m.safetensors")
    tensors, report = load_with_report(path, device=device, slices={"w": index})
    expected = np.asarray(array[index])
    assert_same(tensors["w"].numpy(), expected)
    assert report.bytes == expected.nbytes


@settings(max_examples=150)
@given(
    data=st.data(),
    shape=shapes,
    stored=st.sampled_from(["<i2", ">i2", ">f8"]),
    order=st.sampled_from("CF"),
    write=st.sampled_from([np.savez, np.savez_compressed]),
    cast=st.sampled_from(["int16", "float32", "float64"]),
)
def test_slices_combine_with_orders_casts_and_deflation(
    folder, device, data, shape, stored, order, write, cast
):
    array = random_array(shape, "int16").astype(stored, order=order)
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    write(folder / "a.npz", w=array)
    tensors = hr.load(folder / "a.npz", device=device, slices={"w": index}, dtype={"w": cast})
    assert_same(tensors["w"].numpy(), np.asarray(array[index]).astype(cast))


@given(start=bounds, stop=bounds, step=bounds.filter(lambda step: step != 0))
def test_bounds_beyond_the_tensor_are_clipped(folder, start, stop, step):
    array = np.arange(7)
    np.save(folder / "a.npy", array)
    index = slice(start, stop, step)
    assert_same(hr.load(folder / "a.npy", slices=index).numpy(), array[index])


@pytest.mark.parametrize(
    "index",
    [np.s_[256:512], np.s_[:, 256:512], np.s_[::-1, ::-1], np.s_[1::3, ::-5], np.s_[:, -1]],
    ids=["rows", "columns", "reversed", "strided", "column"],
)
def test_a_share_of_a_large_tensor_moves_only_that_share(folder, device, index):
    array = random_array((2048, 2048))
    path = reference_save({"w": array}, folder / "m.safetensors")
    engine = hr.Engine(threads=2)
    tensors, report = load_with_report(path, device=device, slices={"w": index}, engine=engine)
    assert_same(tensors["w"].numpy(), array[index])
    assert report.bytes == sum(row.bytes for row in engine.counters()) == array[index].nbytes


@pytest.mark.parametrize("place", EVERY)
def test_tensors_without_a_slice_arrive_whole(tmp_path, place):
    model = {"cut": random_array((6, 5)), "whole": random_array((3, 5), seed=1)}
    path = reference_save(model, tmp_path / "m.safetensors")
    tensors = hr.load(path, slices={"cut": np.s_[np.int64(-3) :]}, **place.options)
    assert_same_model(tensors, model | {"cut": model["cut"][-3:]})


def test_float4_is_sliced_only_on_whole_bytes(tmp_path, device):
    path = tmp_path / "m.safetensors"
    path.write_bytes(raw_safetensors({"w": entry("F4", [4, 8], 0, 16)}, noise(16)))
    pairs = np.frombuffer(noise(16), np.uint8).reshape(4, 4)
    tensor = hr.load(path, device=device, slices={"w": np.s_[::-2, 2:6]})["w"]
    assert (tensor.shape, tensor.tobytes()) == ((2, 4), pairs[::-2, 1:3].tobytes())
    for index in np.s_[:, 1:3], np.s_[:, ::2], np.s_[:, ::-1]:
        with pytest.raises(hr.UnsupportedError, match="splits"):
            hr.load(path, device=device, slices={"w": index})


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (3, IndexError),
        (-4, IndexError),
        (10**30, IndexError),
        ((0, 0, 0), IndexError),
        ((..., ...), IndexError),
        (np.s_[::0], ValueError),
        (1.0, TypeError),
        ([0, 1], TypeError),
        (True, TypeError),
        (np.array([1]), TypeError),
    ],
    ids=repr,
)
def test_a_bad_index_is_refused_by_name(tmp_path, index, error):
    path = reference_save({"weight": random_array((3, 2))}, tmp_path / "m.safetensors")
    with pytest.raises(error, match="weight") as caught:
        hr.load(path, slices={"weight": index})
    assert isinstance(caught.value, hr.Error)


def test_a_step_on_a_short_last_axis_takes_few_ranges(folder, device):
    pixels = random_array((2100, 2100, 3), "uint8")  # One range for each would pass the limit.
    np.save(folder / "x.npy", pixels)
    index = np.s_[::-1, :, ::2]
    assert_same(hr.load(folder / "x.npy", device=device, slices=index).numpy(), pixels[index])


def test_a_slice_of_too_many_ranges_is_refused(folder):
    np.lib.format.open_memmap(folder / "x.npy", "w+", np.uint8, (4,) * 16)
    with pytest.raises(hr.UnsupportedError, match="limit of 4194304"):
        hr.load(folder / "x.npy", slices=(slice(0, 3),) * 16)


@pytest.mark.parametrize("shift", range(4))
def test_large_tensors_of_any_alignment_mix_plain_cast_and_sliced(folder, device, shift):
    arrays = {
        "x" * shift: random_array((700, 400), "float32"),
        "b": random_array((900, 300), "int16"),
    }
    arrays["c"] = random_array((300, 300), "complex64")
    np.savez(folder / "m.npz", **arrays)
    options = {"dtype": {"b": "int64"}, "slices": {"c": np.s_[::-1, 1:]}}
    loaded = hr.load(folder / "m.npz", device=device, **options)
    for name, expected in (
        arrays | {"b": arrays["b"].astype("int64"), "c": arrays["c"][::-1, 1:]}
    ).items():
        assert_same(loaded[name].numpy(), expected)
