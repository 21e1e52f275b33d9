"""Round trips of `.npy` and `.npz` against NumPy."""

import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from places import EVERY, assert_same_model, to_numpy
from references import NUMPY_TYPES, assert_same, random_array, raw_npy

import headrace as hr

numbers = st.builds(
    lambda name, order: np.dtype(name).newbyteorder(order),
    st.sampled_from([*NUMPY_TYPES, "complex128"]),
    st.sampled_from("<>"),
)
simple_others = st.one_of(
    hnp.byte_string_dtypes(),
    hnp.unicode_string_dtypes(),
    hnp.datetime64_dtypes(),
    hnp.timedelta64_dtypes(),
)
others = simple_others | hnp.array_dtypes(numbers | simple_others, allow_subarrays=True, max_size=3)
shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
names = st.text("abé漢 ./-", min_size=1, max_size=6).map(lambda name: f"x{name}")

# NumPy warns that old releases cannot read version 3, and that Python 2 wrote a file.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def arrays_of(dtypes):
    return st.builds(
        lambda shape, dtype, order: random_array(shape, dtype).copy(order=order),
        shapes,
        dtypes,
        st.sampled_from("CF"),
    )


def as_loaded(array):
    """Numbers arrive in the machine's byte order, and all else as it is stored."""
    is_swapped = array.dtype.kind in "iufc" and not array.dtype.isnative
    return array.byteswap().view(array.dtype.newbyteorder("=")) if is_swapped else array


@given(array=arrays_of(numbers), version=st.sampled_from([1, 2, 3]))
def test_numbers_load_in_any_order_and_version(folder, device, array, version):
    with (folder / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, array, (version, 0))
    assert_same(hr.load(folder / "a.npy", device=device).numpy(), as_loaded(array))


@given(array=arrays_of(others))
def test_strings_dates_and_records_load_for_numpy(folder, array):
    np.save(folder / "a.npy", array)
    assert_same(hr.load(folder / "a.npy", framework="numpy"), array)


@given(array=arrays_of(numbers | others))
def test_numpy_reads_a_saved_array(folder, array):
    hr.save(array, folder / "a.npy")
    assert_same(np.load(folder / "a.npy"), as_loaded(array))


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@given(model=st.dictionaries(names, arrays_of(numbers), max_size=4))
def test_archives_of_numbers_load(folder, device, write, model):
    write(folder / "a.npz", **model)
    expected = {name: as_loaded(array) for name, array in model.items()}
    assert_same_model(hr.load(folder / "a.npz", device=device), expected)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@given(array=arrays_of(others))
def test_archives_of_other_types_load_for_numpy(folder, write, array):
    write(folder / "a.npz", a=array)
    assert_same_model(hr.load(folder / "a.npz", framework="numpy"), {"a": array})


@given(model=st.dictionaries(names, arrays_of(numbers | simple_others), max_size=4))
def test_numpy_and_zipfile_read_a_saved_archive(folder, model):
    hr.save(model, folder / "a.npz")
    with zipfile.ZipFile(folder / "a.npz") as archive:
        assert archive.testzip() is None
    with np.load(folder / "a.npz") as archive:
        assert_same_model(dict(archive), {name: as_loaded(it) for name, it in model.items()})


@pytest.mark.parametrize("place", EVERY)
def test_each_framework_passes_large_arrays_both_ways(folder, place):
    array = np.asfortranarray(np.arange(1100 * 1001, dtype=">i4").reshape(1100, 1001))
    np.save(folder / "in.npy", array)
    tensor = hr.load(folder / "in.npy", **place.options)
    assert_same(to_numpy(tensor), as_loaded(array))

    hr.save(tensor, folder / "out.npy")
    hr.save({"a": tensor}, folder / "out.npz")
    assert_same(np.load(folder / "out.npy"), as_loaded(array))
    with np.load(folder / "out.npz") as archive:
        assert_same(archive["a"], as_loaded(array))


def test_a_deflated_array_of_many_chunks_loads(tmp_path, device):
    array = np.tile(np.arange(251, dtype=np.int64), 10_000)
    np.savez_compressed(tmp_path / "a.npz", a=array)
    assert_same(hr.load(tmp_path / "a.npz", device=device)["a"].numpy(), array)


@pytest.mark.parametrize("descr", ["'<i4'", "[(u'a', '<i2'), ('b', '|u1', (2L,))]"])
def test_a_header_from_python_2_loads(tmp_path, descr):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': (2L, 3L), }}"
    (tmp_path / "a.npy").write_bytes(raw_npy(header, bytes(range(24))))
    assert_same(hr.load(tmp_path / "a.npy", framework="numpy"), np.load(tmp_path / "a.npy"))


@pytest.mark.parametrize(
    "dtype",
    [
        np.dtype([("é", "<i4")]),
        np.dtype([("漢", "<i4")]),
        np.dtype([("a", "u1"), ("b", "<f8")], align=True),
        np.dtype([(("title", "a"), "<i2"), ("inner", [("b", ">f4", (2, 2))])]),
        np.dtype([(f"field{i}", "u1") for i in range(4000)]),
        np.dtype("V3"),
    ],
    ids=["latin-1", "utf-8", "padded", "nested", "long header", "void"],
)
def test_unusual_types_pass_both_ways(folder, dtype):
    np.save(folder / "in.npy", random_array((3,), dtype))
    expected = np.load(folder / "in.npy", max_header_size=1 << 20)
    hr.save(hr.load(folder / "in.npy", framework="numpy"), folder / "out.npy")
    actual = np.load(folder / "out.npy", max_header_size=1 << 20)
    assert actual.dtype == dtype
    for field in dtype.names or [...]:
        assert_same(actual[field], expected[field])


@pytest.mark.parametrize("framework", [None, "torch", "jax"])
def test_a_framework_without_dates_points_to_numpy(tmp_path, framework):
    np.save(tmp_path / "days.npy", np.array(["2020-02-29"], "datetime64[D]"))
    with pytest.raises(hr.UnsupportedError, match=r"days.*M8\[D\].*numpy"):
        hr.load(tmp_path / "days.npy", framework=framework)
