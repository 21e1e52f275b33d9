"""Saves in the background."""

import asyncio
import contextlib
import fcntl
import gc
import os
import subprocess
import sys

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


def test_a_failure_is_raised_by_wait_or_else_warned_of_once(tmp_path, recwarn):
    missing = tmp_path / "missing/m.safetensors"
    with pytest.raises(FileNotFoundError):
        hr.save_async({"step": 1}, missing).wait()
    with hr.record():
        saving = hr.save_async({"step": 2}, missing)
    assert not recwarn
    del saving
    gc.collect()
    wait_until(lambda: len(recwarn) > 0)
    assert ["background save failed" in str(warning.message) for warning in recwarn] == [True]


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


def test_the_exit_waits_for_a_save_and_warns_of_a_failure(tmp_path):
    code = "hr.save_async({'w': bytearray(50_000_000)}, sys.argv[1])"
    run_python(code, tmp_path)
    assert hr.load(tmp_path)["w"].nbytes == 50_000_000
    command = [
        sys.executable,
        "-c",
        f"import sys, headrace as hr; kept = {code}",
        tmp_path / "no/m.npz",
    ]
    assert (
        "a background save failed" in subprocess.run(command, capture_output=True, text=True).stderr
    )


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
