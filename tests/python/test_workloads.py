"""Each of workloads.py at ten times its size, repeated, on many threads, and across a fork.

HEADRACE_STRESS=1 takes larger sizes and thousands of repeats.
"""

import collections
import contextlib
import ctypes
import logging
import multiprocessing
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import usage
from machine import DEVICES, GPU, HAS_REAL_GPU, IS_STRESS, MIB, fake_control
from processes import open_files, wait_until
from workloads import COUNTS

import headrace as hr
from headrace._patch import module_copies, torch_load

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(params=DEVICES if IS_STRESS else DEVICES[1:])
def device(request):
    return request.param


@pytest.fixture
def prepare(folder, web, monkeypatch):
    monkeypatch.setattr(torch_load, "SMALLEST_FILE", 0)
    monkeypatch.setattr(module_copies, "_WORTH_STARTING", 0)
    monkeypatch.setattr(module_copies, "_WORTH_QUEUING", 0)
    web.requests = collections.deque(maxlen=0)  # Logs would pass for leaks.
    monkeypatch.setattr(logging.Logger, "handle", lambda *_: None)

    def prepare(workload, device, scale=0.2, times=1):
        count = times * max(round(scale * COUNTS[workload]), 2)
        return workload(count, device, Path(tempfile.mkdtemp(dir=folder)), web)

    return prepare


@pytest.mark.parametrize("workload", COUNTS)
def test_ten_times_the_input_takes_about_ten_times_as_much(prepare, workload, device):
    """Quadratic growth would make it a hundred times."""
    scale = (4 if HAS_REAL_GPU else 20) if IS_STRESS else 0.2
    small, large = (prepare(workload, device, scale, times) for times in (1, 10))
    small()
    for _ in range(3):  # Other work may disturb a try.
        less, more = usage.cost_of(small), usage.cost_of(large)
        if more.seconds < 25 * less.seconds + 0.05 and more.bytes < 15 * less.bytes + 64 * MIB:
            return
    pytest.fail(f"{less} has grown to {more}")


def assert_holds_no_more(work):
    """A leak shows after each call, while a pool or a cache soon stops growing."""
    slack = {"objects": 200, "heap bytes": 32 << 10, "resident bytes": MIB}
    work()
    before = usage.held()
    growths = []
    while len(growths) < 6:
        work()
        after = usage.held()
        growths.append({kind: after[kind] - before[kind] for kind in after})
        leaks = {it for it in after if all(each[it] > slack.get(it, 0) for each in growths)}
        if not leaks:
            return
        before = after
    pytest.fail(f"{leaks} keep growing: {growths}")


def repeat(runs, seconds, count=1):
    """`count` times, or under stress a thousand times, as far as there is time."""
    deadline = time.monotonic() + seconds
    for _ in range(1000 if IS_STRESS else count):
        for run in runs:
            run()
        if time.monotonic() > deadline:
            break


@pytest.mark.parametrize(
    "group",
    [list(COUNTS)] + [[workload] for workload in COUNTS if IS_STRESS],
    ids=lambda group: group[0].__name__ if len(group) == 1 else "in_turn",
)
def test_repeats_leak_nothing(prepare, group, device):
    runs = [prepare(workload, device) for workload in group]
    assert_holds_no_more(lambda: repeat(runs, 3, count=10))


@contextlib.contextmanager
def failing_driver(chance, errors):
    """One call fails. The work must end well, or with an error that blames the GPU."""
    out_of_memory, unknown = 2, 999
    function, result = chance.choice(
        [(b"cuMemAlloc", out_of_memory), (b"cuMemHostRegister", out_of_memory)]
        + [(name, unknown) for name in (b"cuMemcpyAsync", b"cuLaunchKernel", b"cuEventRecord")]
    )
    fail_once = fake_control(2, None, ctypes.c_char_p, ctypes.c_long, ctypes.c_int)
    fail_once(function, int(30 ** chance.random()) - 1, result)
    try:
        yield
    except (hr.DeviceError, hr.OutOfMemoryError) as error:
        errors[type(error)] += 1
    finally:
        fake_control(4, None)()


@pytest.mark.fake_gpu
def test_seeded_faults_of_the_driver_and_the_server_leak_nothing(prepare, web):
    runs, chance = [prepare(workload, GPU) for workload in COUNTS], random.Random(0)

    def run_under_faults():
        for run in runs:
            with failing_driver(chance, errors):
                run()

    def cut_some(_, reply):
        if server_chance.random() < 1 / 16:
            reply.cut_at = len(reply.body) // 2

    server_chance, web.meddle, errors = random.Random(1), cut_some, collections.Counter()
    assert_holds_no_more(lambda: repeat([run_under_faults], 5, count=3))
    assert errors[hr.DeviceError] >= 10


def test_all_at_once_on_many_threads_keep_every_byte_and_close_their_files(prepare, device, folder):
    runs = [prepare(workload, device, 2 if IS_STRESS else 0.2) for workload in COUNTS] * 2
    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(lambda run: repeat([run], 20), runs))
    wait_until(lambda: not [path for path in open_files() if path.startswith(str(folder))])


def run_in_child(run):
    def work():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        run()

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workload", COUNTS)
def test_a_child_that_is_forked_amid_the_work_does_it_too(prepare, workload):
    run, is_done = prepare(workload, "cpu"), threading.Event()
    run()  # A child would wait for ever for a module that another thread is importing.

    def keep_busy():
        while not is_done.is_set():
            run()

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(50 if IS_STRESS else 1):
                run_in_child(run)
        finally:
            is_done.set()
        busy.result()
