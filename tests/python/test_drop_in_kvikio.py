"""The kvikIO drop-in. Cases that take `library` also run on the original."""

import importlib
import os
import subprocess

import numpy as np
import pytest
from machine import GPU, MIB
from original_kvikio import environment_with_kvikio
from processes import suite_command
from streams import Stream

import headrace as hr
from headrace import kvikio
from headrace.kvikio import CompatMode, CuFile, defaults

DATA = np.random.default_rng(0).bytes(MIB + 3)


IS_ON_HOST = "HEADRACE_ORIGINAL_KVIKIO" in os.environ
NEEDS = () if IS_ON_HOST else pytest.mark.real_gpu("kvikio")


@pytest.fixture(params=["headrace.kvikio", pytest.param("kvikio", marks=NEEDS, id="original")])
def library(request):
    module = importlib.import_module(request.param)
    for part in ("defaults", "numpy"):
        importlib.import_module(f"{request.param}.{part}")
    return module


@pytest.fixture
def path(folder):
    (folder / "data").write_bytes(DATA)
    return folder / "data"


def zeros(size, device):
    return hr.to_device(np.zeros(size, np.uint8), device)


@pytest.mark.parametrize(
    ("mode", "access", "size"),
    [
        ("r", os.O_RDONLY, len(DATA)),
        ("r+b", os.O_RDWR, len(DATA)),
        ("wb", os.O_WRONLY, 0),
        ("w+", os.O_RDWR, 0),
    ],
)
def test_a_mode_sets_the_access_and_may_empty_the_file(library, path, mode, access, size):
    with library.CuFile(path, mode) as file:
        assert file.open_flags() & os.O_ACCMODE == access
        assert os.fstat(file.fileno()).st_size == size
    assert (file.closed, file.fileno(), file.is_direct_io_supported()) == (True, -1, False)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda k, path: k.CuFile(path, "a"), ValueError),
        (lambda k, path: k.CuFile(path, ""), ValueError),
        (lambda k, path: k.CuFile(path.with_name("missing")), RuntimeError),
        (lambda k, path: k.CuFile(3), TypeError),
        (lambda k, path: k.CuFile(path).read(bytearray(4), 5), ValueError),
        (lambda k, path: k.CuFile(path).read(bytearray(4), -1), OverflowError),
        (lambda k, path: k.CuFile(path).pread(bytearray(4), file_offset=-1), OverflowError),
        (lambda k, path: k.CuFile(path).read([1]), TypeError),
        (lambda k, path: k.CuFile(path).read(np.zeros(8)[::2]), ValueError),
        (lambda k, path: k.CuFile(path).write(b"x"), RuntimeError),
        (lambda k, path: k.CuFile(path, "w").read(bytearray(4)), RuntimeError),
        (lambda k, path: k.CuFile(path).raw_read_async(bytearray(4), 0), ValueError),
        (lambda k, path: k.defaults.get("nothing"), KeyError),
        (lambda k, path: k.defaults.set("task_size"), ValueError),
        (lambda k, path: k.defaults.set("num_threads", 0), ValueError),
        (lambda k, path: k.defaults.set("compat_mode", "on"), TypeError),
        (lambda k, path: k.numpy.fromfile(path, sep=","), NotImplementedError),
        (lambda k, path: k.numpy.fromfile(path, offset=2 * MIB), ValueError),
        (lambda k, path: k.numpy.fromfile(path.with_name("missing")), FileNotFoundError),
    ],
)
def test_bad_input_raises_the_originals_type(library, path, call, kind):
    with pytest.raises(kind) as caught:
        call(library, path)
    assert library is not kvikio or isinstance(caught.value, hr.Error)


def test_ranges_move_and_a_write_may_extend_the_file(library, path):
    buffer = bytearray(8)
    with library.CuFile(path, "r+") as file:
        assert file.pwrite(b"abcdef", 3, len(DATA), task_size=4096).get() == 3
        assert file.read(buffer, 4, len(DATA) - 1) == 4
    assert buffer == DATA[-1:] + b"abc" + bytes(4)


def test_a_read_stops_at_the_end_where_the_original_raises(library, path):
    buffer = bytearray(8)
    with library.CuFile(path) as file:
        if library is kvikio:
            assert file.read(buffer, file_offset=len(DATA) - 1) == 1
            assert file.read(buffer, file_offset=2 * MIB) == 0
        else:
            with pytest.raises(RuntimeError, match="EOF"):
                file.read(buffer, file_offset=len(DATA) - 1)
    assert buffer == DATA[-1:] + bytes(7)


def test_fortran_order_is_moved_as_it_lies(library, path):
    array = np.zeros((2, 3), np.uint8, order="F")
    with library.CuFile(path) as file:
        file.read(array)
    assert array.tobytes("F") == DATA[:6]


