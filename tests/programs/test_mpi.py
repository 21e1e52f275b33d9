"""Starts the tests of tests/cluster and the example under mpirun, on loopback."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import BUILD, ROOT
from safetensors.numpy import load_file, save_file

pytestmark = pytest.mark.skipif(
    not (shutil.which("mpirun") and (BUILD / "bin/headrace_mpi_tests").exists()),
    reason="the build found no MPI",
)

OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "HWLOC_COMPONENTS": "-gl,-opencl,-cuda,-nvml",  # These would probe displays and drivers.
}


def mpirun(machine, ranks, program, *arguments, folder, wrapper=()):
    command = ["mpirun", "-n", str(ranks), "--oversubscribe", "--bind-to", "none"]
    command += ["--timeout", "240", *wrapper, BUILD / program, *arguments]
    environment = machine.environment | OPEN_MPI
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )


def assert_suite_passes(machine, ranks, folder):
    """Each rank is under run_suite.py, so one that skips everything fails the run."""
    suite = ("bin/headrace_mpi_tests", "--gtest_brief=1")
    wrapper = (sys.executable, ROOT / "tests/run_suite.py", "gtest")
    result = mpirun(machine, ranks, *suite, folder=folder, wrapper=wrapper)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("[  PASSED  ]") == ranks
    assert "there is no GPU" not in result.stdout


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_suite_passes_on_the_host_and_the_fake_gpu(fake, ranks, tmp_path):
    assert_suite_passes(fake, ranks, tmp_path)


@pytest.mark.parametrize("machine", ["real"], indirect=True)
def test_the_suite_passes_on_two_ranks_that_share_a_real_gpu(machine, tmp_path):
    assert_suite_passes(machine, 2, tmp_path)


def test_the_example_saves_from_three_ranks_what_two_can_load(machine, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"wide": (30, 1001), "narrow": (40, 2), "bias": (9,)}
    arrays = {name: random.integers(1 << 30, size=shape) for name, shape in shapes.items()}
    save_file(arrays, tmp_path / "model.safetensors")
    for ranks, paths in ((3, ("model.safetensors", "three")), (2, ("three", "two"))):
        result = mpirun(machine, ranks, "examples/work_on_ranks", *paths, folder=tmp_path)
        assert result.returncode == 0, result.stderr
        shards = [load_file(path) for path in (tmp_path / paths[1]).glob("*.safetensors")]
        assert len(shards) == ranks
        np.testing.assert_equal({k: v for shard in shards for k, v in shard.items()}, arrays)


def test_the_example_multiplies_files_of_two_types_and_byte_orders(machine, tmp_path):
    random = np.random.default_rng(0)
    a, b = random.integers(-3, 4, (70, 50)), random.integers(-3, 4, (50, 1100))
    np.save(tmp_path / "a.npy", a.astype("float16"))
    np.save(tmp_path / "b.npy", b.astype(">f8"))
    paths = ("a.npy", "b.npy", "c.npy")
    result = mpirun(machine, 2, "examples/work_on_ranks", *paths, folder=tmp_path)
    assert result.returncode == 0, result.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), a @ b)
