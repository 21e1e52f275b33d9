"""Ctrl-C, cancelling, and other threads during a wait."""

import asyncio
import contextlib
import fcntl
import mmap
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from machine import GPU
from processes import wait_until
from streams import Stream

import headrace as hr

HUGE = 4 << 30
"""Takes one thread seconds. Only the pages that it gets to use memory."""


@contextlib.contextmanager
def ctrl_c_once(condition):
    """Sends SIGINT from a thread, and expects it to end the block."""
    has_ended = threading.Event()

    def interrupt():
        while not has_ended.wait(0.02):
            if condition():
                os.kill(os.getpid(), signal.SIGINT)
                return

    def handle(*arguments):
        if not has_ended.is_set():  # A late one would end the whole run.
            signal.default_int_handler(*arguments)

    previous = signal.signal(signal.SIGINT, handle)
    thread = threading.Thread(target=interrupt)
    try:
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        has_ended.set()
        thread.join()
        signal.signal(signal.SIGINT, previous)


@pytest.fixture
def engine():
    return hr.Engine(threads=1)


@pytest.fixture
def memory():
    return mmap.mmap(-1, HUGE, flags=mmap.MAP_PRIVATE)


@pytest.fixture
def huge_file(folder, engine):
    with (folder / "sparse").open("wb") as file:
        file.truncate(HUGE)
    return hr.File(folder / "sparse", engine=engine)


def moved_by(engine):
    return sum(row.bytes for row in engine.counters())


def assert_was_cancelled(transfer):
    assert transfer.done()
    assert transfer.progress()[0] < transfer.progress()[1]
    with pytest.raises(hr.CancelledError):
        transfer.wait()


def test_a_cancelled_transfer_stops_and_is_not_recorded(huge_file, memory):
    with hr.record() as reports:
        transfer = huge_file.read_async(memory)
        transfer.cancel()
    assert_was_cancelled(transfer)
    assert reports == []


def test_ctrl_c_ends_a_wait_and_its_transfer(huge_file, memory):
    transfer = huge_file.read_async(memory)
    with ctrl_c_once(lambda: transfer.progress()[0]):
        transfer.wait()
    assert_was_cancelled(transfer)


def test_a_timeout_in_an_event_loop_ends_the_transfer(huge_file, memory):
    async def wait_briefly():
        await asyncio.wait_for(transfer, 0.02)

    transfer = huge_file.read_async(memory)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(wait_briefly())
    assert_was_cancelled(transfer)


def test_ctrl_c_ends_a_save_and_leaves_the_previous_model(folder, engine, memory):
    hr.save({"w": bytearray(b"old")}, folder)
    with ctrl_c_once(lambda: moved_by(engine)):
        hr.save({"w": memory}, folder, engine=engine)
    assert moved_by(engine) < HUGE
    assert [path.name for path in folder.iterdir()] == ["model.safetensors"]
    assert hr.load(folder)["w"].tobytes() == b"old"


def test_ctrl_c_ends_a_save_that_waits_for_another_saver(folder):
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with ctrl_c_once(lambda: True):
            hr.save({"w": bytearray(b"new")}, folder)
    finally:
        os.close(lock)
    assert not list(folder.iterdir())


@pytest.fixture(params=["read", "write", "load", "save"])
def move_on_stream(request, folder):
    """A stream, and a small blocking call that follows it."""
    tensor = hr.to_device(b"data", GPU)
    (folder / "data").write_bytes(b"data")
    hr.save({"w": tensor}, folder)
    file = hr.File(folder / "data", "r+")
    with Stream() as stream:
        move = {
            "read": lambda: file.read(tensor, stream=stream),
            "write": lambda: file.write(tensor, stream=stream),
            "load": lambda: hr.load(folder, into={"w": tensor}, stream=stream),
            "save": lambda: hr.save({"w": tensor}, folder, stream=stream),
        }[request.param]
        move()
        yield stream, move


@pytest.mark.gpu
def test_the_gil_is_free_while_a_call_waits(move_on_stream):
    stream, move = move_on_stream
    with ThreadPoolExecutor(1) as pool, stream.held():
        moving = pool.submit(move)
        wait_until(moving.running)
        assert not wait([moving], timeout=0.1).done  # With the GIL held, this would never return.
        stream.release()
        moving.result()


@pytest.mark.gpu
def test_ctrl_c_ends_a_wait_for_a_busy_stream(move_on_stream):
    stream, move = move_on_stream
    with stream.held(seconds=2):
        with ctrl_c_once(lambda: True):
            move()
        assert stream.is_held


def test_ctrl_c_that_is_handled_as_an_error_is_made_stays_a_keyboard_interrupt(folder, monkeypatch):
    monkeypatch.setattr(
        "headrace._errors.from_core", lambda *_: signal.default_int_handler(0, None)
    )
    with pytest.raises(KeyboardInterrupt):
        hr.load(folder / "missing")
