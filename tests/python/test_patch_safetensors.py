"""safetensors under `hr.patch()`. The unpatched call gives each expected result."""

import pytest
import safetensors
import safetensors.torch
import torch
from machine import GPU, MIB
from processes import open_files, run_python

import headrace as hr
from headrace._patch import safetensors_open, tally

SIZE = 2 * MIB + MIB // 2 + 8


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def device(request, monkeypatch):
    """On the host the library keeps its mapping, so there it is made to take a GPU's path."""
    monkeypatch.setattr(safetensors_open, "SMALLEST_FILE", MIB)
    if request.param == "cpu":
        monkeypatch.setattr(safetensors_open, "_is_gpu", lambda device: device == "cpu")
    return request.param


def tensors():
    return {
        "b": torch.randn(512, 512),
        "a": torch.randn(512, 512).bfloat16(),
        "mask": torch.rand(MIB) > 0.5,
        "step": torch.tensor(7),
        "empty": torch.empty(0, 3),
    }


@pytest.fixture
def path(tmp_path):
    safetensors.torch.save_file(tensors(), tmp_path / "model.safetensors", {"by": "a test"})
    return tmp_path / "model.safetensors"


def traits(value):
    if isinstance(value, dict):
        return [(key, traits(item)) for key, item in value.items()]
    if not isinstance(value, torch.Tensor):
        return value
    stored = value.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return type(value), value.dtype, value.device, value.shape, hash(stored)


def outcome(load):
    try:
        return traits(load())
    except Exception as error:
        return type(error), str(error)


def both_ways(load, fails=False):
    """Proves that the patch changes nothing. Gives the bytes that were sped up, and the reasons."""
    expected = outcome(load)
    assert (isinstance(expected, tuple) and issubclass(expected[0], Exception)) == fails, expected
    tally.take()
    with hr.patch(), hr.record() as reports:
        assert outcome(load) == expected
    gains, reasons = tally.take()
    nbytes = gains.get("safetensors", (0,))[0]
    assert sum(report.bytes for report in reports) >= nbytes
    return nbytes, [why for what, why in reasons if what == "safetensors"]


def opened(path, device, use):
    def load():
        with safetensors.safe_open(path, framework="pt", device=device) as file:
            assert isinstance(file, safetensors.safe_open)
            return use(file)

    return load


def test_load_file_gives_the_same_tensors_in_the_same_order(path, device):
    assert both_ways(lambda: safetensors.torch.load_file(path, device)) == (SIZE, [])
    assert str(path) not in open_files()


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["cuda", 0])
def test_a_gpu_may_have_its_other_names(path, name, monkeypatch):
    monkeypatch.setattr(safetensors_open, "SMALLEST_FILE", MIB)
    assert both_ways(lambda: safetensors.torch.load_file(path, name)) == (SIZE, [])


def test_load_model_fills_tied_weights(tmp_path, device):
    def tied():
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(2)))
        model[1].weight = model[0].weight
        return model

    def load():
        model = tied().to(device)
        safetensors.torch.load_model(model, tmp_path / "tied.safetensors", device=device)
        return dict(model.state_dict())

    safetensors.torch.save_model(tied(), tmp_path / "tied.safetensors")
    assert both_ways(load) == (4 * MIB, [])


def test_an_open_file_lists_and_reads_as_before(path, device):
    def use(file):
        names, part = file.keys(), file.get_slice("a")
        listing = names, file.offset_keys(), file.metadata(), part.get_shape(), part.get_dtype()
        return {"listing": listing} | {name: file.get_tensor(name) for name in names}

    assert both_ways(opened(path, device, use)) == (SIZE, [])


def test_slices_read_only_their_bytes(path, device):
    def sliced(index):
        return both_ways(opened(path, device, lambda file: file.get_slice("b")[index]))

    assert sliced(slice(256, None)) == sliced((..., slice(256))) == (MIB // 2, [])
    assert sliced(-1) == sliced((slice(None), 3)) == (2048, [])
    assert sliced(slice(0, 512, 2)) == (0, ["a slice has a step, a list or a mask"])


def test_errors_are_the_librarys_own(path, device):
    def after_closing():
        return opened(path, device, lambda file: file)().get_tensor("a")

    cut = path.with_name("cut.safetensors")
    cut.write_bytes(path.read_bytes()[:-1])
    for load in (
        lambda: safetensors.torch.load_file(cut, device),
        lambda: safetensors.torch.load_file(path.with_name("missing"), device),
        opened(path, device, lambda file: file.get_tensor("absent")),
        opened(path, device, lambda file: file.get_slice("absent")),
        opened(path, device, lambda file: file.get_slice("a")[512]),
        after_closing,
    ):
        assert both_ways(load, fails=True) == (0, [])


def test_a_missing_gpu_gives_the_librarys_error(path, monkeypatch):
    monkeypatch.setattr(safetensors_open, "SMALLEST_FILE", MIB)
    result = both_ways(lambda: safetensors.torch.load_file(path, "cuda:99"), fails=True)
    assert result == (0, ["opening the file failed with NoDeviceError"])


def test_a_file_of_hr_save_loads_as_before_until_its_checksum_finds_damage(tmp_path, device):
    path, weight = tmp_path / "model.safetensors", torch.randn(1024, 512)
    hr.save({"weight": weight, "tied": weight, "transposed": weight.clone().T}, path)
    assert both_ways(lambda: safetensors.torch.load_file(path, device)) == (6 * MIB, [])
    with path.open("r+b") as file:
        file.seek(MIB)
        file.write(b"damage")
    with hr.patch(), pytest.raises(hr.ChecksumError):
        safetensors.torch.load_file(path, device)


@pytest.mark.slow
def test_a_load_inside_torch_compile_is_sped_up_and_not_traced(path, device, recwarn):
    def step(x):
        return (x + 1) @ safetensors.torch.load_file(path, device)["b"]

    x = torch.ones(512, device=device)
    with hr.patch(), hr.record() as reports:
        result = torch.compile(step, backend="eager")(x)
    assert torch.equal(result, step(x))
    assert sum(report.bytes for report in reports) == SIZE
    assert not [str(it.message) for it in recwarn if "headrace" in str(it.message)]


def test_a_small_file_is_left_to_the_library(tmp_path, device):
    safetensors.torch.save_file({"a": torch.ones(4)}, tmp_path / "small")
    result = both_ways(lambda: safetensors.torch.load_file(tmp_path / "small", device))
    assert result == (0, ["the file is too small to gain"])


def test_the_host_and_other_frameworks_get_the_librarys_own_object(path, monkeypatch):
    monkeypatch.setattr(safetensors_open, "SMALLEST_FILE", MIB)
    original = safetensors.safe_open
    with hr.patch():
        assert type(safetensors.safe_open(path, "pt", "cpu")) is original
        assert type(safetensors.safe_open(path, "numpy")) is original
    assert safetensors.safe_open is safetensors.torch.safe_open is original


def test_a_name_that_was_imported_under_the_patch_works_afterwards(tmp_path):
    code = """
        import numpy
        with hr.patch():
            from safetensors import safe_open
            from safetensors.numpy import save_file
        import safetensors
        save_file({"a": numpy.ones(2)}, sys.argv[1])
        print(type(safe_open(sys.argv[1], "numpy")) is safetensors.safe_open)
    """
    assert run_python(code, tmp_path / "a.safetensors") == ["True"]
