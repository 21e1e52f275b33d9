"""Importing, forking and exiting, each in a process of its own."""

from pathlib import Path

import pytest
from machine import MIB
from processes import run_python

import headrace as hr

WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": "", "HEADRACE_FAKE_GPUS": "0"}

FORK = """
        import os, signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.

        def in_child(work):
            sys.stdout.flush()
            if os.fork() == 0:
                signal.alarm(30)
                try:
                    print(work())
                except hr.Error as error:
                    print(type(error).__name__, "fork" in str(error))
                sys.exit()
            assert os.wait()[1] == 0
"""


@pytest.fixture
def model(folder):
    hr.save({"w": bytearray(b"x") * (8 * MIB)}, folder)
    return folder / "model.safetensors"


def test_no_framework_is_imported_unless_it_is_asked_for(model):
    code = """
        hr.save(hr.load(sys.argv[1]), sys.argv[1])
        print(*{"cupy", "jax", "ml_dtypes", "numpy", "safetensors", "torch"} & sys.modules.keys())
    """
    assert run_python(code, model) == [""]


def test_the_import_leaves_out_the_standard_librarys_slow_modules():
    slow = {"asyncio", "concurrent", "ctypes", "pathlib", "tempfile", "urllib"}
    assert run_python(f"print(*{slow} & sys.modules.keys())", flags=["-S"]) == [""]


def test_the_standard_library_is_enough(tmp_path, model):
    (tmp_path / "headrace").symlink_to(Path(hr.__file__).parent)
    code = """
        tensor = hr.load(sys.argv[1], slices={"w": slice(2)}, dtype="int16")["w"]
        hr.save(tensor, sys.argv[1] + ".npy")
        print(memoryview(hr.load(sys.argv[1] + ".npy")).tolist())
        for framework in "numpy", "torch", "cupy", "jax":
            try:
                hr.load(sys.argv[1], framework=framework)
            except hr.UnsupportedError as error:
                print(f"needs {framework}" in str(error))
    """
    lines = run_python(code, model, flags=["-S"], PYTHONPATH=str(tmp_path))
    assert lines == ["[120, 120]", *["True"] * 4]


def test_without_a_gpu_the_host_works_and_a_gpu_is_a_clear_error(model):
    code = """
        print(hr.gpu_count(), hr.load(sys.argv[1])["w"].device)
        for ask in (
            lambda: hr.load(sys.argv[1], device="cuda:0"),
            lambda: hr.iter_tensors(sys.argv[1], device="cuda"),
            lambda: hr.to_device(b"x"),
            lambda: hr.empty(1, memory="pinned"),
        ):
            try:
                ask()
            except hr.NoDeviceError as error:
                print("GPU" in str(error))
    """
    assert run_python(code, model, **WITHOUT_GPU) == ["0 host", *["True"] * 4]


def test_a_forked_child_reads_loads_and_saves_on_the_host(model):
    code = """
        file = hr.File(sys.argv[1])
        buffer = bytearray(file.size)
        transfer = file.read_async(bytearray(file.size), cache="bypass")
        in_child(lambda: (file.read(buffer, cache="bypass"), buffer.endswith(b"x" * 8_000_000))[1])
        in_child(lambda: hr.save(hr.load(sys.argv[1]), sys.argv[1] + ".npz").bytes)
        print(transfer.wait().bytes == file.size, any(buffer))
    """
    assert run_python(FORK + code, model) == ["True", str(8 * MIB), "True False"]


@pytest.mark.gpu
def test_a_forked_child_is_told_that_it_cannot_use_the_gpu(model):
    code = """
        tensor = hr.load(sys.argv[1], device="cuda:0")["w"]
        in_child(lambda: hr.load(sys.argv[1], device="cuda:0"))
        in_child(lambda: hr.File(sys.argv[1]).read(tensor))
        in_child(lambda: hr.load(sys.argv[1])["w"].nbytes)
        print(tensor.tobytes()[-1:])
    """
    refusal = "NoDeviceError True"
    assert run_python(FORK + code, model) == [refusal, refusal, str(8 * MIB), "b'x'"]


@pytest.mark.gpu
def test_queued_copies_survive_a_fork_and_do_not_disturb_the_exit():
    code = """
        stream, event, array = hr.Stream(), hr.Event(), hr.empty(1 << 20, "uint8")
        source = memoryview(hr.empty(1 << 20, "uint8", memory="pinned"))
        source[-1] = 7
        hr.Stream()
        stream.copy(array, source)
        event.record(stream)
        for work in (hr.Stream, stream.synchronize, event.done, hr.gpus):
            in_child(work)
        print(array.tobytes()[-1])
        for _ in range(100):
            stream.copy(array, source)
    """
    assert run_python(FORK + code) == [*["NoDeviceError True"] * 3, "[]", "7"]


def test_without_a_gpu_there_are_no_gpus_and_no_streams():
    code = """
        print(hr.gpus())
        for ask in (hr.Stream, hr.Event):
            try:
                ask()
            except hr.NoDeviceError:
                print("refused")
    """
    assert run_python(code, **WITHOUT_GPU) == ["[]", "refused", "refused"]


def test_an_exit_with_transfers_in_flight_is_clean(model, device):
    code = """
        file = hr.File(sys.argv[1])
        tensors = hr.iter_tensors(sys.argv[1], device=sys.argv[2])
        next(tensors)
        buffers = [hr.empty(file.size, "uint8", device=sys.argv[2]) for _ in range(8)]
        transfers = [file.read_async(buffer) for buffer in buffers]
        transfers.append(transfers)  # Only the last collection of garbage can free them.
    """
    assert run_python(code, model, device) == []


@pytest.mark.parametrize("call", ["hr.load(path, device=device)", "hr.save(tensors, path)"])
def test_an_exit_with_daemon_threads_at_work_is_clean(model, device, call):
    code = f"""
        import threading
        _, path, device = sys.argv
        tensors = hr.load(path, device=device)
        rounds = threading.Semaphore(0)

        def work():
            while True:
                {call}
                rounds.release()

        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(4):
            rounds.acquire()
    """
    assert run_python(code, model, device) == []


@pytest.mark.fake_gpu
def test_the_gil_is_free_while_freeing_an_array_waits_for_the_gpu():
    code = """
        import faulthandler
        sys.path.append(sys.argv[1])
        from streams import Stream

        array = hr.empty(1)
        faulthandler.dump_traceback_later(5, exit=True)
        with Stream() as stream, stream.held(seconds=0.1):  # A thread of Python's releases it.
            del array
    """
    assert run_python(code, Path(__file__).parent) == []
