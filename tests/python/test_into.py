"""`into=`."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from machine import GPU, MIB
from places import JAX, MUTABLE, TORCH, assert_same_model, to_numpy
from references import assert_same, random_array, random_model, reference_save
from torch import nn

import headrace as hr

MODEL = random_model(count=2, shape=(4, 6))


@pytest.fixture
def path(tmp_path):
    return reference_save(MODEL, tmp_path / "m.safetensors")


def zeros(shape=(4, 6), dtype=np.float32):
    return np.zeros(shape, dtype)


def tied_module(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Embedding(7, 3), nn.BatchNorm1d(3), nn.Linear(3, 7))
    module[2].weight = module[0].weight
    module(torch.arange(5))  # Moves the buffers off their defaults.
    return module


def arrays_of(module):
    return {name: to_numpy(tensor).copy() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("place", MUTABLE)
def test_a_dict_is_filled_in_place(path, place):
    tensors = {name: place.put(zeros()) for name in MODEL}
    given = dict(tensors)
    assert hr.load(path, into=given) is given
    assert_same_model(tensors, MODEL)


@pytest.mark.parametrize("place", TORCH)
@pytest.mark.parametrize("omitted", [None, "0.weight", "2.weight"])
def test_tied_weights_are_filled_once_from_either_name(tmp_path, place, omitted):
    expected = arrays_of(tied_module(seed=0))
    stored = {name: array for name, array in expected.items() if name != omitted}
    module = tied_module(seed=1).to(place.device)
    addresses = [parameter.data_ptr() for parameter in module.parameters()]
    with hr.record() as reports:
        hr.load(reference_save(stored, tmp_path / "m.safetensors"), into=module)
    assert_same_model(module.state_dict(), expected)
    assert [parameter.data_ptr() for parameter in module.parameters()] == addresses
    once = sum(array.nbytes for name, array in expected.items() if name != "2.weight")
    assert [report.bytes for report in reports] == [once]


def test_no_second_copy_is_made(folder):
    model = {"w": np.ones(2 * MIB, np.float64)}
    path = reference_save(model, folder / "m.safetensors")
    destination = np.zeros(2 * MIB, np.float32)
    tracemalloc.start()
    try:
        hr.load(path, into={"w": destination})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MIB
    assert (destination == 1).all()


@pytest.mark.parametrize("place", MUTABLE)
def test_a_slice_is_cast_to_the_destinations_type(tmp_path, place):
    array = np.arange(24, dtype=np.int32).reshape(4, 6)
    np.save(tmp_path / "a.npy", array)
    tensor = place.put(zeros((4, 3), np.float16))
    hr.load(tmp_path / "a.npy", into=tensor, slices=np.s_[:, ::-2])
    assert_same(to_numpy(tensor), array[:, ::-2].astype(np.float16))


@pytest.mark.parametrize("place", TORCH)
def test_a_view_is_filled_and_its_neighbours_are_not(path, place):
    fused = place.put(zeros((4, 4, 6)))
    hr.load(path, into={"layer0": fused[2], "layer1": fused[1]})
    assert_same(to_numpy(fused), np.stack([zeros(), MODEL["layer1"], MODEL["layer0"], zeros()]))


def test_names_limit_what_is_filled(path):
    tensors = {"layer0": zeros(), "layer1": zeros(), "not in the file": zeros()}
    hr.load(path, into=tensors, names=["layer1"])
    assert_same(tensors["layer1"], MODEL["layer1"])
    assert not tensors["layer0"].any()


@pytest.mark.gpu
def test_destinations_may_be_on_several_devices(path):
    tensors = {"layer0": zeros(), "layer1": hr.empty((4, 6), device=GPU)}
    assert_same_model(hr.load(path, into=tensors), MODEL)


def test_autograd_learns_that_a_parameter_changed(path):
    parameter = nn.Parameter(torch.ones(4, 6))
    loss = (parameter * parameter).sum()
    hr.load(path, into={"layer0": parameter})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: np.frombuffer(bytes(96), np.float32).reshape(4, 6), ValueError, "read-only"),
        (lambda: torch.zeros(1).expand(4, 6), ValueError, "overlap"),
        (lambda: zeros((4, 5)), ValueError, "too small"),
        (lambda: zeros((6, 4)), ValueError, r"\(4, 6\).*\(6, 4\)"),
        (lambda: zeros(dtype=np.complex64), ValueError, "no cast"),
        (lambda: zeros(dtype=">f4"), ValueError, ">f4"),
        (lambda: zeros(dtype="S4"), ValueError, "S4"),
        (lambda: zeros(dtype=object), ValueError, "objects"),
        (lambda: torch.zeros(4, 6, device="meta"), ValueError, "real device"),
        (lambda: torch.zeros(4, 6).to_sparse(), ValueError, "sparse"),
        (object, TypeError, "object"),
    ],
)
def test_a_bad_destination_is_refused_before_any_byte_moves(path, make, error, words):
    good = zeros()
    with pytest.raises(error, match=f"layer1.*{words}") as caught:
        hr.load(path, into={"layer0": good, "layer1": make()})
    assert isinstance(caught.value, hr.Error)
    assert not good.any()


@pytest.mark.parametrize("place", JAX)
def test_a_jax_array_is_never_changed(path, place):
    with pytest.raises(hr.ArgumentError, match="read-only"):
        hr.load(path, into={"layer0": place.put(zeros())})


def test_a_destination_that_the_file_lacks_is_refused(path):
    tensors = {"layer0": zeros(), "bias": zeros()}
    with pytest.raises(hr.NoTensorError, match="bias"):
        hr.load(path, into=tensors)
    assert not tensors["layer0"].any()


def test_empty_tensors_are_not_taken_for_tied(tmp_path):
    path = reference_save({"stored": random_array((0,))}, tmp_path / "m.safetensors")
    with pytest.raises(hr.NoTensorError, match="absent"):
        hr.load(path, into={"stored": torch.empty(0), "absent": torch.empty(0)})


@pytest.mark.parametrize(
    ("options", "words"),
    [({"dtype": "float16"}, "float16"), ({"device": GPU}, GPU), ({"names": ["layer1"]}, "layer1")],
)
def test_arguments_that_contradict_the_destination_are_refused(path, options, words):
    with pytest.raises(hr.ArgumentError, match=words):
        hr.load(path, into={"layer0": zeros()}, **options)


def test_a_name_is_filled_from_its_tie_outside_names(tmp_path):
    hr.save({"weight": np.ones((4, 6), np.float32)}, tmp_path)
    shared = zeros()
    hr.load(tmp_path, into={"weight": shared, "head": shared}, names=["head"])
    assert shared.all()


def test_a_module_whose_state_is_a_copy_is_refused(tmp_path):
    module = nn.Linear(2, 2)
    hr.save(module, tmp_path)
    module.register_state_dict_post_hook(
        lambda _, state, *__: state.update(bias=state["bias"].clone())
    )
    with pytest.raises(hr.ArgumentError, match=r"'bias'.*gives a copy"):
        hr.load(tmp_path, into=module)


def test_a_tensor_whose_storage_was_shrunk_is_refused(tmp_path):
    tensor = torch.ones(100)
    hr.save({"w": tensor}, tmp_path)
    tensor.untyped_storage().resize_(8)
    with pytest.raises(hr.UnsupportedError, match="shrunk"):
        hr.load(tmp_path, into={"w": tensor})


def layers(count):
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))


def saved(tensors, folder):
    hr.save(tensors, folder)
    return folder


@pytest.mark.filterwarnings("error")
def test_a_file_with_more_layers_fills_a_module_only_if_the_load_is_narrowed(folder):
    deep, shallow = layers(4), layers(2)
    before = arrays_of(shallow)
    with pytest.raises(hr.ArgumentError, match="strict=False") as caught:
        hr.load(saved(deep, folder), into=shallow)
    assert all(f"'{n}.{kind}'" in str(caught.value) for n in (2, 3) for kind in ("weight", "bias"))
    assert_same_model(shallow.state_dict(), before)
    for options in ({"strict": False}, {"names": list(before)}):
        module = hr.load(folder, into=layers(2), **options)
        assert_same_model(module.state_dict(), arrays_of(deep[:2]))
    assert_same_model(hr.load(folder, into=shallow.state_dict()), arrays_of(deep[:2]))


def test_a_longer_parameter_list_is_refused_too(folder):
    long, short = (nn.ParameterList(torch.ones(2) for _ in range(n)) for n in (3, 2))
    with pytest.raises(hr.ArgumentError, match="no place for '2'"):
        hr.load(saved(long, folder), into=short)


def test_a_file_with_fewer_layers_fills_what_it_has_only_if_not_strict(folder):
    shallow, deep = layers(1), layers(2)
    expected = arrays_of(deep) | arrays_of(shallow)
    with pytest.raises(hr.NoTensorError, match=r"'1\.weight', '1\.bias'"):
        hr.load(saved(shallow, folder), into=deep)
    assert_same_model(hr.load(folder, into=deep, strict=False).state_dict(), expected)
    with pytest.raises(hr.NoTensorError, match=r"1\.bias"):
        hr.load(folder, into=deep, strict=False, names=["0.bias", "1.bias"])
    with pytest.raises(hr.NoTensorError, match=r"net\.0\.bias"):
        hr.load(folder, into=nn.ModuleDict({"net": deep}), strict=False)


def test_a_stray_tensor_of_a_submodule_only_warns(folder):
    source, module = (nn.ModuleDict({"attn": layers(1)}) for _ in range(2))
    module["act"] = nn.ReLU()
    module["act"].register_buffer("table", torch.ones(2), persistent=False)
    strays = {name: torch.ones(2) for name in ("act.table", "attn.0.mask", "attn.bias")}
    with pytest.warns(UserWarning, match=", ".join(map(repr, strays))) as caught:
        hr.load(saved(source.state_dict() | strays, folder), into=module)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same_model(module.state_dict(), arrays_of(source))


@pytest.mark.parametrize(
    ("stored", "module", "name"),
    [
        (nn.LSTM(2, 2, 4), nn.LSTM(2, 2, 2), "weight_ih_l3"),
        (nn.GRU(2, 2, bidirectional=True), nn.GRU(2, 2), "bias_hh_l0_reverse"),
        (layers(2), layers(1).append(nn.Identity()), "1.weight"),
        (*(nn.ParameterDict({key: torch.ones(1) for key in keys}) for keys in ("ab", "a")), "b"),
        (nn.Linear(2, 2), nn.Linear(2, 2, bias=False), "bias"),
        (nn.MultiheadAttention(2, 1, add_bias_kv=True), nn.MultiheadAttention(2, 1), "bias_k"),
    ],
)
def test_a_parameter_that_the_module_lacks_is_refused(folder, stored, module, name):
    with pytest.raises(hr.ArgumentError, match=f"no place for .*'{name}'"):
        hr.load(saved(stored, folder), into=module)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.uint8])
@pytest.mark.parametrize("scale", ["0.weight_scale", "0.SCB", "0.weight.absmax"])
def test_quantized_weights_do_not_lose_their_scales(folder, dtype, scale):
    state = {"0.weight": torch.ones(2, 2).to(dtype), "0.bias": torch.ones(2)}
    unrelated = saved(state | {"1.scale": torch.ones(1)}, folder)
    assert hr.load(unrelated, into=layers(1), strict=False)[0].weight.sum() == 4
    saved(state | {scale: torch.ones(1)}, folder)
    for into in layers(1), layers(1).state_dict():
        for options in {}, {"strict": False}, {"names": list(state)}, {"casting": "unsafe"}:
            with pytest.raises(hr.ArgumentError, match=f"cast without '{scale}'"):
                hr.load(folder, into=into, **options)
    asked = hr.load(folder, into=layers(1).state_dict(), dtype={"0.weight": "float32"})
    with_scale = hr.load(folder, into=layers(1).state_dict() | {scale: torch.zeros(1)})
    assert asked["0.weight"].sum() == with_scale["0.weight"].sum() == 4


def test_images_are_cast_while_their_labels_stay_unread(folder):
    images = torch.full((2,), 9, dtype=torch.uint8)
    saved({"images": images, "labels": torch.ones(2)}, folder)
    assert hr.load(folder, into={"images": torch.zeros(2)})["images"].tolist() == [9, 9]
    saved({"images": images, "scale": torch.ones(1)}, folder)
    with pytest.raises(hr.ArgumentError, match="cast without 'scale'"):
        hr.load(folder, into={"images": torch.zeros(2)})


def test_the_destination_does_not_decide_which_float8_a_void_array_is(folder):
    np.save(path := folder / "a.npy", np.array([1.5, 2], ml_dtypes.float8_e4m3fn))
    with pytest.raises(hr.ArgumentError, match=r"which float8 type.*dtype="):
        hr.load(path, into=torch.zeros(2, dtype=torch.float8_e5m2))
    into = torch.zeros(2, dtype=torch.float8_e4m3fn)
    assert hr.load(path, into=into, dtype=into.dtype).tolist() == [1.5, 2]


def test_floats_fill_integers_only_when_that_is_asked_for(folder):
    saved({name: np.full(1, 2.5) for name in "abc"}, folder)

    def filled(**options):
        into = {"a": zeros(1, np.int8), "b": zeros(1, bool), "c": zeros(1)}
        return [array.item() for array in hr.load(folder, into=into, **options).values()]

    with pytest.raises(hr.ArgumentError, match=r"integers 'a', 'b'.*dtype="):
        filled()
    with pytest.warns(UserWarning, match="'a', 'b', which stay unfilled"):
        assert filled(strict=False) == [0, False, 2.5]
    assert filled(names=["c"]) == [0, False, 2.5]
    assert filled(dtype={"a": "int8", "b": "bool"}) == filled(casting="unsafe") == [2, True, 2.5]


def test_float64_is_not_taken_for_a_quantized_type(folder):
    saved({"weight": np.full(1, 2.5), "other": np.ones(1)}, folder)
    assert hr.load(folder, into={"weight": zeros(1)})["weight"] == 2.5
    assert hr.load(folder, dtype="float32", framework="numpy")["weight"].dtype == np.float32
