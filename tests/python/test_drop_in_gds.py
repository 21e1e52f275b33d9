"""The `torch.cuda.gds` drop-in."""

import os

import numpy as np
import pytest
import torch
from machine import GPU, MIB

import headrace as hr
from headrace.torch import gds

CREATE = os.O_CREAT | os.O_RDWR


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def tensor(request):
    return torch.arange(1024, dtype=torch.int32, device=request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.mark.parametrize("suffix", ["", "_async"])
def test_storages_round_trip_and_are_recorded(path, tensor, suffix):
    file, copy = gds.GdsFile(path, CREATE | os.O_SYNC), torch.zeros_like(tensor)
    gds.gds_register_buffer(copy.untyped_storage())
    with hr.record() as reports:
        assert getattr(file, f"save_storage{suffix}")(tensor.untyped_storage(), offset=3) == 4096
        assert getattr(file, f"load_storage{suffix}")(copy.untyped_storage(), offset=7) == 4092
    gds.gds_deregister_buffer(copy.untyped_storage())
    assert path.read_bytes() == bytes(3) + np.arange(1024, dtype=np.int32).tobytes()
    assert copy.tolist() == [*range(1, 1024), 0]
    assert [report.bytes for report in reports] == [4096, 4092]


def test_queued_calls_give_their_counts_as_tensors(path, device):
    values = np.arange(MIB, dtype=np.uint8)
    source, copy = hr.to_device(values, device), hr.empty(MIB, "uint8", device=device)
    file = gds.GdsFile(path, CREATE)
    counts = [file.save_storage_async(source), file.load_storage_async(copy)]
    file.deregister_handle()
    assert copy.tobytes() == values.tobytes()
    assert torch.stack(counts).tolist() == [MIB, MIB]
    assert (counts[0].item(), counts[0].shape, counts[0].dtype) == (MIB, (), torch.int64)


def test_a_file_is_used_only_while_registered(path, tensor):
    file = gds.GdsFile(path, CREATE)
    with pytest.raises(AssertionError):
        file.register_handle()
    file.deregister_handle()
    assert file.handle is None
    for call in (file.deregister_handle, lambda: file.save_storage(tensor.untyped_storage())):
        with pytest.raises(AssertionError):
            call()
    file.register_handle()
    assert file.save_storage(tensor.untyped_storage()) == 4096


@pytest.mark.parametrize(("flags", "content"), [(CREATE, b"old"), (CREATE | os.O_TRUNC, b"")])
def test_only_o_trunc_empties_the_file(path, flags, content):
    path.write_bytes(b"old")
    gds.GdsFile(path, flags)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda path: gds.GdsFile(path.with_name("missing"), os.O_RDONLY), FileNotFoundError),
        (lambda path: gds.GdsFile(path, CREATE | os.O_EXCL), FileExistsError),
        (lambda path: gds.GdsFile(path.parent, os.O_RDWR), IsADirectoryError),
        (lambda path: gds.GdsFile(path, CREATE | os.O_APPEND), ValueError),
        (lambda path: gds.GdsFile(path, "r"), TypeError),
        (lambda path: gds.GdsFile(path, os.O_RDONLY).save_storage(b"x"), RuntimeError),
        (lambda path: gds.GdsFile(path, os.O_WRONLY).load_storage(bytearray(1)), RuntimeError),
        (lambda path: gds.GdsFile(path, CREATE).load_storage(bytearray(1), -1), RuntimeError),
        (lambda path: gds.gds_register_buffer(None), TypeError),
    ],
)
def test_bad_input_is_refused_and_leaves_the_file(path, call, kind):
    path.write_bytes(b"old")
    with pytest.raises(kind) as caught:
        call(path)
    assert isinstance(caught.value, hr.Error)
    assert path.read_bytes() == b"old"


@pytest.mark.real_gpu
def test_the_original_reads_what_the_drop_in_saves(path):
    tensor, copy = torch.randn(1024, device=GPU), torch.zeros(1024, device=GPU)
    gds.GdsFile(path, CREATE).save_storage(tensor.untyped_storage(), 4096)
    try:
        original = torch.cuda.gds.GdsFile(str(path), os.O_RDONLY)
    except (OSError, RuntimeError) as error:
        pytest.skip(f"torch.cuda.gds cannot open the file: {error}")
    original.load_storage(copy.untyped_storage(), 4096)
    assert torch.equal(copy, tensor)