def test_the_numpy_helpers_agree_with_numpy(library, path):
    array = np.arange(12, dtype=np.int32).reshape(3, 4).T
    library.numpy.tofile(array, path)
    assert path.read_bytes() == array.tobytes()
    like = library.numpy.LikeWrapper(np.empty(()))
    assert np.fromfile(path, np.int32, 2, offset=4, like=like).tolist() == [4, 8]
    with path.open("rb") as file:
        assert library.numpy.fromfile(file, np.int32, 99).tolist() == array.ravel().tolist()


def test_a_setting_is_restored_after_its_block(library):
    with library.defaults.set({"task_size": 8192, "compat_mode": library.CompatMode.ON}):
        assert library.defaults.get("task_size") == 8192
        assert library.defaults.is_compat_mode_preferred()
    assert library.defaults.get("task_size") == 4 * MIB


@pytest.mark.parametrize(
    ("name", "usual", "other", "wrong", "error"),
    [
        ("http_max_attempts", 3, 5, 0, ValueError),
        ("http_timeout", 60, 5, -1, ValueError),
        ("http_status_codes", [429, 500, 502, 503, 504], [404], 404, TypeError),
        ("remote_io_backend", 0, 1, -1, OverflowError),
        ("remote_io_num_reactors", 1, 2, 0, ValueError),
        ("remote_io_reactor_dispatch", 0, 1, -1, OverflowError),
        ("remote_io_max_concurrent_requests", 256, 0, -1, OverflowError),
    ],
)
def test_the_settings_for_urls_are_kept_and_checked(
    library, monkeypatch, name, usual, other, wrong, error
):
    monkeypatch.setattr(defaults, "_changed", {})
    assert library.defaults.get(name) == usual
    with pytest.raises(error):
        library.defaults.set(name, wrong)
    library.defaults.set(name, other)
    assert library.defaults.get(name) == other
    library.defaults.set(name, usual)


def test_raw_calls_touch_only_their_range_and_are_recorded(path, device):
    buffer = zeros(MIB, device)
    kvikio.memory_register(buffer)
    with hr.record() as reports, CuFile(path, "r+") as file:
        assert file.raw_read(buffer, MIB - 9, 1, 5) == MIB - 9
        assert file.raw_write(buffer, None, 0, MIB - 4) == 4
        with pytest.raises(hr.OutOfRangeError):
            file.raw_read(buffer, MIB, 0, 1)
    kvikio.memory_deregister(buffer)
    assert buffer.tobytes() == bytes(5) + DATA[1 : MIB - 8] + bytes(4)
    assert path.read_bytes() == bytes(4) + DATA[4:]
    assert [(r.bytes, r.target) for r in reports] == [(MIB - 9, buffer.device), (4, buffer.device)]


def test_a_future_outlives_its_file_and_buffer(path, device):
    with CuFile(path) as file:
        future = file.pread(zeros(MIB, device))
    assert (future.get(), future.done()) == (MIB, True)
    with pytest.raises(RuntimeError, match="closed"):
        file.read(bytearray(1))


def test_read_only_memory_is_not_filled(path):
    with pytest.raises(hr.ArgumentError, match="read-only"):
        CuFile(path).read(bytes(4))


@pytest.mark.gpu
def test_stream_calls_run_in_the_streams_order(path):
    first, second = zeros(MIB, GPU), zeros(MIB, GPU)
    with CuFile(path) as source, CuFile(path.with_name("copy"), "w") as copy, Stream() as stream:
        handle = stream.__cuda_stream__()[1]
        source.read(zeros(MIB, GPU))
        with stream.held(seconds=0.1):
            reading = source.raw_read_async(first, handle, file_offset=3)
            stream.copy(second, first)
            writing = copy.raw_write_async(second, handle, dev_offset=1)
        assert (reading.check_bytes_done(), writing.check_bytes_done()) == (MIB, MIB - 1)
    assert path.with_name("copy").read_bytes() == DATA[4:]


@pytest.mark.gpu
def test_compat_mode_rules_gds_out_or_demands_it(path):
    with defaults.set("compat_mode", CompatMode.ON), hr.record() as reports:
        CuFile(path).read(zeros(MIB, GPU))
    assert reports[0].routes == {"staged": MIB}
    with defaults.set("compat_mode", CompatMode.OFF), pytest.raises(RuntimeError):
        CuFile(path).read(zeros(MIB, GPU))


@pytest.mark.real_gpu("cupy")
def test_the_numpy_helpers_take_cupy_arrays(library, path):
    cupy = importlib.import_module("cupy")
    library.numpy.tofile(cupy.arange(6).reshape(2, 3).T, path)
    array = library.numpy.fromfile(path, int, like=cupy.empty(()))
    assert array.get().tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.slow
def test_the_original_passes_the_same_cases_on_host_memory(tmp_path):
    """It runs in another process, since it cannot load the fake driver."""
    command = [*suite_command(), __file__, "-k", "[original", "-m", "not real_gpu"]
    environment = environment_with_kvikio(tmp_path) | {"HEADRACE_ORIGINAL_KVIKIO": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Skipped" not in result.stdout
