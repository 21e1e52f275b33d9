import json
import os
import random
import runpy
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("HEADRACE_BUILD", ROOT / "build"))

# Idle threads of OpenMP and OpenBLAS would spin, on cores that other suites need.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # Nothing may leave loopback.


def pytest_configure(config):
    config.addinivalue_line("markers", "unsanitized: cannot run under the sanitizers")


class Machine:
    """Runs the built programs with some variables set."""

    def __init__(self, **variables):
        self.environment = os.environ | variables

    def having(self, **variables):
        return Machine(**(self.environment | variables))

    def run(self, program, *arguments, **options):
        options = {"capture_output": True, "text": True, "timeout": 120} | options
        return subprocess.run([BUILD / program, *arguments], env=self.environment, **options)

    def headrace(self, *arguments, **options):
        return self.run("bin/headrace", *arguments, **options)

    def json(self, *arguments):
        result = self.headrace(*arguments, "--json")
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)


@pytest.fixture
def fake():
    return Machine(LD_LIBRARY_PATH=f"{BUILD / 'fake/cuda'}:{BUILD / 'fake/no_cufile'}")


@pytest.fixture
def fake_gds():
    """The stand-in for cuFile, on a machine that asks for P2PDMA, so that the probe is run."""
    libraries = f"{BUILD / 'fake/cuda'}:{BUILD / 'fake/cufile'}"
    return Machine(LD_LIBRARY_PATH=libraries, CUFILE_USE_PCIP2PDMA="true")


@pytest.fixture
def no_gpu():
    return Machine(CUDA_VISIBLE_DEVICES="")


@pytest.fixture(params=["no_gpu", "fake", "real"])
def machine(request):
    if request.param != "real":
        return request.getfixturevalue(request.param)
    if Machine().json("load", __file__)["target"] == "host":
        (pytest.fail if "HEADRACE_REQUIRE_GPU" in os.environ else pytest.skip)("there is no GPU")
    return Machine()


@pytest.fixture
def target(request, machine):
    return "host" if request.node.callspec.params["machine"] == "no_gpu" else "cuda:0"


@pytest.fixture
def web():
    with runpy.run_path(str(ROOT / "tests/python/web.py"))["Web"]() as server:
        yield server


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.bin"
    path.write_bytes(random.Random(1).randbytes(1_300_001))
    return path


@pytest.fixture(scope="session")
def crc32c():
    table = []
    for value in range(256):
        for _ in range(8):
            value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
        table.append(value)

    def compute(content):
        state = 0xFFFFFFFF
        for byte in content:
            state = table[(state ^ byte) & 0xFF] ^ state >> 8
        return state ^ 0xFFFFFFFF

    return compute
