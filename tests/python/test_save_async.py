"""Saves in the background."""

import asyncio
import contextlib
import fcntl
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from places import MUTABLE
from processes import run_python, wait_until

import headrace as hr


@contextlib.contextmanager
def held(folder):
    """Plays another saver, so that ours cannot end."""
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        os.close(descriptor)


@pytest.mark.parametrize("place", MUTABLE)
def test_the_tensors_may_change_once_it_returns(tmp_path, place):
    values = np.arange(1 << 20, dtype=np.int32)
    hr.save({"w": values}, tmp_path / "before.npz")
    hr.save({"w": -values}, tmp_path / "after.npz")
    weights = hr.load(tmp_path / "before.npz", **place.options)
    with held(tmp_path):
        saving = hr.save_async({"model": weights, "step": 1}, tmp_path)
        hr.load(tmp_path / "after.npz", into=weights)
        assert not saving.done()
    assert saving.wait().bytes == values.nbytes
    np.testing.assert_array_equal(hr.load(tmp_path, framework="numpy")["model"]["w"], values)


def test_saves_to_one_path_end_in_call_order_though_dropped(tmp_path):
    with held(tmp_path):
        for step in range(5):
            last = hr.save_async({"step": step, "w": np.ones(1 << (20 - 4 * step))}, tmp_path)
    assert asyncio.run(asyncio.wait_for(last, 60)).bytes == 128
    assert hr.load(tmp_path)["step"] == 4
    with held(tmp_path):
        hr.save_async({"step": 5}, tmp_path)
    hr.save({"step": 6}, tmp_path / "model.safetensors")
    hr.save({}, tmp_path / "later.npz")
    assert hr.load(tmp_path)["step"] == 6


def test_past_the_limit_it_waits_for_the_disk(tmp_path):
    saving = hr.save_async({"w": np.ones(1 << 20)}, tmp_path, snapshot_limit="1MB")
    assert saving.done()
    assert "waited for the disk" in saving.wait().notes[-1]


def test_it_saves_where_the_path_led_at_the_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with held(tmp_path):
        saving = hr.save_async({"step": 1}, ".")
        monkeypatch.chdir("/")
    saving.wait()
    assert hr.load(tmp_path) == {"step": 1}


def failed_save(path):
    saving = hr.save_async({"step": 1}, path)
    wait_until(saving.done)
    return saving


def test_a_failure_that_wait_has_raised_is_not_raised_again(tmp_path):
    with pytest.raises(FileNotFoundError):
        hr.save_async({"step": 1}, tmp_path / "missing/m.safetensors").wait()
    with held(tmp_path):
        cancelled = hr.save_async({"step": 1}, tmp_path)
        cancelled.cancel()
        wait_until(cancelled.done)
    hr.save({"step": 2}, tmp_path)


@pytest.mark.parametrize("save", [hr.save, hr.save_async])
def test_an_unheard_failure_is_raised_once_by_the_next_save_which_still_works(tmp_path, save):
    with hr.record():
        failed_save(tmp_path / "missing/m.safetensors")
    with pytest.raises(FileNotFoundError, match=r"earlier background save to .*missing"):
        save({"step": 2}, tmp_path / "next")
    hr.save({}, tmp_path)  # It waits for the saves below its path.
    assert hr.load(tmp_path / "next") == {"step": 2}


@pytest.mark.parametrize("by", ["engine", "call"])
def test_it_saves_when_the_route_staged_is_forced(folder, device, by):
    forced = {"engine": hr.Engine(route="staged")} if by == "engine" else {"route": "staged"}
    hr.save_async({"w": hr.to_device(b"weights", device)}, folder, **forced).wait()
    assert hr.load(folder)["w"].tobytes() == b"weights"


class NoPool(ThreadPoolExecutor):
    def submit(self, *_):
        raise AssertionError("an await took a thread of the loop's pool")


def test_awaits_take_no_thread_and_end_apart(folder):
    async def main():
        asyncio.get_running_loop().set_default_executor(NoPool())
        (folder / "held").mkdir()
        with held(folder / "held"):
            saving = hr.save_async({"w": bytearray(3)}, folder / "held")
            waiting = [asyncio.ensure_future(saving) for _ in range(100)]
            await asyncio.sleep(0)
            with hr.File(folder / "data", "w") as file:
                assert (await file.write_async(bytes(8 << 20))).bytes == 8 << 20
            assert not any(each.done() for each in waiting)
        return {report.bytes for report in await asyncio.gather(*waiting)}

    assert asyncio.run(main()) == {3}


