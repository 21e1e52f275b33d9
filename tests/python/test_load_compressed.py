"""Slices, casts, views and URLs of compressed tensors, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from places import to_numpy
from references import assert_same

import headrace as hr

CUBE = np.random.default_rng(0).normal(size=(7, 211, 127)).astype("f4")
"""Three blocks, whose ends split rows."""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("cube") / "cube.hrz"
    hr.save({"before": np.arange(5), "cube": CUBE}, path)
    return path


@settings(max_examples=40)
@given(index=hnp.basic_indices(CUBE.shape, allow_newaxis=True), cast=st.sampled_from(["f4", "f2"]))
def test_a_slice_and_a_cast_are_numpys(path, device, index, cast):
    options = {"slices": {"cube": index}, "dtype": {"cube": np.dtype(cast).name}}
    loaded = hr.load(path, device=device, **options)
    assert_same(to_numpy(loaded["cube"]), np.asarray(CUBE[index]).astype(cast))


@settings(max_examples=20)
@given(rows=st.slices(CUBE.shape[1]), axes=st.permutations(range(3)))
def test_reads_of_one_tensor_fill_strided_views_and_leave_their_gaps(path, rows, axes):
    part = CUBE[:, rows]
    wide = np.zeros((*(part.shape[axis] for axis in axes), 2), "f4")
    view, first = wide[..., 1].transpose(np.argsort(axes)), np.empty_like(CUBE[0])
    with hr.Model(path) as model:
        model.read(
            [hr.Read("cube", index=np.s_[:, rows], into=view), hr.Read("cube", index=0, into=first)]
        )
    assert_same(view.copy(), part.copy())
    assert_same(first, CUBE[0])
    assert not wide[..., 0].any()


@pytest.mark.parametrize("compress", [False, True])
def test_a_url_is_read_in_large_requests_also_with_a_cast(folder, web, device, compress):
    array = np.resize(CUBE, 3 << 20)
    hr.save({"w": array}, folder, compress=compress)
    engine = hr.Engine(threads=1, staging_limit="8MiB")  # Its tasks have 512 KiB.
    with hr.Model(web.put_folder("m", folder), engine=engine) as model:
        web.requests.clear()
        assert_same(to_numpy(model.load(device=device, dtype="float64")["w"]), array.astype("f8"))
    assert max(len(request.range) for request in web.requests) > 2 << 20
