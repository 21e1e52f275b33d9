"""Files of `torch.save`, beside what `torch.load` gives for them."""

import ctypes
import json
import pickle
import struct
import warnings
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from machine import DRIVER, GPU, MIB
from places import to_numpy

import headrace as hr

GRID = torch.arange(120.0).reshape(2, 3, 4, 5)
VIEWS = {
    "whole": GRID,
    "row": GRID[1],
    "transposed": GRID.permute(3, 1, 0, 2),
    "gaps": GRID[:, 1:, ::2, 1::3],
    "broadcast": GRID[0, :, :1, 2].expand(4, 3, 6),
    "scalar broadcast": GRID[1, 1, 1, 1].expand(7),
    "windows": GRID.flatten().unfold(0, 9, 4),
    "diagonal": GRID[0, 0].diagonal(),
    "scalar": GRID[1, 2, 3, 4],
    "empty": GRID[:, :0],
}


class Callback:
    def __init__(self, content=None):
        self.content = content


@pytest.fixture(params=["zip", "legacy"])
def save(request, folder):
    def save(content, name="model.pt", **options):
        is_zip = request.param == "zip"
        torch.save(content, folder / name, _use_new_zipfile_serialization=is_zip, **options)
        return folder / name

    return save


def bytes_of(tensor):
    return to_numpy(tensor.clone(memory_format=torch.contiguous_format)).tobytes()


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert bytes_of(ours) == bytes_of(theirs)
        return
    assert type(ours) is type(theirs)
    for attribute in "default_factory", "maxlen", "dtype":
        assert getattr(ours, attribute, None) == getattr(theirs, attribute, None)
    if isinstance(theirs, np.ndarray):
        assert (ours.shape, ours.tobytes()) == (theirs.shape, theirs.tobytes())
        assert ours.flags.writeable
        assert ours.strides == theirs.strides or not ours.size
    elif isinstance(theirs, dict):
        assert_same([*ours.items()], [*theirs.items()])
        assert getattr(ours, "_metadata", None) == getattr(theirs, "_metadata", None)
    elif isinstance(theirs, list | tuple | deque):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, Namespace | SimpleNamespace):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours == theirs if isinstance(theirs, set | frozenset) else repr(ours) == repr(theirs)


def load_both_ways(path):
    ours, theirs = hr.load(path, framework="torch"), torch.load(path, weights_only=False)
    assert_same(ours, theirs)
    return ours, theirs