def test_an_interrupted_wait_leaves_the_save_running(tmp_path):
    async def give_up(saving, holding):
        with holding, pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(saving, 0.01)

    with contextlib.ExitStack() as holding:
        holding.enter_context(held(tmp_path))
        saving = hr.save_async({"step": 1}, tmp_path)
        asyncio.run(give_up(saving, holding))
    saving.wait()
    assert hr.load(tmp_path) == {"step": 1}


@pytest.mark.unsanitized
def test_a_multiprocessing_child_finishes_its_save(tmp_path):
    code = """
        import multiprocessing
        arguments = ({"w": bytearray(50_000_000)}, sys.argv[1])
        child = multiprocessing.get_context("fork").Process(target=hr.save_async, args=arguments)
        child.start()
        child.join()
    """
    run_python(code, tmp_path)
    assert hr.load(tmp_path)["w"].nbytes == 50_000_000


def test_the_exit_waits_for_a_save_before_the_exit_handlers(tmp_path):
    code = """
        import atexit
        hr.save_async({"w": bytearray(50_000_000)}, sys.argv[1])
        atexit.register(lambda: print(hr.load(sys.argv[1])["w"].nbytes))
    """
    assert run_python(code, tmp_path) == ["50000000"]


def run_to_its_end(code, folder):
    """It has `lose_a_save`."""
    start = """
        import atexit, ctypes, multiprocessing, sys
        import headrace as hr
        def lose_a_save():
            return hr.save_async({"w": bytearray(1)}, "missing/m.npz")
    """
    program = folder / "program.py"
    program.write_text(textwrap.dedent(start) + textwrap.dedent(code))
    package = {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [sys.executable, program],
        cwd=folder,
        env=os.environ | package,
        capture_output=True,
        text=True,
        timeout=60,
    )


@pytest.mark.parametrize(
    ("end", "status"),
    [
        ("kept = lose_a_save()", 1),
        ("lose_a_save(); sys.exit(7)", 7),
        ("atexit.register(lose_a_save)", 1),
    ],
)
def test_a_lost_save_fails_the_program_after_its_exit_handlers(tmp_path, end, status):
    code = f"""
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(b"C")), None)
        atexit.register(print, "Python", flush=True)
        {end}
    """
    result = run_to_its_end(code, tmp_path)
    assert (result.returncode, result.stdout.split()) == (status, ["Python", "C"])
    assert result.stderr.count("background save to") == 1


@pytest.mark.unsanitized
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_lost_save_fails_a_multiprocessing_child(tmp_path, method):
    code = f"""
        if __name__ == "__main__":
            child = multiprocessing.get_context({method!r}).Process(target=lose_a_save)
            child.start()
            child.join()
            print(child.exitcode)
    """
    result = run_to_its_end(code, tmp_path)
    assert (result.returncode, result.stdout) == (0, "1\n")
    assert result.stderr.count("background save to") == 1


@pytest.mark.unsanitized
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pools_worker_prints_a_lost_save_before_it_is_terminated(tmp_path, method):
    code = f"""
        def task():
            saving = lose_a_save()
            while not saving.done():
                pass
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                pool.apply(task)
    """
    assert run_to_its_end(code, tmp_path).stderr.count("background save to") == 1


@pytest.mark.unsanitized
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_ends_at_once_loses_no_save(tmp_path, method):
    code = f"""
        def task():
            return hr.save_async({{"w": bytearray(b"w") * (64 << 20)}}, "m.safetensors").done()
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(pool.apply(task))
    """
    assert run_to_its_end(code, tmp_path).stdout.split() == ["True"]
    assert bytes(hr.load(tmp_path / "m.safetensors")["w"]) == b"w" * (64 << 20)


@pytest.mark.unsanitized
def test_a_forked_child_neither_waits_for_its_parents_save_nor_hangs(tmp_path):
    code = """
        import fcntl, os
        lock = os.open(sys.argv[1], os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        saving = hr.save_async({"by": "parent"}, sys.argv[1])
        if os.fork() == 0:
            hr.save_async({"by": "child"}, sys.argv[1] + "/child")
            sys.exit()
        assert os.wait()[1] == 0
        os.close(lock)
    """
    run_python(code, tmp_path, flags=["-Wignore::DeprecationWarning"])
    assert [hr.load(tmp_path / name)["by"] for name in (".", "child")] == ["parent", "child"]
