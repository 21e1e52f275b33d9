"""`torch.load` under `hr.patch()`. The unpatched call gives each expected result."""

import argparse
import contextlib
import gc
import gzip
import importlib
import io
import pickle
import warnings
import zipfile
from unittest import mock

import pytest
import torch
from machine import GPU, MIB
from processes import open_files, run_python

import headrace as hr
from headrace._patch import tally, torch_archive, torch_load

COUNT = MIB // 4
LARGE = 3 * MIB + MIB // 2
"""The bytes of the checkpoint's storages that are worth a transfer."""

on_gpu = pytest.mark.real_gpu


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=on_gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _small_files_take_the_way_of_large_ones(monkeypatch):
    monkeypatch.setattr(torch_load, "SMALLEST_FILE", MIB)
    monkeypatch.setattr(torch_archive, "_TRANSFER_BYTES", 2 * MIB)


def checkpoint(device="cpu"):
    base, tied = torch.randn(COUNT, device=device), torch.randn(512, 512, device=device)
    return {
        "tied": [tied, tied, tied.detach()],
        "views": (base[5:], base.view(512, 512).T, base[::3], base[:1].expand(4, 4)),
        "parameter": torch.nn.Parameter(torch.randn(COUNT, device=device).bfloat16()),
        "on the host": torch.randint(9, (COUNT // 2,)),
        "small": [torch.tensor(2.5, device=device), torch.empty(0, 3), torch.get_rng_state()],
        "plain": {"step": 7, "cuda:0": "0", "type": torch.float16},
    }


@pytest.fixture
def path(tmp_path):
    torch.save(checkpoint(), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def traits(value, seen):
    """All that a program can see of a result, with the objects and storages that are shared."""
    if isinstance(value, dict):
        return type(value), [(key, traits(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [traits(item, seen) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    stored = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
    return (
        (type(value), value.dtype, value.device, value.requires_grad, value.is_inference()),
        (value.shape, value.stride(), value.storage_offset(), storage.resizable()),
        value.is_inference() or value._version,
        [seen.setdefault(key, len(seen)) for key in (id(value), ("at", storage.data_ptr()))],
        None if value.is_meta else hash(stored.cpu().clone().numpy().tobytes()),
    )


def outcome(load):
    torch.manual_seed(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = traits(load(), {})
        except Exception as error:
            result = type(error), str(error)
    said = [(str(each.message), each.filename) for each in caught]
    return result, torch.rand(2).tolist(), said


def both_ways(load, raises=None):
    """Proves that the patch changes nothing. Gives the engine's bytes by route, and the reasons."""
    outcome(load)  # Some warnings come only once.
    expected = outcome(load)
    assert expected[0][0] is raises if raises else not isinstance(expected[0][1], str), expected[0]
    tally.take()
    with hr.patch(), hr.record() as reports:
        assert outcome(load) == expected
    gains, reasons = tally.take()
    moved = sum(report.bytes for report in reports)
    assert gains.get("torch.load", (0,))[0] == moved
    return moved, [why for what, why in reasons if what == "torch.load"]


def rewritten(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    copy = path.with_name("copy.pt")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name.partition("/")[2], old.read(name)))
    return copy


@pytest.mark.parametrize("weights_only", [True, False])
def test_every_kind_of_map_location_gives_the_same_tensors(tmp_path, device, weights_only):
    path = tmp_path / "model.pt"
    torch.save(checkpoint(device), path)
    for place in (
        *(None, "cpu", device, device.partition(":")[0], torch.device(device)),
        *({"cpu": device}, {"cpu": device, device: "cpu"}),
        *(lambda storage, _: storage, lambda storage, _: storage.to(device=torch.device(device))),
    ):
        result = both_ways(lambda at=place: torch.load(path, at, weights_only=weights_only))
        assert result == (LARGE, []), place


@on_gpu
@pytest.mark.parametrize("options", [{}, {"map_location": "cuda"}, {"mmap": True}])
def test_storages_go_straight_to_the_gpu_and_take_no_more_memory(tmp_path, options):
    path = tmp_path / "model.pt"
    torch.save([torch.randn(MIB, device=GPU) for _ in range(4)], path)
    assert both_ways(lambda: torch.load(path, **options)) == (16 * MIB, [])
    gc.collect()  # Or an earlier test's tensors could be freed during the load.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with hr.patch(), hr.record() as reports:
        torch.load(path, **options)
    assert all("host" not in report.routes for report in reports)
    assert torch.cuda.max_memory_allocated() - before == 16 * MIB
    assert torch.cuda.memory_allocated() == before


@on_gpu
def test_a_load_waits_for_the_kernels_that_still_use_its_memory(tmp_path):
    saved = torch.randn(MIB)
    torch.save(saved, tmp_path / "model.pt")
    with hr.patch(), torch.cuda.stream(torch.cuda.Stream()):
        freed = torch.empty(MIB, device=GPU)
        torch.cuda._sleep(10**8)
        freed.zero_()
        del freed
        assert torch.equal(torch.load(tmp_path / "model.pt", GPU).cpu(), saved)


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_devices_that_storages_were_saved_from_are_found(tmp_path, protocol):
    path, tags = tmp_path / "model.pt", ["cuda:1", "cpu", "cuda:1", "cuda:0"]
    tensors = {tag + str(i): torch.randn(COUNT) for i, tag in enumerate(tags)}
    with mock.patch.object(torch.serialization, "location_tag", side_effect=tags):
        torch.save(tensors, path, pickle_protocol=protocol)
    with zipfile.ZipFile(path) as archive:
        found = torch_archive.saved_locations(archive.read("model/data.pkl"))
    assert found == {f"data/{i}": tag for i, tag in enumerate(tags)}
    places = {"cuda:0": "cpu", "cuda:1": "cpu"}
    assert both_ways(lambda: torch.load(path, places, weights_only=False)) == (4 * MIB, [])


def test_open_files_load_from_their_position_and_stay_open(path, device):
    padded = path.with_name("padded")
    padded.write_bytes(b"a header" + path.read_bytes())

    def load(buffering):
        with padded.open("rb", buffering=buffering) as file:
            file.seek(8)
            return torch.load(file, device), file.tell(), file.closed

    assert both_ways(lambda: load(-1)) == both_ways(lambda: load(0)) == (LARGE, [])
    assert not {str(padded), str(path)} & open_files()


def test_an_open_file_is_read_though_its_name_now_leads_elsewhere(path, device):
    with path.open("rb") as file:
        path.unlink()
        torch.save(checkpoint(), path)
        assert both_ways(lambda: (file.seek(0), torch.load(file, device))) == (LARGE, [])


def test_what_is_not_sped_up_loads_as_before_and_has_a_reason(path, device):
    small, crumbs, legacy, packed = map(path.with_name, ("small", "crumbs", "legacy", "packed"))
    torch.save(torch.randn(COUNT // 2), small)
    torch.save([torch.randn(COUNT // 16) for _ in range(20)], crumbs)
    torch.save(checkpoint(), legacy, _use_new_zipfile_serialization=False)
    packed.write_bytes(gzip.compress(path.read_bytes(), 0))
    deflated = rewritten(path, compression=zipfile.ZIP_DEFLATED)
    with gzip.open(packed) as unpacked:
        for source, why in (
            (lambda: small, "the file is too small to gain"),
            (lambda: crumbs, "the tensors are too small to gain"),
            (lambda: legacy, "the file has the format from before PyTorch 1.6"),
            (lambda: deflated, "the archive is compressed or encrypted"),
            (lambda: io.BytesIO(path.read_bytes()), "it was given no plain file"),
            (lambda: (unpacked.seek(0), unpacked)[1], "it was given no plain file"),
        ):
            result = both_ways(lambda at=source: torch.load(at(), device, weights_only=False))
            assert result == (0, [why])


def test_loads_that_read_no_data_still_read_none(path):
    def skipping():
        with torch.serialization.skip_data():
            return [torch.load(path)["parameter"].shape]

    assert both_ways(lambda: torch.load(path, mmap=True)) == (0, [])
    assert both_ways(lambda: torch.load(path, "meta")) == (0, [])
    assert both_ways(skipping) == (0, [])


def test_modes_apply_as_before(path, device):
    for mode in (torch.inference_mode, torch.no_grad, lambda: torch.device("meta")):

        def load(mode=mode):
            with mode():
                return torch.load(path, device)

        assert both_ways(load) == (LARGE, [])


def test_the_other_byte_order_is_swapped(path, device):
    big = rewritten(path, lambda name, data: b"big" if name == "byteorder" else data)
    assert both_ways(lambda: torch.load(big, device)) == (LARGE, [])


class Summed:
    """It unpickles as its tensor's sum, so the values must be there by then."""

    def __reduce__(self):
        return torch.sum, (torch.arange(COUNT),)


def test_weights_only_refuses_and_allows_the_same_objects(tmp_path, device):
    path = tmp_path / "objects.pt"
    torch.save([torch.randn(COUNT), argparse.Namespace(rate=0.1), Summed()], path)
    both_ways(lambda: torch.load(path, device), raises=pickle.UnpicklingError)
    assert both_ways(lambda: torch.load(path, device, weights_only=False)) == (3 * MIB, [])

    torch.save([torch.randn(COUNT), argparse.Namespace(rate=0.1)], path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert both_ways(lambda: torch.load(path, device)) == (MIB, [])


def test_sparse_tensors_and_whole_modules_load(tmp_path, device):
    module, sparse = torch.nn.Linear(512, 512), torch.randn(256, 256).to_sparse()
    torch.save((module, sparse), tmp_path / "model.pt")
    with hr.patch(), hr.record() as reports:
        loaded = torch.load(tmp_path / "model.pt", device, weights_only=False)
    assert sum(report.bytes for report in reports) == 2 * MIB + MIB // 4
    assert torch.equal(loaded[0].weight.cpu(), module.weight)
    assert torch.equal(loaded[1].cpu().to_dense(), sparse.to_dense())


def test_bad_files_and_arguments_give_pytorchs_own_errors(path, device):
    cut = path.with_name("cut.pt")
    cut.write_bytes(path.read_bytes()[: 2 * MIB])
    both_ways(lambda: torch.load(cut, device), raises=RuntimeError)
    both_ways(lambda: torch.load(path.with_name("missing"), device), raises=FileNotFoundError)
    both_ways(lambda: torch.load(path, "cuda:99"), raises=RuntimeError)
    both_ways(lambda: torch.load(path, "nowhere"), raises=RuntimeError)
    short = rewritten(path, lambda name, data: data[:-64] if name == "data/0" else data)
    both_ways(lambda: torch.load(short, device), raises=RuntimeError)
    assert not {str(cut), str(path), str(short)} & open_files()


def test_a_changed_byte_goes_unnoticed_as_in_pytorch(path, device):
    with path.open("r+b") as file:
        file.seek(MIB // 2)
        file.write(b"damage")
    assert both_ways(lambda: torch.load(path, device)) == (LARGE, [])


def test_pytorch_reads_for_itself_if_the_engine_fails(path, device):
    with mock.patch.object(torch_archive, "read_extents", side_effect=hr.OutOfMemoryError("full")):
        result = both_ways(lambda: torch.load(path, device))
    assert result == (0, ["the read failed with OutOfMemoryError"])


def test_a_programs_own_deserializer_still_gets_storages_on_the_host(path, device, monkeypatch):
    devices = set()
    registry = [(5, lambda _: None, lambda storage, _: devices.add(storage.device.type))]
    registry += torch.serialization._package_registry
    monkeypatch.setattr(torch.serialization, "_package_registry", registry)
    assert both_ways(lambda: torch.load(path, device)) == (LARGE, [])
    assert devices == {"cpu"}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo")
def test_torch_compile_makes_the_same_graphs_and_does_not_warn(path, device):
    def step(x):
        weight = torch.load(path, device)["tied"][0]
        return (x + 1) @ weight

    def graphs(patching):
        found = []
        torch.compiler.reset()
        compiled = torch.compile(step, backend=lambda graph, _: found.append(graph.code) or graph)
        with patching():
            return compiled(torch.ones(512, device=device)).tolist(), found

    assert graphs(hr.patch) == graphs(contextlib.nullcontext)


@pytest.mark.slow
def test_hiding_from_torch_compile_is_prepared_once_and_not_for_each_load(path):
    importlib.import_module("torch._dynamo")
    with hr.patch():
        torch.load(path)
        with mock.patch.object(torch.compiler, "disable", wraps=torch.compiler.disable) as disable:
            torch.load(path)
    disable.assert_not_called()


@pytest.mark.slow
def test_dataloader_workers_load_too_and_a_load_to_the_host_starts_no_cuda(tmp_path):
    torch.save(torch.arange(9 * MIB, dtype=torch.int32), tmp_path / "shard.pt")
    code = """
        import ctypes, warnings, torch
        warnings.filterwarnings("ignore", "CUDA initialization|This DataLoader|.*multi-threaded")
        hr.patch()

        def load(index):
            with hr.record() as reports:
                tensor = torch.load(sys.argv[1])
            return tensor[index].item(), sum(report.bytes for report in reports) >> 20

        print(load(-1))
        if "libcuda.so" in open("/proc/self/maps").read():
            count = ctypes.c_int()
            assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) != 0
        options = {"num_workers": 2, "collate_fn": load, "multiprocessing_context": "fork"}
        print(list(torch.utils.data.DataLoader([3, 4], batch_size=None, **options)))
    """
    lines = run_python(code, tmp_path / "shard.pt")
    assert lines == [f"({9 * MIB - 1}, 36)", "[(3, 36), (4, 36)]"]
