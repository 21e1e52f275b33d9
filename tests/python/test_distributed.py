"""Starts the tests of on_ranks.py under torchrun, on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import suite_command

pytestmark = pytest.mark.slow


def assert_passes(ranks, backend, marks, folder):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--no-python", *suite_command(), "-x", "-m", marks]
    command += [Path(__file__).with_name("on_ranks.py")]
    variables = {"RANKS_BACKEND": backend, "RANKS_FOLDER": str(folder), "OMP_NUM_THREADS": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" passed") == ranks


def test_three_ranks_over_gloo(tmp_path):
    assert_passes(3, "gloo", "not real_gpu", tmp_path)


@pytest.mark.real_gpu
def test_two_ranks_that_share_a_gpu_over_gloo(tmp_path):
    assert_passes(2, "gloo", "gpu or real_gpu", tmp_path)


@pytest.mark.real_gpu
def test_one_rank_over_nccl(tmp_path):
    """NCCL refuses two ranks on one GPU."""
    assert_passes(1, "nccl", "gpu or real_gpu", tmp_path)
