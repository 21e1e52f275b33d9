"""A report says `gds` only with proof, whichever cuFile is installed."""

import os
import random
import tempfile
from pathlib import Path

import pytest
from conftest import BUILD, Machine

FORCED = ("--route", "gds", "--cache", "bypass")


@pytest.fixture
def cuda_12(fake_gds):
    return fake_gds.having(LD_LIBRARY_PATH=f"{BUILD / 'fake/cuda'}:{BUILD / 'fake/cufile_1_14'}")


def test_a_cufile_without_statistics_is_proved_by_forbidding_compat_mode(cuda_12, data):
    routes = cuda_12.json("load", data, *FORCED)["routes"]
    assert routes["gds"] == data.stat().st_size // 4096 * 4096


@pytest.mark.parametrize("behaviour", ["compat", "forced-compat"])
def test_a_cufile_without_statistics_is_refused_in_compat_mode(cuda_12, data, behaviour):
    result = cuda_12.having(HEADRACE_FAKE_CUFILE=behaviour).headrace("load", data, *FORCED)
    assert result.returncode == 1
    assert "compat mode" in result.stderr


@pytest.mark.parametrize("machine", ["real"], indirect=True)
@pytest.mark.parametrize("is_forced", ["false", "true"])
@pytest.mark.parametrize("folder", os.environ.get("HEADRACE_CUFILE_FOLDERS", "").split(":"))
def test_a_real_cufile_never_gives_gds_for_a_file_in_memory(machine, folder, is_forced):
    """HEADRACE_CUFILE_FOLDERS lists folders that each hold a version of libcufile.so.0."""
    machine = Machine(
        LD_LIBRARY_PATH=f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".strip(":"),
        CUFILE_USE_PCIP2PDMA="true",
        CUFILE_FORCE_COMPAT_MODE=is_forced,
    )
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        Path(file.name).write_bytes(random.Random(1).randbytes(4 << 20))
        result = machine.headrace("load", file.name, *FORCED)
    assert result.returncode == 1
    assert "compat mode" in result.stderr
