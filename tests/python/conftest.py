"""Settings and fixtures. HEADRACE_REQUIRE_GPU=1 makes a failure of each skip for want of a GPU."""

import atexit
import faulthandler
import gc
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest
from machine import DEVICES, HAS_GPU, HAS_REAL_GPU, IS_FAKE, IS_STRESS
from web import other_web, settings, web  # noqa: F401

pytest.register_assert_rewrite(
    *("benchmark_runs", "benchmark_tables", "patched", "patched_copies", "places", "pretrained"),
    *("processes", "pytorch_files", "references", "streams", "tiny_models"),
)

# Idle threads of OpenMP and OpenBLAS would spin, on cores that other suites need.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # Nothing may leave loopback.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["CUFILE_LOGFILE_PATH"] = os.devnull  # Or the drop-ins' originals leave a log here.
os.environ.pop("JAX_PLATFORMS", None)
if not HAS_REAL_GPU:
    os.environ["JAX_PLATFORMS"] = "cpu"  # Or it would probe the fake driver.

hypothesis.configuration.set_hypothesis_home_dir(Path(tempfile.gettempdir(), "headrace-hypothesis"))
hypothesis.settings.register_profile(
    "headrace",
    max_examples=60,
    deadline=None,
    database=None,
    print_blob=True,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("headrace")


def pytest_configure(config):
    for line in (
        "gpu: needs a GPU, real or fake",
        "real_gpu(*modules): needs a real GPU, and these modules",
        "fake_gpu: needs the fake driver",
        "unsanitized: cannot run under the sanitizers",
        "slow: starts first, so that parallel workers end together",
    ):
        config.addinivalue_line("markers", line)
    if IS_FAKE:  # PyTorch finds it too old, and so has no GPU.
        config.addinivalue_line("filterwarnings", "ignore:CUDA initialization")


class GpuTests(pytest.Item):
    """All the GPU tests of one module, on a machine that can run none of them."""

    def runtest(self):
        raise AssertionError("its mark should have skipped it")

    def reportinfo(self):
        return self.path, 0, self.name


class UnimportedModule(pytest.File):
    def collect(self):
        item = GpuTests.from_parent(self, name="gpu_tests")
        item.add_marker("real_gpu")
        item.extra_keyword_matches.update(self.config.getoption("keyword").split())  # For any -k.
        yield item


def pytest_pycollect_makemodule(module_path, parent):
    """Importing the modules takes seconds, which is wasted if all that is selected must skip."""
    if not HAS_GPU and parent.config.getoption("markexpr") == "gpu or real_gpu":
        return UnimportedModule.from_parent(parent, path=module_path)
    return None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def pytest_collection_finish():
    """Otherwise each collection of garbage would walk all that the frameworks have imported."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or nanobind would report their objects as leaks.


def pytest_runtest_setup(item):
    refuse = pytest.fail if os.environ.get("HEADRACE_REQUIRE_GPU") == "1" else pytest.skip
    if item.get_closest_marker("gpu") and not HAS_GPU:
        refuse("there is no GPU, real or fake")
    for mark in item.iter_markers("real_gpu"):
        if not HAS_REAL_GPU:
            refuse("there is no real GPU")
        for module in mark.args:
            if importlib.util.find_spec(module) is None:
                refuse(f"{module} is not installed")
    if item.get_closest_marker("fake_gpu") and not IS_FAKE:
        pytest.skip("it needs the fake driver")


@pytest.fixture(autouse=True)
def _end_a_hang(request):
    """By a thread that needs no GIL. Slow tests may download, so they get longer."""
    seconds = 900 if IS_STRESS or request.node.get_closest_marker("slow") else 90
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True, scope="session")
def _keep_kernels_out_of_the_home_folder(tmp_path_factory):
    os.environ["HEADRACE_KERNEL_CACHE"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def folder(tmp_path):
    """In memory if there is room, since every save waits for its disk. `tmp_path` is on disk."""
    memory = Path("/dev/shm")
    has_room = os.access(memory, os.W_OK) and shutil.disk_usage(memory).free > 2 << 30
    with tempfile.TemporaryDirectory(dir=memory if has_room else tmp_path) as name:
        yield Path(name)