def rezip(path, change, compression=zipfile.ZIP_STORED):
    """`change` takes the members, by their names within the archive's folder."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in change(members).items():
            archive.writestr(f"archive/{name}", content)
    return path


def with_pickle(folder, content):
    """An archive with that pickle, and a storage "0" of 6 floats."""
    torch.save(torch.arange(6.0), folder / "made.pt")
    return rezip(folder / "made.pt", lambda members: members | {"data.pkl": content})


def pickled_view(offset, shape, strides, key=b"0"):
    def pushed(value):
        return pickle.dumps(value, 2)[2:-1]

    storage = b"(U\7storagectorch\nFloatStorage\nU\1" + key + b"U\3cpuK\6tQ"
    arguments = storage + pushed(offset) + pushed(shape) + pushed(strides)
    return b"ctorch._utils\n_rebuild_tensor\n(" + arguments + b"tR"


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_a_training_checkpoint_comes_back_as_from_torch(save, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    tagged = torch.ones(2)
    tagged.note = "an attribute"
    shared = [1, {"a": GRID}]
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "wrapped": (model[0].weight, tagged),
        "integers": [0, -1, 255, 65536, -(2**31), 2**53, -(2**63), 2**64, -(2**72), 3**99, True],
        "floats": [0.1, -0.0, 5e-324, float("inf"), float("nan"), 1 - 2j],
        "text": ["", 'é"\n\0😀', "\udc80", b"", bytes(range(256)), bytearray(b"ab"), None],
        "sets": [set(), {1, (2, "b")}, frozenset({"a"}), Counter("abb"), OrderedDict(b=1, a=2)],
        "paths": [Path("/a/b"), Path(), PurePosixPath("a/b"), PureWindowsPath("C:/a/b")],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.device("cpu"), GRID.shape],
        "spaces": [Namespace(a=1, w=GRID[0]), SimpleNamespace(b=[]), Namespace()],
        "keys": {1: GRID[1], None: 2, ("a", 1): GRID[0, 1], "a.1": GRID[0, 2], 0.5: ()},
        "shared": [shared, shared],
    }
    load_both_ways(save(checkpoint, pickle_protocol=protocol))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_values_and_collections_come_back_as_from_torch(save, protocol):
    grid = np.arange(24, dtype="f4").reshape(2, 3, 4)
    factories = [None, int, float, str, list, set, dict, OrderedDict, Counter, deque]
    checkpoint = {
        "random": (np.random.RandomState(1).get_state(), np.random.PCG64(1).state),
        "scalars": [np.dtype(code).type(3) for code in "?bBhHiIlLefdFD"],
        "text": [np.str_("é€😀"), np.str_(""), np.bytes_(b"a"), np.array(["a", "bc"])],
        "arrays": [grid, grid.T, grid.transpose(1, 0, 2), grid[:, ::2], grid[:0], np.array(1.5)],
        "defaults": [defaultdict(factory, a=GRID) for factory in factories],
        "queues": [deque(), deque([1, {"w": GRID[0]}], maxlen=3)],
        "keys": {np.int8(-3): [GRID[1]], np.str_("é€😀"): [GRID[1]], np.True_: [GRID[1]]},
    }
    _, theirs = load_both_ways(path := save(checkpoint, pickle_protocol=protocol))
    parts = {f"keys.{key}": part for key, part in theirs["keys"].items()}
    parts |= {"queues.1": theirs["queues"][1], "defaults.4": theirs["defaults"][4]}
    for prefix, part in parts.items():
        assert_same(hr.load(path, framework="torch", prefix=prefix), part)


def test_a_loaded_checkpoint_with_deques_and_numpy_keys_can_be_saved(save, folder):
    queues = [deque(), deque([0.5, {"w": GRID}], maxlen=3)]
    labels = {np.int64(-3): "a", (np.float32(0.1), np.True_): {np.uint8(1)}}
    loaded = hr.load(save({"queues": queues, "labels": labels}), framework="torch")
    hr.save(loaded, folder / "again")
    again = hr.load(folder / "again", framework="torch")
    assert_same(again["queues"], queues)
    assert again["labels"] == labels


@pytest.mark.parametrize(
    "value", [np.array([None]), np.zeros(1, "i4,f4"), np.datetime64(1, "s"), np.ma.ones(1)]
)
def test_other_numpy_values_are_foreign(save, value):
    with pytest.raises(hr.UnsupportedError, match="class 'numpy"):
        hr.load(save({"value": value}))


def test_a_cyclic_or_heavily_shared_value_blocks_only_the_loads_that_ask_for_it(save):
    cyclic, doubled, deep, betas = [GRID], [0], [], (0.9, 0.99)
    cyclic.append(cyclic)
    for _ in range(70):
        deep = [deep]
    for _ in range(50):
        doubled = [doubled, doubled]
    odd = {"holds itself": cyclic, "repeats shared": doubled, "nested deeper": deep}
    model = {"w": GRID, "betas": [betas, betas]}
    checkpoint = {"run": odd, "model": model, "ema": model}
    checkpoint["all"] = {"again": checkpoint}
    with hr.Model(save(checkpoint)) as opened:
        for prefix in "model", "ema":
            assert_same(opened.load(framework="torch", prefix=prefix), model)
        for words in odd:
            with pytest.raises(hr.UnsupportedError, match=f"list .*{words}"):
                opened.load(prefix=f"run.{words}")
        with pytest.raises(hr.UnsupportedError, match="holds itself"):
            opened.load(prefix="all")


def test_a_file_of_none_or_of_one_tensor_loads(save):
    load_both_ways(save(None))
    into = torch.zeros_like(GRID)
    assert hr.load(save(GRID), into=into) is into
    assert_same(into, GRID)


def test_a_file_and_a_save_give_the_same_names(save, folder):
    huge = 7**6000
    state = {"a": {"b": GRID[0], "c": GRID[1]}, "a.b": GRID[0, 0], "a.c": 1}
    state |= {key: [torch.ones(2)] for key in (-(2**70), 2**2048 - 1, 2**2048, huge)}
    hr.save(state, folder / "saved.safetensors")
    ours, theirs = (dict(hr.iter_tensors(it, framework="torch")) for it in (save(state), folder))
    assert_same(dict(sorted(ours.items())), dict(sorted(theirs.items())))
    assert_same(ours["a.b"], state["a.b"])
    assert [*hr.load(save(state))] == [*state]
    assert [*hr.load(save({huge: 1, "a": {"w": GRID}}), prefix="a")] == ["w"]
    with pytest.raises(hr.UnsupportedError, match="Callback"):
        hr.load(save({huge: Callback()}))


def test_every_type_loads(save):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 "
    names += "complex128 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e8m0fnu"
    tensors = {name: GRID[0].to(getattr(torch, name), copy=True) for name in names.split()}
    # PyTorch itself cannot read its newer types back from a legacy file.
    assert_same(hr.load(save(tensors), framework="torch"), tensors)
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    loaded = hr.load(save(pairs.view(torch.float4_e2m1fn_x2)), framework="torch")
    assert loaded.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(loaded.view(torch.uint8), pairs)


def test_names_are_the_keys_that_lead_to_the_tensors(save):
    path = save({"a": [GRID[0], {None: GRID[1]}], ("b", 2): GRID[0, 0], "b.2": GRID[0, 1]})
    info = hr.inspect(path)
    assert (info.format, [*info.tensors]) == ("pytorch", ["a.0", "a.1.None", "b.2#2", "b.2"])
    assert [*hr.inspect(save(GRID, "grid.pt")).tensors] == ["grid"]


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


@pytest.mark.parametrize("as_given", [lambda it: it, lambda it: it.state_dict()])
def test_the_state_of_an_optimizer_is_never_lost_in_silence(save, as_given):
    def trained(steps):
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.randn(3)).sum().backward()
            optimizer.step()
        return model, optimizer

    model, optimizer = trained(2)
    path = save({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    model, fresh = trained(0)
    for strict in True, False:
        with pytest.raises(hr.ArgumentError, match=r"'optimizer\.state\.0\.step'.*load_state_dict"):
            hr.load(path, into={"model": model, "optimizer": as_given(fresh)}, strict=strict)
    fresh.load_state_dict(hr.load(path, prefix="optimizer", framework="torch"))
    assert_same(fresh.state_dict(), optimizer.state_dict())
    model, used = trained(1)
    with pytest.warns(UserWarning, match=r"'optimizer\.param_groups\.0\.lr'.*stay as they are"):
        hr.load(path, into={"model": model, "optimizer": as_given(used)}, strict=False)
    assert_same(used.state_dict(), optimizer.state_dict())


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


def test_a_module_is_filled(save):
    stored, model = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    hr.load(save(stored.state_dict()), into=model)
    assert_same(model.state_dict(), stored.state_dict())


def test_shards_load_from_a_folder_and_a_url_unless_there_are_safetensors(save, folder, web):
    shards = {"one.bin": {"a": GRID, "tied": GRID}, "two.bin": {"b": VIEWS["transposed"]}}
    for file, tensors in shards.items():
        save(tensors, file)
    files = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    save({"step": 1}, "optimizer.pt")
    for source in folder, web.put_folder("model", folder), [folder / file for file in shards]:
        loaded = hr.load(source, framework="torch")
        assert_same(loaded, shards["one.bin"] | shards["two.bin"])
        assert loaded["tied"] is loaded["a"]
        assert loaded["b"].stride() == VIEWS["transposed"].stride()
    save({"single": GRID}, "pytorch_model.bin")
    assert [*hr.load(folder)] == ["single"]
    hr.save({"safe": GRID}, folder / "model.safetensors")
    assert [*hr.load(folder)] == ["safe"]


@pytest.mark.filterwarnings("error")
def test_several_files_lose_their_plain_values_only_with_a_warning(save):
    first, flat = save({"a": GRID}, "first.pt"), save({"b": GRID}, "flat.pt")
    assert [*hr.load([first, flat])] == ["a", "b"]
    with pytest.warns(UserWarning, match="values that are no tensors"):
        assert [*hr.load([first, save({"b": GRID, "step": 1})])] == ["a", "b"]


def test_a_foreign_object_blocks_only_the_loads_that_ask_for_it(save):
    path = save({"weights": {"w": GRID}, "callback": Callback(), "best": range(1)})
    with pytest.raises(hr.UnsupportedError, match=r"test_pytorch_files\.Callback.*prefix="):
        hr.load(path)
    with pytest.raises(hr.UnsupportedError, match=r"\.Callback.*--prefix.*names="):
        hr.load(path, names=["callback.content"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(hr.load(path, framework="torch", names=["weights.w"]), {"weights.w": GRID})
        assert_same(hr.load(path, framework="torch", prefix="weights"), {"w": GRID})
    with pytest.raises(hr.UnsupportedError, match=r"linear\.Linear.*state_dict"):
        hr.load(save(torch.nn.Linear(1, 1)))


def test_a_refusal_suggests_a_prefix_that_loads(save):
    callbacks = {Callback: {"scores": [*GRID[0]]}}  # Early versions of Lightning have such keys.
    path = save({"callbacks": callbacks, "optimizer": [*GRID], "state_dict": {"w": GRID}})
    words = r"\['callbacks'\] has a key with an object .*\.Callback.*prefix='state_dict'"
    with pytest.raises(hr.UnsupportedError, match=words):
        hr.load(path)
    with pytest.raises(hr.UnsupportedError, match="prefix=, or"):
        hr.load(save({"first": Callback(), "model": [GRID, Callback()]}))
    with pytest.raises(hr.UnsupportedError, match="prefix='ema'"):
        hr.load(save({"first": Callback(), "model": [*GRID, Callback()], "ema": [GRID]}))


def test_a_prefix_warns_only_of_the_objects_below_it(save):
    stored = torch.nn.Linear(3, 2)
    path = save({"model": stored.state_dict(), "model_ema": stored, "run": [GRID, Callback(GRID)]})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(hr.load(path, framework="torch", prefix="model"), stored.state_dict())
        filled = hr.load(path, prefix="model.", into=torch.nn.Linear(3, 2))
    assert_same(filled.state_dict(), stored.state_dict())
    with pytest.warns(UserWarning, match=r"without 'run\.1': .*Callback"):
        assert [*dict(hr.iter_tensors(path, prefix="run"))] == ["0"]


@pytest.mark.parametrize("prefix", ["model", "model.0."])
def test_a_prefix_that_leads_to_a_pickled_module_names_its_class(save, prefix):
    path = save({"model": torch.nn.Sequential(torch.nn.Linear(3, 2))})
    for options in {}, {"into": torch.nn.Linear(3, 2)}, {"names": ["weight"]}:
        with pytest.raises(hr.UnsupportedError, match=r"container\.Sequential"):
            hr.load(path, prefix=prefix, **options)


@pytest.mark.filterwarnings("ignore:.*(quantiz|Storage|experimental)")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Callback([GRID]), "Callback"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.quantize_per_tensor(GRID, 1, 0, torch.qint8), "quantised"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(2, dtype=torch.complex32), "complex32"),
        (lambda: torch.ones(1).expand(2**40), "limit for views"),
        (lambda: {GRID: 1}, "tensor as a key"),
        (lambda: defaultdict(Callback, a=GRID), "defaultdict.*Callback"),
    ],
)
def test_a_tensor_that_cannot_be_loaded_is_never_left_out_in_silence(save, make, words):
    path = save({"odd": make(), "plain": GRID})
    with pytest.warns(UserWarning, match=f"without 'odd'.*{words}"):
        assert_same(dict(hr.iter_tensors(path, framework="torch")), {"plain": GRID})
    with pytest.raises(hr.UnsupportedError, match=words):
        hr.load(path, names=["odd"])


def test_nothing_that_the_file_names_is_run(save, folder):
    class Trap:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    path = save({"trap": Trap(), "w": GRID}, pickle_protocol=4)
    with pytest.raises(hr.UnsupportedError, match=r"Path\.touch"):
        hr.load(path)
    assert not (folder / "ran").exists()
    torch.load(path, weights_only=False)
    assert (folder / "ran").exists()


def flip_bit_of(path, found):
    content = bytearray(path.read_bytes())
    content[content.index(found)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["whole", "transposed"])
def test_damage_to_a_storage_is_found(folder, device, name):
    torch.save({name: VIEWS[name], "row": GRID[0]}, path := folder / "model.pt")
    with hr.record() as reports:
        hr.load(path, device=device)
    assert sum(report.verified_bytes for report in reports) == GRID.nbytes
    flip_bit_of(path, struct.pack("<2f", 118, 119))
    with pytest.raises(hr.ChecksumError, match=name):
        hr.load(path, framework="torch")
    with pytest.raises(hr.ChecksumError, match=name):
        hr.load(path, device=device)
    assert hr.load(path, device=device, verify=False)[name].numpy().max() == 119
    flip_bit_of(path, b"row")
    with pytest.raises(hr.ChecksumError, match="pickle"):
        hr.inspect(path)


def test_a_file_without_checksums_loads(folder):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"w": GRID}, path := folder / "model.pt")
    load_both_ways(path)
    assert not hr.inspect(path).tensors["w"].has_checksum


def test_an_archive_of_a_zip_tool_or_a_big_endian_machine_loads(folder):
    torch.save({"w": VIEWS["transposed"]}, path := folder / "model.pt")
    load_both_ways(rezip(path, lambda it: dict(reversed(it.items())), zipfile.ZIP_DEFLATED))
    swapped = {"byteorder": b"big", "data/0": GRID.numpy().byteswap().tobytes()}
    ours, _ = load_both_ways(rezip(path, lambda it: it | swapped))
    assert torch.equal(ours["w"], VIEWS["transposed"])


def test_chunks_take_a_contiguous_tensor_and_refuse_a_strided_one(save):
    path = save(VIEWS)
    rows = [chunk.numpy().copy() for chunk in hr.chunks(path, name="row", device="cpu")]
    assert np.array_equal(np.concatenate(rows), GRID[1].numpy())
    with pytest.raises(hr.UnsupportedError, match="strided view"):
        hr.chunks(path, name="gaps", device="cpu")
    with pytest.raises(hr.UnsupportedError, match="strided view"):
        hr.matmul(*[save(GRID[0, 0, :, :4].T)] * 2)


def test_a_cut_file_is_called_one(save):
    content = (path := save({"w": GRID})).read_bytes()
    for size in 60, 200, len(content) - 1:
        path.write_bytes(content[:size])
        with pytest.raises(hr.FormatError, match="incomplete download"):
            hr.inspect(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"}N" + b"2\x86" * 60 + b"Ns.", "expands past the limit"),
        (b"Nr\xff\xff\xff\x7f.", "memo is too large"),
        (b"\x8e" + b"\xff" * 8 + b".", "no end"),
        (b"N(a.", "stack is empty"),
        (b"cos\nsystem\n}b.", "no object"),
        (b"\xff.", "opcode 0xff"),
        (pickled_view(1, (6,), (1,)) + b".", "reaches past"),
        (pickled_view(0, (5,), (2**62,)) + b".", "reaches past"),
        (pickled_view(0, (2**40, 2**40), (0, 0)) + b".", "larger than any memory"),
        (pickled_view(5, (2,), (-1,)) + b".", "malformed tensor"),
        (pickled_view(0, (1,) * 65, (1,) * 65) + b".", "over 64 axes"),
        (pickled_view(0, (1,), (1,), key=b"7") + b".", "the file lacks"),
        (b"(" + pickled_view(0, (2**25,), (0,)) + b"222t.", "tied tensors pass the limit"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_made_up_pickle_is_refused(folder, content, words):
    with pytest.raises(hr.FormatError, match=words):
        hr.inspect(with_pickle(folder, content))


def test_a_broadcast_of_too_many_ranges_is_refused_but_its_slice_loads(folder):
    path = with_pickle(folder, pickled_view(3, (2**22 + 1,), (0,)) + b".")
    with pytest.raises(hr.UnsupportedError, match="limit of 4194304 strided ranges"):
        hr.load(path)
    assert hr.load(path, slices={"made": np.s_[-2:]}).numpy().tolist() == [3, 3]


def test_torchscript_is_named(folder):
    """`torch.load` knows it by the same member."""
    path = rezip(with_pickle(folder, b"N."), lambda it: it | {"constants.pkl": b")."})
    with pytest.raises(hr.FormatError, match="TorchScript"):
        hr.load(path)
