import os
import subprocess
import sys

from conftest import BUILD

NVRTC = BUILD / "nvidia/nvidia/cuda_nvrtc/lib"


def test_launch_kernel(machine, target, tmp_path):
    path = os.pathsep.join(filter(None, [machine.environment.get("LD_LIBRARY_PATH"), str(NVRTC)]))
    machine = machine.having(LD_LIBRARY_PATH=path, HEADRACE_KERNEL_CACHE=str(tmp_path))
    result = machine.run("examples/launch_kernel")
    assert result.returncode == 0, result.stderr
    assert "scale<float>(const float*, float*, float, unsigned long)" in result.stdout
    assert ("3 * 2 * 0.25 = 1.5\n" in result.stdout) == (target != "host")


def run_python(machine, tmp_path, *arguments):
    variables = {"PYTHONPATH": str(BUILD / "python"), "HEADRACE_KERNEL_CACHE": str(tmp_path)}
    command, environment = [sys.executable, *arguments], machine.environment | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout
