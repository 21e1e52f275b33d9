"""The drop-in beside its original, which gives the expected values."""

import inspect
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from machine import GPU
from references import entry, raw_safetensors

import headrace as hr
import headrace.safetensors as drop_in
import headrace.safetensors.numpy
import headrace.safetensors.torch
from headrace.safetensors import SafetensorError, safe_open

TYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2
""".split()  # noqa: SIM905
ON_GPU = pytest.param(GPU, marks=pytest.mark.real_gpu)
WAYS = pytest.mark.parametrize(
    ("place", "backend"),
    [("cpu", "mmap"), ("cpu", "pread"), pytest.param(GPU, "mmap", marks=pytest.mark.real_gpu)],
)
GRID = torch.arange(24.0).view(4, 6)


def every_kind():
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name in TYPES:
        raw = torch.randint(2 if name == "bool" else 256, (3, 8), generator=generator)
        tensors[name] = raw.to(torch.uint8).view(getattr(torch, name))
    odd = {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), 'é"\n\x01\x7f😀': torch.ones(1)}
    return tensors | odd | {"grid": GRID.clone()}


def facts(tensor):
    raw = tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return tensor.dtype, tensor.shape, tensor.device, raw.tolist()


def all_facts(tensors):
    return [(name, facts(tensor)) for name, tensor in tensors.items()]


@pytest.fixture
def path(folder):
    safetensors.torch.save_file(every_kind(), folder / "model.safetensors", {"a": "b"})
    return folder / "model.safetensors"


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"{m}.{f}"
            for m in ("torch", "numpy")
            for f in ("load", "load_file", "save", "save_file")
        ),
        *("torch.load_model", "torch.save_model"),
    ],
)
def test_arguments_and_defaults_are_the_originals(name):
    def parameters(package):
        module, function = name.split(".")
        signature = inspect.signature(getattr(getattr(package, module), function))
        return [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    assert parameters(drop_in) == parameters(safetensors)


@WAYS
def test_a_load_gives_what_the_original_gives(path, place, backend):
    expected = safetensors.torch.load_file(path, place)
    assert all_facts(drop_in.torch.load_file(path, place, backend=backend)) == all_facts(expected)
    theirs = safetensors.safe_open(path, "pt")
    with safe_open(path, "pt", place, backend=backend) as file:
        assert (file.keys(), file.offset_keys()) == (theirs.keys(), theirs.offset_keys())
        for name in theirs.keys():  # noqa: SIM118
            assert facts(file.get_tensor(name)) == facts(expected[name])
            part, reference = file.get_slice(name), theirs.get_slice(name)
            assert part.get_shape() == reference.get_shape()
            assert part.get_dtype() == reference.get_dtype()


@WAYS
def test_slices_are_the_originals_and_outlive_the_file(path, place, backend):
    with safe_open(path, "pt", place, backend=backend) as file:
        part = file.get_slice("grid")
    path.unlink()
    s = np.s_
    basic = (1, -1, s[:], ..., (), s[1:9], s[3:1], s[::2], s[::2, 1::3], s[..., 2], None)
    for index in (*basic, [0, 2], True):
        assert facts(part[index]) == facts(GRID.to(place)[index])
    for index in (4, (0, 0, 0), 1.5):
        with pytest.raises(IndexError):
            part[index]


def test_a_step_on_the_last_axis_moves_whole_rows(path):
    with hr.record() as reports:
        part = safe_open(path, "numpy").get_slice("grid")[1:3, ::2]
    assert (part.tolist(), part.flags.owndata) == (GRID[1:3, ::2].tolist(), True)
    assert [report.bytes for report in reports] == [GRID[1:3].nbytes]


def test_jax_gets_the_originals_values(path):
    ours, theirs = (it.safe_open(path, "flax").get_tensor("grid") for it in (drop_in, safetensors))
    assert (type(ours), ours.tolist()) == (type(theirs), theirs.tolist())


def test_a_reversed_slice_is_not_taken_for_the_whole_tensor(path):
    part = safe_open(path, "numpy").get_slice("grid")
    assert part[::-1].tolist() == GRID.flip(0).tolist()
    for index in (4, [0, 2]):
        with pytest.raises(SafetensorError):
            part[index]


@pytest.mark.parametrize("place", ["cpu", ON_GPU])
@pytest.mark.parametrize("metadata", [None, {}, {"ü\t": 'a "b"'}])
def test_saved_bytes_are_the_originals(folder, place, metadata):
    tensors = {name: t.to(place) for name, t in every_kind().items()} | {"host": torch.ones(2)}
    drop_in.torch.save_file(tensors, folder / "ours", metadata)
    expected = safetensors.torch.save(tensors, metadata)
    assert (folder / "ours").read_bytes() == drop_in.torch.save(tensors, metadata) == expected
    assert safe_open(folder / "ours", "pt").metadata() == metadata


def test_metadata_is_saved_in_the_order_given():
    saved = drop_in.numpy.save({}, {"z": "1", "a": "2", "m": "3"})
    assert list(json.loads(saved[8:])["__metadata__"]) == ["z", "a", "m"]


def test_a_file_with_no_tensors_has_the_originals_bytes():
    for metadata in (None, {"a": "b"}):
        assert drop_in.numpy.save({}, metadata) == safetensors.numpy.save({}, metadata)


def test_arrays_on_any_device_save_and_load(folder, device):
    array = np.arange(6.0)
    drop_in.numpy.save_file({"a": hr.to_device(array, device), "b": array}, folder / "ours")
    assert (folder / "ours").read_bytes() == safetensors.numpy.save({"a": array, "b": array})
    loaded = safe_open(folder / "ours", "headrace", device).get_tensors()
    assert loaded["a"].numpy().tolist() == array.tolist()


def test_bytes_load_as_a_file_does(path):
    expected = safetensors.torch.load_file(path)
    assert all_facts(drop_in.torch.load(path.read_bytes())) == all_facts(expected)
    assert drop_in.torch.load(drop_in.torch.save({}, {})) == {}
    for data in (b"", path.read_bytes()[:-1]):
        with pytest.raises(SafetensorError, match="<bytes>"):
            drop_in.torch.load(data)


def test_numpy_stores_the_values_seen_and_loads_copies(folder):
    arrays = {"swapped": np.arange(3, dtype=">i4"), "turned": GRID.numpy().T, "one": np.array(1.0)}
    drop_in.numpy.save_file(arrays, folder / "ours")
    data = safetensors.numpy.save(arrays | {"turned": arrays["turned"].copy()})
    assert (folder / "ours").read_bytes() == drop_in.numpy.save(arrays) == data
    for loaded in (drop_in.numpy.load_file(folder / "ours"), drop_in.numpy.load(data)):
        assert all(np.array_equal(loaded[name], array) for name, array in arrays.items())
        assert all(array.flags.owndata and array.flags.writeable for array in loaded.values())


def test_the_cpu_is_lazy_and_private_and_holds_no_descriptor(path):
    before, descriptors = path.read_bytes(), len(list(Path("/proc/self/fd").iterdir()))
    with hr.record() as reports, safe_open(path, "pt") as file:
        tensor = file.get_tensor("grid")
    assert (reports, len(list(Path("/proc/self/fd").iterdir()))) == ([], descriptors)
    assert tensor.add_(1).tolist() == (GRID + 1).tolist()
    assert path.read_bytes() == before
    assert str(path) in Path("/proc/self/maps").read_text()
    del tensor
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_file_larger_than_memory_opens(folder):
    size = 1 << 40
    (folder / "huge").write_bytes(raw_safetensors({"a": entry("U8", [size], 0, size)}))
    os.truncate(folder / "huge", (folder / "huge").stat().st_size + size)
    assert drop_in.torch.load_file(folder / "huge")["a"][-1] == 0


def test_a_misaligned_tensor_arrives_aligned(folder):
    header = json.dumps({"a": entry("F32", [4, 6], 0, 96)}).encode().ljust(101)
    (folder / "odd").write_bytes((101).to_bytes(8, "little") + header + GRID.numpy().tobytes())
    tensor = drop_in.torch.load_file(folder / "odd")["a"]
    assert (tensor.data_ptr() % 4, tensor.tolist()) == (0, GRID.tolist())


@pytest.mark.parametrize(
    ("framework", "place", "backend"),
    [
        ("pt", "cpu", "mmap"),
        ("pt", "cpu", "pread"),
        ("numpy", "cpu", "mmap"),
        pytest.param("headrace", GPU, "mmap", marks=pytest.mark.gpu),
    ],
)
def test_a_request_for_all_of_a_damaged_tensor_fails(folder, framework, place, backend):
    path = folder / "checked.safetensors"
    hr.save({name: np.zeros(4, np.uint8) for name in "abcdef"}, path)
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    file = safe_open(path, framework, place, backend=backend)
    assert file.metadata() == safetensors.safe_open(path, "numpy").metadata()
    *sound, damaged = file.offset_keys()
    assert all(tuple(file.get_tensor(name).shape) == (4,) for name in sound)
    part = file.get_slice(damaged)
    assert tuple(part[:2].shape) == (2,)
    for request in (lambda: file.get_tensor(damaged), lambda: part[:], file.get_tensors):
        with pytest.raises(SafetensorError, match=f"'{damaged}' is damaged") as caught:
            request()
        assert isinstance(caught.value, hr.ChecksumError)


def test_a_checked_tensor_is_read_once_and_stays_mapped(folder):
    hr.save({"grid": GRID}, folder / "checked.safetensors")
    with hr.record() as reports, safe_open(folder / "checked.safetensors", "pt") as file:
        first, second = file.get_tensor("grid"), file.get_tensors()["grid"]
    assert first.data_ptr() == second.data_ptr()
    assert [report.verified_bytes for report in reports] == [GRID.nbytes]


@pytest.mark.parametrize("backend", ["mmap", "pread"])
@pytest.mark.parametrize("framework", ["pt", "numpy", "flax"])
def test_an_empty_list_takes_no_rows(path, framework, backend):
    ours, theirs = (
        package.safe_open(path, framework, backend=backend).get_slice("grid")[[]]
        for package in (drop_in, safetensors)
    )
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)


def use_after_close(package, path):
    with package.safe_open(path, "pt") as file:
        pass
    file.keys()


def open_other(package, path, write):
    write(path.with_name("other.npy"))
    package.safe_open(path.with_name("other.npy"), "pt")


INDEX = json.dumps({"weight_map": {"grid": "model.safetensors"}})
MISTAKES = {
    "no file": lambda it, path: it.safe_open(path.with_name("none"), "pt"),
    "a folder": lambda it, path: it.safe_open(path.parent, "pt"),
    "cut short": lambda it, path: open_other(it, path, lambda p: p.write_bytes(b"12")),
    "npy": lambda it, path: open_other(it, path, lambda p: np.save(p, np.ones(9))),
    "an index": lambda it, path: open_other(it, path, lambda p: p.write_text(INDEX)),
    "framework": lambda it, path: it.safe_open(path, "none"),
    "device": lambda it, path: it.safe_open(path, "pt", "none"),
    "negative device": lambda it, path: it.safe_open(path, "pt", -1),
    "numpy on a GPU": lambda it, path: it.safe_open(path, "numpy", "cuda"),
    "backend": lambda it, path: it.safe_open(path, "pt", backend="none"),
    "no tensor": lambda it, path: it.safe_open(path, "pt").get_tensor("none"),
    "no slice": lambda it, path: it.safe_open(path, "pt").get_slice("none"),
    "a number to get": lambda it, path: it.safe_open(path, "pt").get_tensor(1),
    "closed": use_after_close,
    "a list": lambda it, path: it.torch.save_file([GRID], path),
    "no tensor to save": lambda it, path: it.torch.save_file({"a": 1}, path),
    "a number as name": lambda it, path: it.torch.save_file({1: GRID}, path),
    "sparse": lambda it, path: it.torch.save_file({"a": GRID.to_sparse()}, path),
    "transposed": lambda it, path: it.torch.save_file({"a": GRID.T}, path),
    "shared": lambda it, path: it.torch.save_file({"a": GRID, "b": GRID[1]}, path),
    "metadata": lambda it, path: it.torch.save_file({}, path, {"a": 1}),
    "type": lambda it, path: it.numpy.save_file({"a": np.ones(1, complex)}, path),
    "no folder": lambda it, path: it.torch.save_file({}, path.parent / "none" / "a"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_the_originals_error_and_changes_nothing(path, mistake):
    before = path.read_bytes()
    with pytest.raises(Exception, match=r".") as theirs:
        MISTAKES[mistake](safetensors, path)
    with pytest.raises(
        SafetensorError if theirs.type is safetensors.SafetensorError else theirs.type
    ):
        MISTAKES[mistake](drop_in, path)
    assert path.read_bytes() == before


def test_a_file_that_nobody_could_read_is_refused():
    with pytest.raises(SafetensorError, match="reserves"):
        drop_in.torch.save({"__metadata__": GRID})
    with pytest.raises(SafetensorError, match="too large"):
        drop_in.torch.save({}, {"a": "b" * 100_000_000})


def test_a_save_keeps_permissions_and_earlier_tensors(path):
    path.chmod(0o640)
    earlier = drop_in.torch.load_file(path)
    with hr.record() as reports:
        drop_in.torch.save_file({"a": earlier["grid"][:2], "b": earlier["grid"][2:]}, path)
    assert sum(report.bytes for report in reports) == path.stat().st_size
    assert (path.stat().st_mode & 0o777, list(path.parent.iterdir())) == (0o640, [path])
    assert earlier["grid"].tolist() == GRID.tolist()


def test_a_failed_save_leaves_no_file(folder):
    (folder / "taken").mkdir()
    with pytest.raises(SafetensorError, match="taken"):
        drop_in.torch.save_file({"a": GRID}, folder / "taken")
    assert list(folder.iterdir()) == [folder / "taken"]


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


def test_a_tied_model_saves_as_with_the_original(folder):
    model, restored = tied_model(), tied_model()
    drop_in.torch.save_model(model, folder / "ours")
    safetensors.torch.save_model(model, folder / "theirs")
    assert (folder / "ours").read_bytes() == (folder / "theirs").read_bytes()
    assert drop_in.torch.load_model(restored, folder / "ours") == (set(), [])
    assert all_facts(restored.state_dict()) == all_facts(model.state_dict())


@pytest.mark.parametrize("names", [["1.weight"], ["0.weight", "1.weight", "spare"], []])
def test_a_mismatch_is_told_as_by_the_original(path, names):
    safetensors.torch.save_file({name: torch.ones(3, 3) for name in names}, path)
    expected = safetensors.torch.load_model(tied_model(), path, strict=False)
    assert drop_in.torch.load_model(tied_model(), path, strict=False) == expected
    with pytest.raises(RuntimeError, match=r"0\.bias"):
        drop_in.torch.load_model(tied_model(), path)
