"""Views in files of `torch.save`: their strides, and the memory that they share."""

import ctypes

import numpy as np
import pytest
import pytorch_files
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from machine import DRIVER, GPU, MIB
from pytorch_files import (
    GRID,
    VIEWS,
    assert_same,
    load_both_ways,
    pickled_view,
    with_pickle,
)

import headrace as hr

save = pytorch_files.save


def test_views_load_with_slices_and_casts(save, device):
    path = save(VIEWS)
    for name, tensor in hr.iter_tensors(path, device=device):
        assert np.array_equal(tensor.numpy(), VIEWS[name].numpy())
    index = {name: np.s_[::-2, ...] for name, it in VIEWS.items() if it.ndim}
    loaded = hr.load(path, device=device, slices=index, dtype="float64")
    for name, part in index.items():
        assert loaded[name].dtype == "float64"
        assert np.array_equal(loaded[name].numpy(), VIEWS[name].numpy()[part])


def test_views_fill_strided_destinations(save):
    into = {name: torch.zeros(*it.shape, 2)[..., 0] for name, it in VIEWS.items()}
    assert_same(hr.load(save(VIEWS), into=into), VIEWS)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=4), st.integers(0, 9))
def test_any_strides_load(tmp_path_factory, axes, offset):
    view = GRID.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
    torch.save(view, path := tmp_path_factory.getbasetemp() / "view.pt")
    load_both_ways(path)


def test_dense_tensors_keep_their_strides_and_ties_their_memory(save):
    last = GRID.contiguous(memory_format=torch.channels_last)
    point = torch.ones(4, 3, 1, 1).to(memory_format=torch.channels_last)
    state = {"a": last, "turned": GRID[0, 0].T, "tied": last.detach(), "point": point, "b": GRID}
    ours, theirs = load_both_ways(path := save(state))
    assert [it.stride() for it in ours.values()] == [it.stride() for it in theirs.values()]
    assert ours["tied"].data_ptr() == ours["a"].data_ptr()
    assert hr.inspect(path).ties == {"tied": "a"}


def assert_shared_alike(path, framework, **options):
    """Each write must show in the same places, and long axes must have the same strides."""
    ours = hr.load(path, framework=framework, **options)
    theirs = torch.load(path, weights_only=False)
    theirs = theirs[options["prefix"]] if options else theirs
    assert [*ours] == [*theirs]
    ours = {name: torch.as_tensor(it) for name, it in ours.items()}
    assert_same(ours, theirs)
    for number, name in enumerate(it for it in theirs if theirs[it].numel()):
        for tensors in ours, theirs:
            tensors[name][(-1,) * tensors[name].ndim] = -1 - number
        assert_same(ours, theirs)
        if framework == "torch":
            long = [axis for axis, length in enumerate(theirs[name].shape) if length > 1]
            assert [*map(ours[name].stride, long)] == [*map(theirs[name].stride, long)]


@pytest.mark.parametrize("framework", ["torch", "numpy"])
@pytest.mark.parametrize("left_out", [(), ("whole",), ("whole", "transposed", "windows")])
def test_views_share_their_storage_as_in_torch(save, framework, left_out):
    views = {name: view for name, view in VIEWS.items() if name not in left_out}
    assert_shared_alike(save(views | {"tied": VIEWS["row"]}), framework)
    assert_shared_alike(save({"model": views, "other": GRID}), framework, prefix="model")


AXES = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3)


@example([([(2, 0), (2, 3)], 0)])  # Its gaps make up for its repeats.
@given(st.lists(st.tuples(AXES, st.integers(0, 20)), min_size=1, max_size=3))
def test_any_views_share_as_in_torch(tmp_path_factory, layouts):
    views = {
        str(number): GRID.as_strided([it[0] for it in axes], [it[1] for it in axes], offset)
        for number, (axes, offset) in enumerate(layouts)
    }
    torch.save(views, path := tmp_path_factory.getbasetemp() / "views.pt")
    assert_shared_alike(path, "torch")


def test_shared_elements_are_read_and_held_once(save):
    path = save({"wide": torch.ones(3).expand(2**22, 3), "whole": GRID, "row": GRID[1]})
    with hr.record() as reports:
        loaded = hr.load(path, framework="torch")
    assert loaded["wide"].untyped_storage().nbytes() == 12
    assert sum(report.bytes for report in reports) == 12 + GRID.nbytes


def kernel_launches():
    control = (ctypes.c_void_p * 7).in_dll(DRIVER, "headrace_fake_control")
    return ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p)(control[5])(b"cuLaunchKernel")


@pytest.mark.fake_gpu
def test_a_contiguous_tensor_passes_no_kernel_even_beside_a_view(save):
    path = save({"plain": torch.ones(8 * MIB, dtype=torch.uint8)[3:], "view": GRID[0, 0].T})

    def launches_for(*names):
        before = kernel_launches()
        hr.load(path, device=GPU, names=names, verify=False)
        return kernel_launches() - before

    assert launches_for("plain") == 0
    assert launches_for("plain", "view") == launches_for("view") > 0


def test_chunks_take_a_contiguous_tensor_and_refuse_a_strided_one(save):
    path = save(VIEWS)
    rows = [chunk.numpy().copy() for chunk in hr.chunks(path, name="row", device="cpu")]
    assert np.array_equal(np.concatenate(rows), GRID[1].numpy())
    with pytest.raises(hr.UnsupportedError, match="strided view"):
        hr.chunks(path, name="gaps", device="cpu")
    with pytest.raises(hr.UnsupportedError, match="strided view"):
        hr.matmul(*[save(GRID[0, 0, :, :4].T)] * 2)


def test_a_broadcast_of_too_many_ranges_is_refused_but_its_slice_loads(folder):
    path = with_pickle(folder, pickled_view(3, (2**22 + 1,), (0,)) + b".")
    with pytest.raises(hr.UnsupportedError, match="limit of 4194304 strided ranges"):
        hr.load(path)
    assert hr.load(path, slices={"made": np.s_[-2:]}).numpy().tolist() == [3, 3]
